"""Who saw what, and the columns that describe each user and item, kept in the model for `recommend`."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.features import kinds
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.vocabulary import KeyIndex, keys_of
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.tables.cells import canonical
from fieldwise.tables.lists import row_offsets
from fieldwise.tables.table import Batch, Table
from fieldwise.training.settings import Settings

KEY = "interactions"  # in a model's extras
_ROWS_TO_JUDGE = 200_000
_STEADY = 0.1  # a column describes an id if it changes within the id's rows at most this often, relative to chance


def ids_in(batch: Batch, name: str) -> pl.Series:
    texts = batch.cells(name).texts().alias(name)
    return texts if batch.columns[name].dtype.is_integer() else canonical(texts).alias(name)


def sets_of(owners: np.ndarray, members: np.ndarray, n_owners: int) -> Rows:
    """For each owner, its distinct members in rising order. Pairs with a negative number are left out."""
    pairs = np.unique((owners.astype(np.int64) << 32 | members)[(owners >= 0) & (members >= 0)])
    return Rows.of(pairs & 0xFFFFFFFF, offsets=row_offsets(pairs >> 32, n_owners))


def are_in(sets: Rows, owners: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Whether each member is in its owner's set. Each set's members must rise."""
    pairs = np.append(sets.row_of_entries() << 32 | sets.features, np.iinfo(np.int64).max)
    wanted = owners.astype(np.int64) << 32 | members
    return pairs[np.searchsorted(pairs, wanted)] == wanted


def as_text(column: pl.Series) -> pl.Series:
    """Text that coders read as they would the column."""
    if not column.dtype.is_nested():
        return column.cast(pl.String)
    return '["' + column.cast(pl.List(pl.String)).list.join('", "') + '"]'


def _number_columns(encoder: Encoder) -> set[str]:
    names = set()
    for coder in encoder.coders:
        if isinstance(coder, SideTableCoder):
            names |= _number_columns(coder.encoder)
        elif isinstance(coder.kind, kinds.Numeric | kinds.Binned | kinds.Vector):
            names.update(coder.sources)
        elif isinstance(coder.kind, kinds.MultiValued) and coder.kind.weights:
            names.add(coder.kind.weights)
    return names


def with_decimal(encoder: Encoder, batch: Batch, decimal: str) -> Batch:
    """The batch, with the numbers that it holds as text respelled for the mark `decimal`."""
    if batch.decimal == decimal:
        return batch
    texts = [name for name in _number_columns(encoder) & batch.columns.keys() if batch.columns[name].dtype == pl.String]
    swapped = {name: batch.columns[name].str.replace_many([",", "."], [".", ","]) for name in texts}
    return replace(batch, columns=batch.columns | swapped, decimal=decimal)


def stacked(parts: Sequence[pl.Series]) -> pl.Series:
    """Parts of one column, which differ in type where some came from files and some from frames."""
    is_mixed = len({part.dtype for part in parts}) > 1
    return pl.concat([as_text(part).alias(parts[0].name) for part in parts] if is_mixed else parts)


@dataclass(frozen=True)
class Roster:
    """Users or items, numbered by their row in `table`: a column of ids, and the columns that describe them."""

    table: pl.DataFrame

    @property
    def ids(self) -> pl.Series:
        return self.table.to_series()

    @property
    def name(self) -> str:
        return self.table.columns[0]

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(keys_of(self.ids.cast(pl.String)))

    def find(self, ids: pl.Series) -> np.ndarray:
        """The number of each canonical id, or −1."""
        return self._index.find(keys_of(ids))

    def descriptions(self, numbers: np.ndarray) -> dict[str, pl.Series]:
        """The other columns at `numbers`, with empty cells for −1."""
        picks = pl.Series(np.where(numbers < 0, np.nan, numbers), nan_to_null=True).cast(pl.UInt32)
        return {column.name: column.gather(picks) for column in self.table.get_columns()[1:]}

    def state(self) -> np.ndarray:
        self.table.rechunk().write_parquet(file := io.BytesIO(), row_group_size=2**20)
        return np.frombuffer(file.getvalue(), np.uint8)

    @classmethod
    def from_state(cls, state: np.ndarray) -> Roster:
        return cls(pl.read_parquet(state.tobytes()))


