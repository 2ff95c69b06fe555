"""Encodes records, which are rows as dicts, into the entries of `Encoder.encode` without building a frame.

Ids and numbers make one entry each, and one kernel call places all of either. The other coders are called
one by one. A value that raises `NeedsBatchEncoder` goes to its coder's `encode`, which alone refuses anything.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fieldwise.features.coders.base import Coder
from fieldwise.features.coders.categories import CategoricalCoder, HashedCoder
from fieldwise.features.coders.crosses import FieldCross
from fieldwise.features.coders.numbers import LINEAR_RANGE, BinnedCoder, NumericCoder
from fieldwise.features.coders.sparse import SparseCoder
from fieldwise.features.encoder import Encoder
from fieldwise.features.records.lexicon import Lexicon, blank_plan
from fieldwise.features.records.readers import READERS
from fieldwise.features.records.sparse import sparse_batch
from fieldwise.features.records.values import NeedsBatchEncoder, numbers_of
from fieldwise.forks import watched_after_fork
from fieldwise.kernels import records as kernels
from fieldwise.kernels.records import FIRST, IS_FLOAT32, ORDER, PLACE, START, STOP
from fieldwise.limits import MAX_CROSS_ORDER
from fieldwise.rows import Rows, side_by_side
from fieldwise.tables.frames import series_of
from fieldwise.tables.table import Batch

Starts = dict[str, tuple[int, int]]
_IDS, _NUMBERS = (CategoricalCoder, HashedCoder), (NumericCoder, BinnedCoder)
_SPLITS_KEPT = 32  # Callers use a few sets of candidate columns; the bound is for one that sends ever new sets.


def batch_of(records: list[dict], names: Sequence[str], origin: str) -> Batch:
    columns = {name: series_of(name, [record[name] for record in records]) for name in names}
    return Batch(columns, np.arange(len(records)), origin)


def _cell_reader(coders: Sequence[Coder]) -> Callable[[list[dict]], Sequence]:
    """Gives the coders' cells, row after row."""
    names = [coder.source for coder in coders]
    if len(names) < 2:
        return lambda records: [record[name] for record in records for name in names]
    pick = itemgetter(*names)
    return lambda records: pick(records[0]) if len(records) == 1 else list(chain.from_iterable(map(pick, records)))


