"""Who saw what, and the columns that describe each user and item, kept in the model for `recommend`."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.features import kinds
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.vocabulary import KeyIndex, keys_of, value_keys
from fieldwise.models.model import Model
from fieldwise.rows import Rows
from fieldwise.tables.cells import canonical
from fieldwise.tables.lists import row_offsets
from fieldwise.tables.table import Batch, Table
from fieldwise.training.data.side_roles import SideRoles
from fieldwise.training.settings import Settings

KEY = "interactions"  # in a model's extras


def ids_in(batch: Batch, name: str) -> pl.Series:
    texts = batch.cells(name).texts().alias(name)
    return texts if batch.columns[name].dtype.is_integer() else canonical(texts).alias(name)


def sets_of(owners: np.ndarray, members: np.ndarray, n_owners: int) -> Rows:
    """Gives, for each owner, its distinct members in rising order. Pairs with a negative number are left out."""
    pairs = np.sort((owners.astype(np.int64) << 32 | members)[(owners >= 0) & (members >= 0)])
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # np.unique hashes, which is many times slower
    return Rows.of(pairs & 0xFFFFFFFF, offsets=row_offsets(pairs >> 32, n_owners))


def are_in(sets: Rows, owners: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Tells whether each member is in its owner's set. Each set's members must rise."""
    pairs = np.append(sets.row_of_entries() << 32 | sets.features, np.iinfo(np.int64).max)
    wanted = owners.astype(np.int64) << 32 | members
    return pairs[np.searchsorted(pairs, wanted)] == wanted


def as_text(column: pl.Series) -> pl.Series:
    """Gives text that coders read as they would the column."""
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
    """Gives the batch, with the numbers that it holds as text respelled for the mark `decimal`."""
    if batch.decimal == decimal:
        return batch
    texts = [name for name in _number_columns(encoder) & batch.columns.keys() if batch.columns[name].dtype == pl.String]
    swapped = {name: batch.columns[name].str.replace_many([",", "."], [".", ","]) for name in texts}
    return replace(batch.with_columns(swapped), decimal=decimal)


def stacked(parts: Sequence[pl.Series]) -> pl.Series:
    """Joins parts of one column, which differ in type where some came from files and some from frames."""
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
    def keys_of(self) -> Callable[[pl.Series], np.ndarray]:
        """Gives all spellings of an id one key, unless the roster is from before that rule and holds two of them."""
        return value_keys if KeyIndex(value_keys(self.ids.cast(pl.String))).size == len(self) else keys_of

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.keys_of(self.ids.cast(pl.String)))

    def find(self, ids: pl.Series) -> np.ndarray:
        """Gives the number of each canonical id, or −1."""
        return self._index.find(self.keys_of(ids))

    def firsts(self, ids: pl.Series) -> np.ndarray:
        """Gives the place at which each distinct id first stands, in rising order."""
        return np.sort(np.unique(self.keys_of(ids), return_index=True)[1])

    def descriptions(self, numbers: np.ndarray) -> dict[str, pl.Series]:
        """Gives the other columns at `numbers`, with empty cells for −1."""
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
        self._keys_of = old.keys_of
        self._index, self._names = KeyIndex(old.keys_of(old.ids.cast(pl.String))), old.table.columns
        self._parts = [old.table.cast({old.name: pl.String})] if len(old) else []
        self._numbers = [np.arange(len(old))]
        self._are_numbers = old.ids.dtype != pl.String if len(old) else None

    def add(self, batch: Batch, is_text: bool) -> np.ndarray:
        """Gives the number of each row's id, or −1 where it is blank."""
        ids = ids_in(batch, self._names[0])
        if self._are_numbers is None:
            self._are_numbers = is_text or batch.columns[ids.name].dtype.is_numeric()
        named, numbers = np.flatnonzero((ids != "").to_numpy()), np.full(len(batch), -1, np.int32)
        known = self._index.size if len(self._names) == 1 else 0  # a bare id has nothing to renew
        numbers[named] = self._index.add(self._keys_of(ids.gather(named)))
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
    """Finds where each distinct number last stands, in order of the numbers."""
    return len(numbers) - 1 - np.unique(numbers[::-1], return_index=True)[1]


