"""Decide the kind of every column, from what the user declared and what the first rows show."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features import kinds
from fieldwise.features.coders.sparse import SparseCoder
from fieldwise.features.inference import infer_kind
from fieldwise.kernels.team import run_each
from fieldwise.limits import MAX_FIELDS
from fieldwise.tables.table import Table

Fields = Sequence[Any] | Mapping[str, Sequence[Any]]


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


def _infer(table: Table, names: list[str], n_threads: int) -> dict[str, kinds.Kind]:
    """Each column is judged on the first batch in which it has a value."""
    found: dict[str, kinds.Kind] = {}
    for batch in table.batches(names) if names else ():
        pending = [batch.cells(name) for name in names if name not in found]
        guesses = run_each(lambda cells: infer_kind(cells, table.is_named), pending, n_threads)
        found |= {cells.series.name: kind for cells, kind in zip(pending, guesses, strict=True) if kind}
        if len(found) == len(names):
            break
    return {name: found.get(name, kinds.Categorical()) for name in names}


def _alphabetical(name: str) -> tuple[str, str]:
    """Sort names so that C2 comes before C10, by padding their numbers to the 20 digits of any 64-bit integer."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def plan_kinds(
    table: Table, columns: Mapping[str, Any] | None, fields: Fields | None, exclude: Sequence[str], n_threads: int
) -> tuple[dict[str, kinds.Kind], set[str]]:
    """Every field's kind, and the names of those that were inferred.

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
    inferred = _infer(table, [name for name in available if name not in taken], n_threads)
    every = declared | inferred
    return {name: every[name] for name in sorted(every, key=_alphabetical)}, set(inferred)