class SingleEntryFields:
    """The fields that have at most one entry in a row: ids, numbers, and crosses of those."""

    def __init__(self, coders: list[Coder], pairs: list[FieldCross], starts: Starts, lexicon: Lexicon) -> None:
        names = [coder.name for coder in coders] + [pair.name for pair in pairs]
        places = {name: place for place, name in enumerate(names)}

        def plan(parts: Sequence[Any]) -> np.ndarray:
            part_names = [part.name for part in parts]
            first_features = [starts[name][0] for name in part_names]
            return lexicon.plan(part_names, [places[name] for name in part_names], first_features)

        self.lexicon = lexicon
        self.fields = np.array([starts[name][1] for name in names], np.uint16)
        self.ids = [coder for coder in coders if isinstance(coder, _IDS)]
        self.numbers: list[Any] = [coder for coder in coders if isinstance(coder, _NUMBERS)]
        self.id_cells, self.number_cells = _cell_reader(self.ids), _cell_reader(self.numbers)
        self.id_plan, self.pair_plan = plan(self.ids), plan(pairs)
        self.number_plan = blank_plan(len(self.numbers))
        self.digits = np.zeros((len(pairs), MAX_CROSS_ORDER, 3), np.int64)
        for line, digits, pair in zip(self.pair_plan, self.digits, pairs, strict=True):
            line[ORDER] = order = len(pair.kind.fields)
            digits[:order] = np.transpose([[places[name] for name in pair.kind.fields], pair.firsts, pair.multipliers])
        edges: list[float] = []
        for line, coder in zip(self.number_plan, self.numbers, strict=True):
            line[[PLACE, FIRST, START, STOP]] = places[coder.name], starts[coder.name][0], len(edges), -1
            line[IS_FLOAT32] = coder.is_float32
            if isinstance(coder, BinnedCoder):
                edges.extend(coder.edges)
                line[STOP] = len(edges)
            else:
                edges.extend((coder.center, coder.scale, LINEAR_RANGE) if coder.kind.scale else (0, 1, np.inf))
                edges.append(coder.kind.log)
        self.edges = np.array(edges, np.float64)

    def blank(self, n_rows: int) -> Rows:
        """Room for `fill` to write in."""
        fields = self.fields[None].repeat(n_rows, 0).ravel()
        features, values = np.empty(len(fields), np.int32), np.empty(len(fields), np.float32)
        return Rows(np.arange(n_rows + 1) * len(self.fields), features, fields, values)

    def fill(self, records: list[dict], rows: Rows, absent: int = -1) -> None:
        """An unknown combination gets the feature `absent` and the value 0, so any feature leaves the score alone."""
        n_rows, features, values = len(records), rows.features, rows.values
        if self.ids:
            self.lexicon.fill(self.id_plan, self.id_cells(records), n_rows, features, values)
        if self.numbers:
            numbers = numbers_of(self.number_cells(records))
            logs = np.log1p(np.abs(numbers))  # Only NumPy's logarithm is sure to give the batch path's last bit.
            n_outside = kernels.place_numbers(numbers, logs, self.number_plan, self.edges, n_rows, features, values)
            if n_outside < 0:
                raise NeedsBatchEncoder
            if n_outside:
                self._scale_tails(numbers.reshape(n_rows, -1), values.reshape(n_rows, -1))
        if len(self.pair_plan):
            slots, known = self.lexicon.slots, self.lexicon.known
            kernels.find_crosses(self.pair_plan, self.digits, slots, known, absent, n_rows, features, values)

    def _scale_tails(self, numbers: np.ndarray, values: np.ndarray) -> None:
        places = self.number_plan[:, PLACE]
        outside = np.isnan(values[:, places])
        for column in outside.any(0).nonzero()[0]:
            rows = outside[:, column]
            values[rows, places[column]] = self.numbers[column].scaled(numbers[rows, column])


Singles = SingleEntryFields