class _Enrolment:
    """A roster that grows batch by batch. An id keeps its number, and takes the values of its last row."""

    def __init__(self, old: Roster) -> None:
        self._index, self._names = KeyIndex(keys_of(old.ids.cast(pl.String))), old.table.columns
        self._parts = [old.table.cast({old.name: pl.String})] if len(old) else []
        self._numbers = [np.arange(len(old))]
        self._are_numbers = old.ids.dtype != pl.String if len(old) else None

    def add(self, batch: Batch, is_text: bool) -> np.ndarray:
        """The number of each row's id, or −1 where it is blank."""
        ids = ids_in(batch, self._names[0])
        if self._are_numbers is None:
            self._are_numbers = is_text or batch.columns[ids.name].dtype.is_numeric()
        named, numbers = np.flatnonzero((ids != "").to_numpy()), np.full(len(batch), -1, np.int32)
        known = self._index.size if len(self._names) == 1 else 0  # a bare id has nothing to renew
        numbers[named] = self._index.add(keys_of(ids.gather(named)))
        last = _last_places(numbers)
        last = last[numbers[last] >= known]
        self._parts.append(pl.DataFrame([ids, *(batch.columns[name] for name in self._names[1:])])[last])
        self._numbers.append(numbers[last])
        return numbers

    def roster(self) -> Roster:
        table = pl.DataFrame([stacked([part[name] for part in self._parts]) for name in self._names])
        table = table[_last_places(np.concatenate(self._numbers))]
        whole = table.to_series().cast(pl.Int64, strict=False)
        is_exact = self._are_numbers and whole.cast(pl.String).equals(table.to_series())
        return Roster(table.with_columns(whole) if is_exact else table)


def _last_places(numbers: np.ndarray) -> np.ndarray:
    """Where each distinct number last stands, in order of the numbers."""
    return len(numbers) - 1 - np.unique(numbers[::-1], return_index=True)[1]


def _owners(table: Table, user: str, item: str, names: list[str]) -> dict[str, str]:
    """For each of `names` that is steady within a user's rows, or within an item's, that id's column."""
    parts: list[np.ndarray] = []
    for batch in table.batches([user, item, *names]) if names else ():
        keys = [keys_of(ids_in(batch, name)) for name in (user, item)]
        parts.append(np.stack([*keys, *(batch.columns[name].hash().to_numpy() for name in names)]))
        if sum(part.shape[1] for part in parts) >= _ROWS_TO_JUDGE:
            break
    if not parts:
        return {}
    codes, changes = np.hstack(parts)[:, :_ROWS_TO_JUDGE], []
    for ids in codes[:2]:
        # In a fixed random order: neighbours in a log share their day, whoever they belong to.
        order = np.lexsort((np.random.default_rng(0).random(len(ids)), ids))
        repeats = np.flatnonzero(ids[order[1:]] == ids[order[:-1]])
        differ = codes[2:, order[repeats]] != codes[2:, order[repeats + 1]]
        changes.append(differ.mean(1) if len(repeats) else np.ones(len(names)))
    owners = {}
    for name, values, by_user, by_item in zip(names, codes[2:], *changes, strict=True):
        by_chance = 1 - ((np.unique(values, return_counts=True)[1] / len(values)) ** 2).sum()
        if min(by_user, by_item) <= _STEADY * by_chance:
            owners[name] = item if by_item <= by_user and by_chance else user
    return owners