@dataclass(frozen=True)
class Interactions:
    users: Roster
    items: Roster
    seen: Rows  # for each user, and then for a stranger, the numbers of the items in rising order

    @classmethod
    def of(cls, table: Table, user: str, item: str, encoder: Encoder, roles: SideRoles | None = None) -> Interactions:
        check_columns(table, user, item)
        clocks = [kind.time for kind in encoder.kinds().values() if isinstance(kind, kinds.History)]
        as_in_model = {table.find(name): name for name in encoder.sources}
        user, item = (as_in_model.get(name, name) for name in table.match([user, item]).values())
        features = [name for name in encoder.sources if name not in (user, item, *clocks) and table.find(name)]
        of_user, of_item = (roles or SideRoles()).assign(table, user, item, features)
        users = Roster(pl.DataFrame(schema=dict.fromkeys([user, *of_user], pl.String)))
        items = Roster(pl.DataFrame(schema=dict.fromkeys([item, *of_item], pl.String)))
        return cls(users, items, sets_of(np.arange(0), np.arange(0), 1)).extended(table, encoder)

    def context_columns(self, encoder: Encoder) -> list[str]:
        return [name for name in encoder.sources if name not in self.users.table and name not in self.items.table]

    def roles(self, encoder: Encoder) -> dict[str, list[str]]:
        """Lists the columns of the "user", the "item" and the "context". An id comes first."""
        described = {"user": self.users.table.columns, "item": self.items.table.columns}
        return described | {"context": self.context_columns(encoder)}

    def describe(self, encoder: Encoder) -> str:
        return "; ".join(f"{role}: {listed(names)}" for role, names in self.roles(encoder).items() if names)

    def extended(self, table: Table, encoder: Encoder) -> Interactions:
        """Gives these interactions and those of `table`."""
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
        """Counts each item's number of users."""
        return np.bincount(self.seen.features, minlength=len(self.items))

    def state(self) -> dict[str, Any]:
        rosters = {"users": self.users.state(), "items": self.items.state()}
        return rosters | {"offsets": self.seen.offsets, "seen": self.seen.features}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Interactions:
        try:
            users, items = Roster.from_state(state["users"]), Roster.from_state(state["items"])
            seen = Rows.of(state["seen"], offsets=state["offsets"])
            seen.check(len(items), 1)
            if len(seen) != len(users) + 1:
                raise IndexError("the sets of seen items do not fit the users")
        except (LookupError, ValueError, OSError, pl.exceptions.PolarsError) as error:
            raise FieldwiseError(f"The model's record of who saw what is damaged ({error}). Train it again.") from None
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
        if settings.user_columns is not None or settings.item_columns is not None:
            raise FieldwiseError("user_columns and item_columns need the id columns too (--user and --item).")
        return settings
    check_columns(table, settings.user, settings.item)
    declared = kinds.kinds_from(settings.columns)
    taken = {table.find(name) for name in declared}
    ids = [name for name in table.match([str(settings.user), str(settings.item)]).values() if name not in taken]
    return replace(settings, columns=declared | dict.fromkeys(ids, kinds.Categorical(min_count=min_count)))


def remember(model: Model, data: Labelled) -> Model:
    """Gives `model` with the interactions of `data` added to those that it keeps. Called after each fit and update."""
    user, item = model.settings.get("user"), model.settings.get("item")
    if user is None or item is None:
        return model
    if KEY in model.extras:
        interactions = Interactions.from_state(model.extras[KEY]).extended(data.given, model.encoder)
    else:
        interactions = Interactions.of(data.given, user, item, model.encoder, SideRoles.of(model.settings))
    return replace(model, extras=model.extras | {KEY: interactions.state()})
