"""Decide the kind of every column, from what the user declared and what the first rows show."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features import kinds
from fieldwise.features.coders.sparse import SparseCoder
from fieldwise.features.id_trial import outcomes_of
from fieldwise.features.inference import ROWS_TO_BE_SURE, Guess, infer_kind, measure_kind
from fieldwise.features.labelled import Labelled
from fieldwise.kernels.team import run_each
from fieldwise.limits import MAX_FIELDS
from fieldwise.tables.cells import Cells, canonical
from fieldwise.tables.table import TYPED_NAME, Batch, Table
from fieldwise.tables.times import format_of

Fields = Sequence[Any] | Mapping[str, Sequence[Any]]
_DECLARED_TYPES: dict[str | None, kinds.Kind] = {
    "token": kinds.Categorical(),
    "token_seq": kinds.MultiValued(separator=" "),
    "float_seq": kinds.Vector(separator=" "),
}


class Plan(NamedTuple):
    kinds: dict[str, kinds.Kind]  # of every field
    inferred: set[str]
    tentative: list[str]  # the columns that more rows could show to be ids


def _groups(fields: Fields, columns: Sequence[Any]) -> dict[str, list[Any]]:
    """`fields=` as a dict from each field's name to its columns."""
    if isinstance(fields, Mapping):
        return {str(name): list(members) for name, members in fields.items()}
    if len(fields) != len(columns):
        raise FieldwiseError(f"fields names {len(fields):,} columns' fields, but there are {len(columns):,} columns.")
    groups: dict[str, list[Any]] = {}
    for column, field in zip(columns, fields, strict=True):
        groups.setdefault(str(field), []).append(column)
    return groups


def sparse_coder(table: Table, columns: Mapping[str, Any] | None, fields: Fields | None) -> SparseCoder:
    coder = SparseCoder()
    coder.width = table.width
    if columns:
        raise FieldwiseError(f"{table.label} is already encoded, so it has no columns to declare. Remove them.")
    if fields is None:
        return coder
    if coder.width is None:
        raise FieldwiseError("fields groups the columns of a matrix or frame. For text, use the libffm format.")
    groups = _groups(fields, range(coder.width))
    members = np.concatenate([np.asarray(members, np.int64) for members in groups.values()])
    if len(groups) > MAX_FIELDS or not np.array_equal(np.sort(members), np.arange(coder.width)):
        raise FieldwiseError(
            f"fields must put each of the {coder.width:,} columns in one of at most {MAX_FIELDS:,} fields."
        )
    coder.group_names, coder.column_fields = list(groups), np.empty(coder.width, np.uint16)
    coder.column_fields[members] = np.repeat(np.arange(len(groups)), [len(group) for group in groups.values()])
    return coder


def _columns_taken(name: str, kind: kinds.Kind) -> list[str]:
    """The columns that a declaration stands for. Those that it only derives from are still inferred."""
    if isinstance(kind, kinds.Cross | kinds.History | kinds.SideTable):
        return []
    source = getattr(kind, "source", None)
    weights = [kind.weights] if isinstance(kind, kinds.MultiValued) and kind.weights else []
    return [*(source if isinstance(source, tuple) else [name]), *weights]


def _distinct(batch: Batch, *names: str) -> int:
    return pl.DataFrame({name: batch.columns[name] for name in names}).n_unique()


def _is_attribute(batch: Batch, name: str, ids: list[str], rivals: list[str]) -> bool:
    """Says whether a column follows from an id, as a user's age does. Its values then only echo the id's effects.

    `rivals` are other columns that only the target marks as ids. Of two that follow from each other, neither yields.
    """
    n_values = _distinct(batch, name)
    for other in [*ids, *rivals]:
        n_ids = _distinct(batch, other)
        if n_values + (other in rivals) <= n_ids <= len(batch) / 2 and _distinct(batch, name, other) == n_ids:
            return True
    return False


def _guess(table: Table, outcomes: np.ndarray | None, cells: Cells) -> Guess | None:
    typed = TYPED_NAME.fullmatch(cells.series.name)
    declared = table.types.get(cells.series.name, typed[2] if typed else None)
    if declared in _DECLARED_TYPES:
        return Guess(_DECLARED_TYPES[declared])
    if declared == "float":
        return Guess(measure_kind(cells))
    return infer_kind(cells, table.is_named, outcomes)