@dataclass(frozen=True)
class Interactions:
    users: Roster
    items: Roster
    seen: Rows  # for each user, and then for a stranger, the numbers of the items in rising order

    @classmethod
    def of(cls, table: Table, user: str, item: str, encoder: Encoder) -> Interactions:
        check_columns(table, user, item)
        clocks = [kind.time for kind in encoder.kinds().values() if isinstance(kind, kinds.History)]
        ids = table.match([user, item])
        user, item = (next((own for own in encoder.sources if table.find(own) == ids[n]), ids[n]) for n in (user, item))
        others = [name for name in encoder.sources if name not in (user, item, *clocks) and table.find(name)]
        owners = _owners(table, user, item, others)
        rosters = (
            Roster(pl.DataFrame(schema=dict.fromkeys([own, *(n for n in owners if owners[n] == own)], pl.String)))
            for own in (user, item)
        )
        return cls(next(rosters), next(rosters), sets_of(np.arange(0), np.arange(0), 1)).extended(table, encoder)

    def extended(self, table: Table, encoder: Encoder) -> Interactions:
        """These interactions and those of `table`."""
        users, items = _Enrolment(self.users), _Enrolment(self.items)
        pairs = [np.stack([self.seen.row_of_entries(), self.seen.features]).astype(np.int32)]
        for batch in table.batches([*self.users.table.columns, *self.items.table.columns]):
            batch = with_decimal(encoder, batch, ".")
            pairs.append(np.stack([users.add(batch, table.is_text), items.add(batch, table.is_text)]))
        if len(pairs) == 1:
            return self
        roster, (owners, members) = users.roster(), np.hstack(pairs)
        return Interactions(roster, items.roster(), sets_of(owners, members, len(roster) + 1))

    def popularity(self) -> np.ndarray:
        """Each item's number of users."""
        return np.bincount(self.seen.features, minlength=len(self.items))

    def state(self) -> dict[str, Any]:
        rosters = {"users": self.users.state(), "items": self.items.state()}
        return rosters | {"offsets": self.seen.offsets, "seen": self.seen.features}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Interactions:
        users, items = Roster.from_state(state["users"]), Roster.from_state(state["items"])
        seen = Rows.of(state["seen"], offsets=state["offsets"])
        seen.check(len(items), 1)
        if len(seen) != len(users) + 1:
            raise IndexError("the sets of seen items do not fit the users")
        return cls(users, items, seen)


def check_columns(table: Table, user: str | None, item: str | None) -> None:
    if not (isinstance(user, str) and isinstance(item, str)):
        raise FieldwiseError("Name both the column of users and the column of items (--user and --item).")
    if table.is_sparse:
        raise FieldwiseError(f"{table.label} is already encoded, so it has no user and item columns. Use a table.")
    if len(set(table.match([user, item]).values())) < 2:
        raise FieldwiseError(f"{quoted(user)} cannot hold both the users and the items. Name two columns.")


def with_id_columns(settings: Settings, table: Table, min_count: int | None = None) -> Settings:
    """Checks the user and item columns, if there are any, and declares them ids, whatever they look like."""
    if settings.user is None and settings.item is None:
        return settings
    check_columns(table, settings.user, settings.item)
    declared = kinds.kinds_from(settings.columns)
    taken = {table.find(name) for name in declared}
    ids = [own for own in table.match([str(settings.user), str(settings.item)]).values() if own not in taken]
    return replace(settings, columns=declared | dict.fromkeys(ids, kinds.Categorical(min_count=min_count)))


def remember(model: Model, data: Labelled) -> Model:
    """`model`, with the interactions of `data` added to those that it keeps. Called after each fit and update."""
    user, item = model.settings.get("user"), model.settings.get("item")
    if user is None or item is None:
        return model
    if KEY in model.extras:
        interactions = Interactions.from_state(model.extras[KEY]).extended(data.given, model.encoder)
    else:
        interactions = Interactions.of(data.given, user, item, model.encoder)
    return replace(model, extras=model.extras | {KEY: interactions.state()})