class RecordEncoder:
    """Gives flat rows, sorted by field, of some coders and pairs. Threads can share it."""

    def __init__(
        self,
        coders: list[Coder],
        pairs: list[FieldCross],
        starts: Starts,
        lexicon: Lexicon,
        hidden: Collection[str] = (),
    ) -> None:
        """The `hidden` coders are there to be crossed, and their entries are left out."""
        self.coders, self.pairs, self.starts, self.lexicon = coders, pairs, starts, lexicon
        self.sources = list(dict.fromkeys(source for coder in coders for source in coder.sources))
        self.sparse = next((coder for coder in coders if isinstance(coder, SparseCoder)), None)
        self._fields = {name: starts[c.name][1] + i for c in coders for i, name in enumerate(c.field_names)}
        self._hidden_fields = [self._fields[name] for c in coders if c.name in hidden for name in c.field_names]
        singles = {coder.name: coder for coder in coders if isinstance(coder, _IDS + _NUMBERS)}
        single_pairs = [pair for pair in pairs if singles.keys() >= set(pair.kind.fields)]
        self.singles = SingleEntryFields(list(singles.values()), single_pairs, starts, lexicon)
        self.has_only_singles = len(singles) == len(coders)
        self._other_coders = [coder for coder in coders if coder.name not in singles]
        self._other_pairs = [pair for pair in pairs if not singles.keys() >= set(pair.kind.fields)]
        # Not an lru_cache, whose cycle would keep a replaced model's vocabularies until a full collection.
        self._splits: dict[frozenset[str], tuple[RecordEncoder, RecordEncoder]] = {}

    def encode(self, records: list[dict], origin: str = "row") -> Rows:
        """There must be a record. One without some column raises KeyError."""
        if self.sparse:
            return self.encode_batch(sparse_batch(self.sparse, records, origin))
        try:
            self.singles.fill(records, singles := self.singles.blank(len(records)))
        except NeedsBatchEncoder:
            return self.encode_batch(batch_of(records, self.sources, origin))
        if self.has_only_singles and not self.pairs:
            return singles
        parts = [self._placed(coder, self._read(coder, records, origin)) for coder in self._other_coders]
        return self._joined([(singles, 0, 0), *parts], self._other_pairs)

    @watched_after_fork
    def encode_batch(self, batch: Batch) -> Rows:
        nothing = Rows.of(np.empty(0), offsets=np.zeros(len(batch) + 1))
        return self._joined([(nothing, 0, 0), *(self._placed(c, c.encode(batch)) for c in self.coders)], self.pairs)

    def _read(self, coder: Coder, records: list[dict], origin: str) -> Rows:
        try:
            return READERS[type(coder)](coder, records, self.lexicon)
        except NeedsBatchEncoder:
            return watched_after_fork(coder.encode)(batch_of(records, coder.sources, origin))

    def _placed(self, coder: Coder, part: Rows) -> tuple[Rows, int, int]:
        return part, self.starts[coder.owner.name][0], self.starts[coder.name][1]

    def _joined(self, parts: list[tuple[Rows, int, int]], pairs: list[FieldCross]) -> Rows:
        rows = side_by_side(parts).flat()
        if pairs:
            crossed = {name for pair in pairs for name in pair.kind.fields}
            fields = {name: rows.where(rows.fields == self._fields[name]) for name in crossed}
            rows = side_by_side([(rows, 0, 0), *((pair.encode(fields), *self.starts[pair.name]) for pair in pairs)])
        if self._hidden_fields:
            rows = rows.where(~np.isin(rows.fields, self._hidden_fields))
        return rows.sorted_by(rows.fields)

    def split(self, columns: frozenset[str]) -> tuple[RecordEncoder, RecordEncoder]:
        """Encoders of the fields that do not depend on `columns`, and of those that do."""
        if (parts := self._splits.get(columns)) is None:
            if len(self._splits) >= _SPLITS_KEPT:
                self._splits.clear()
            parts = self._splits[columns] = self._split(columns)
        return parts

    def _split(self, columns: frozenset[str]) -> tuple[RecordEncoder, RecordEncoder]:
        fixed = [coder for coder in self.coders if columns.isdisjoint(coder.sources)]
        fixed_fields = {name for coder in fixed for name in coder.field_names}
        fixed_pairs = [pair for pair in self.pairs if fixed_fields.issuperset(pair.kind.fields)]
        pairs = [pair for pair in self.pairs if not fixed_fields.issuperset(pair.kind.fields)]
        crossed = {name for pair in pairs for name in pair.kind.fields}
        hidden = {coder.name for coder in fixed if not crossed.isdisjoint(coder.field_names)}
        coders = [coder for coder in self.coders if coder not in fixed or coder.name in hidden]
        return (
            RecordEncoder(fixed, fixed_pairs, self.starts, self.lexicon),
            RecordEncoder(coders, pairs, self.starts, self.lexicon, hidden),
        )


_BUILT: WeakKeyDictionary[Encoder, RecordEncoder] = WeakKeyDictionary()


def for_records(encoder: Encoder) -> RecordEncoder:
    """Built on first use, and kept as long as `encoder`, which must have finished learning."""
    built = _BUILT.get(encoder)
    if built is None:
        coders = [coder for coder in encoder.coders if coder not in encoder.training_only]
        lexicon = Lexicon([*coders, *encoder.pairs])
        built = _BUILT[encoder] = RecordEncoder(coders, encoder.pairs, encoder.starts(), lexicon)
    return built