def _guesses(
    table: Table, names: list[str], declared_ids: list[str], data: Labelled | None, n_threads: int
) -> dict[str, Guess]:
    """Each column is judged on the first batch in which it has a value."""
    found: dict[str, Guess] = {}
    read = list(dict.fromkeys([*names, *declared_ids, *(data.columns if data else ())]))
    for batch in table.batches(read) if names else ():
        pending = [name for name in names if name not in found]
        guess = partial(_guess, table, outcomes_of(batch, data) if data else None)
        guesses = zip(pending, run_each(guess, [batch.cells(name) for name in pending], n_threads), strict=True)
        new = {name: guess for name, guess in guesses if guess}
        found |= new
        ids = [name for name, guess in found.items() if guess.kind == kinds.Categorical() and not guess.otherwise]
        tried = {name: guess.otherwise for name, guess in new.items() if guess.otherwise}
        for name, otherwise in tried.items():
            if _is_attribute(batch, name, [*declared_ids, *ids], list(tried)):
                found[name] = Guess(otherwise)
        if len(found) == len(names):
            break
    return {name: found.get(name, Guess(kinds.Categorical())) for name in names}


def _fields_of(guesses: dict[str, Guess], taken: Collection[str]) -> dict[str, kinds.Kind]:
    """Gives each column a field of its name, and a second one where it is used both ways."""
    fields = {name: guess.kind for name, guess in guesses.items()}
    for name, guess in guesses.items():
        second = f"{name}.bins" if isinstance(guess.second, kinds.Binned) else f"{name}.id"
        if guess.second and second not in taken:
            fields[second] = replace(guess.second, source=name)  # type: ignore[call-arg]
    return fields


def _with_digit_formats(table: Table, declared: dict[str, kinds.Kind]) -> dict[str, kinds.Kind]:
    """Gives a format to each declared time that is written as digits, such as 20240315."""
    pending = {name: kind for name, kind in declared.items() if isinstance(kind, kinds.Timestamp) and not kind.format}
    found = dict(declared)
    for batch in table.batches(list({kind.source or name: 0 for name, kind in pending.items()})) if pending else ():
        for name, kind in list(pending.items()):
            cells = batch.cells(kind.source or name)
            if (canonical(cells.texts()) != "").any():
                found[name] = replace(pending.pop(name), format=format_of(cells))
        if not pending:
            break
    return found


def _alphabetical(name: str) -> tuple[str, str]:
    """Sort names so that C2 comes before C10, by padding their numbers to the 20 digits of any 64-bit integer."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def plan_kinds(
    table: Table,
    columns: Mapping[str, Any] | None,
    fields: Fields | None,
    exclude: Sequence[str],
    n_threads: int,
    data: Labelled | None = None,
) -> Plan:
    """Gives every field a kind, with the help of `data`'s target if that is given.

    Fields are in order of name, so that the order of a table's columns does not change its model.
    """
    declared = kinds.kinds_from(columns)
    available = [name for name in table.names if name not in exclude]
    for name, members in _groups(fields, available).items() if fields is not None else ():
        declared[name] = kinds.Vector(source=[m if isinstance(m, str) else available[m] for m in members])
    taken = {table.find(column) for name, kind in declared.items() for column in _columns_taken(name, kind)}
    declared_columns = [table.find(name) for name in declared]
    if clash := [name for name in declared_columns if name in available and name not in taken]:
        raise FieldwiseError(f"{listed(clash)} already names a column. Give the derived field another name.")
    table.match([name for name, kind in declared.items() if isinstance(kind, kinds.Ignore)])
    ids = [kind.source or name for name, kind in declared.items() if isinstance(kind, kinds.Categorical)]
    guesses = _guesses(table, [name for name in available if name not in taken], ids, data, n_threads)
    tentative = [name for name, guess in guesses.items() if guess.is_tentative]
    if data and data.starts_a_stream:  # An update cannot add a field, so each that may be needed is there from now on.
        guesses |= {name: replace(guesses[name], second=kinds.Categorical()) for name in tentative}
        tentative = []
    inferred = _fields_of(guesses, {*table.names, *declared})
    every = _with_digit_formats(table, declared) | inferred
    return Plan({name: every[name] for name in sorted(every, key=_alphabetical)}, set(inferred), sorted(tentative))


def review_kinds(data: Labelled, names: list[str]) -> tuple[list[str], list[str]]:
    """Gives those of the columns on which the first rows of `data` leave no doubt, and those of them that are ids."""
    batch = next(data.batches(names), None)
    if batch is None:
        return [], []
    ids, outcomes = [], outcomes_of(batch, data)
    for name in names:
        repeats = _distinct(batch, name) < len(batch) / 2 and len(batch) >= ROWS_TO_BE_SURE / 10
        with suppress(FieldwiseError):  # A fault in the rows is left for the update to report.
            guess = infer_kind(batch.cells(name), True, outcomes) if repeats else None
            ids += [name] if guess and isinstance(guess.kind, kinds.Categorical) else []
    return names if len(batch) >= ROWS_TO_BE_SURE else ids, ids
