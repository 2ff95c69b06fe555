"""Rows: the one encoded form that every model reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from fieldwise.kernels import ragged
from fieldwise.kernels.team import run_each

_ROWS_PER_THREAD = 2**12  # Fewer are joined sooner than a thread starts.


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges `start, …, start + length − 1`, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def _empty_entries(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.empty(n, np.int32), np.empty(n, np.uint16), np.empty(n, np.float32)


@dataclass(frozen=True)
class Block:
    """Entries that many rows share, such as a user's item set: row r has those of `pool` row `index[r]`."""

    pool: Rows
    index: np.ndarray  # int32
    first_feature: int = 0  # added to the pool's numbers
    first_field: int = 0


@dataclass(frozen=True)
class Rows:
    """Row r is the entries `offsets[r]` up to `offsets[r + 1]`, and those of its blocks.

    An entry is (field, feature, value). A row's entries are sorted by field, and a sequence keeps its order
    within its field. A dense vector is one entry for each of its components.
    """

    offsets: np.ndarray  # int64, from 0
    features: np.ndarray  # int32
    fields: np.ndarray  # uint16
    values: np.ndarray  # float32
    blocks: tuple[Block, ...] = ()

    @staticmethod
    def of(
        features: np.ndarray,
        values: np.ndarray | None = None,
        offsets: np.ndarray | None = None,
        fields: np.ndarray | None = None,
    ) -> Rows:
        """Rows from loosely typed arrays. By default: one entry per row, of value 1, in field 0."""
        n = len(features)
        return Rows(
            np.arange(n + 1) if offsets is None else np.require(offsets, np.int64, ("C", "W")),
            np.require(features, np.int32, ("C", "W")),
            np.zeros(n, np.uint16) if fields is None else np.require(fields, np.uint16, ("C", "W")),
            np.ones(n, np.float32) if values is None else np.require(values, np.float32, ("C", "W")),
        )

    @staticmethod
    def shared(pool: Rows, index: np.ndarray) -> Rows:
        """Rows whose only entries are those of `pool`'s rows `index`."""
        empty = Rows.of(np.empty(0), offsets=np.zeros(len(index) + 1))
        return replace(empty, blocks=(Block(pool, index),))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def row_of_entries(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def flat_lengths(self) -> np.ndarray:
        """Each row's number of entries, its blocks' included."""
        return sum((np.diff(b.pool.offsets)[b.index] for b in self.blocks), np.diff(self.offsets))

    def slice(self, start: int, stop: int) -> Rows:
        offsets = self.offsets[start : stop + 1]
        blocks = tuple(replace(block, index=block.index[start:stop]) for block in self.blocks)
        return self._pick(offsets - offsets[0], np.s_[offsets[0] : offsets[-1]], blocks)

    def take(self, rows: np.ndarray) -> Rows:
        starts = self.offsets[:-1][rows]
        offsets = offsets_of(self.offsets[1:][rows] - starts)
        out = _empty_entries(offsets[-1])
        ragged.copy_rows(starts, self.features, self.fields, self.values, offsets, *out)
        return Rows(offsets, *out, tuple(replace(block, index=block.index[rows]) for block in self.blocks))

    def _pick(self, offsets: np.ndarray, entries: object, blocks: tuple[Block, ...]) -> Rows:
        return Rows(offsets, self.features[entries], self.fields[entries], self.values[entries], blocks)  # type: ignore[call-overload]

    def where(self, kept: np.ndarray) -> Rows:
        """The same rows with only some entries."""
        return self._pick(offsets_of(kept)[self.offsets], kept, self.blocks)

    def sorted_by(self, keys: np.ndarray) -> Rows:
        """The same rows, each with its entries in stable order of `keys`, which lie in 0 … 2³¹."""
        if ragged.is_sorted(self.offsets, keys):
            return self
        return self._pick(self.offsets, np.argsort(self.row_of_entries() << 32 | keys, kind="stable"), self.blocks)

    def flat(self) -> Rows:
        """The same rows with their blocks written out."""
        if not self.blocks:
            return self
        shared = [(b.pool.take(b.index), b.first_feature, b.first_field) for b in self.blocks]
        rows = side_by_side([(replace(self, blocks=()), 0, 0), *shared])
        return rows.sorted_by(rows.fields)

    def spans(self, n_entries: int) -> Iterator[tuple[int, int]]:
        """Runs of rows (start, stop) that each hold about `n_entries` when flat."""
        ends = np.cumsum(self.flat_lengths() + 1)
        inner = np.flatnonzero(np.diff(ends // n_entries)) + 1
        return pairwise([0, *inner.tolist(), len(self)] if len(self) else [])

    def state(self) -> dict[str, np.ndarray]:
        """The arguments for `Rows.of` that give these rows, flat."""
        rows = self.flat()
        return {"offsets": rows.offsets, "features": rows.features, "fields": rows.fields, "values": rows.values}

    def check(self, n_features: int, n_fields: int) -> None:
        """Kernels trust their indices, so this comes before each of them."""
        for block in self.blocks:
            block.pool.check(n_features - block.first_feature, n_fields - block.first_field)
        sizes = {self.offsets[-1], len(self.features), len(self.fields), len(self.values)}
        if self.offsets[0] or len(sizes) > 1 or (self.offsets[1:] < self.offsets[:-1]).any():
            raise IndexError("the offsets of rows do not fit their entries")
        if len(self.features) and (self.features.view(np.uint32).max() >= n_features or self.fields.max() >= n_fields):
            raise IndexError(f"rows do not fit a model of {n_features} features in {n_fields} fields")


def _is_one_hot(rows: Rows) -> bool:
    """Tells whether each row is one feature, of value 1 in field 0."""
    if not len(rows) == len(rows.features) > 0 or rows.fields.any() or rows.features.min() < 0:
        return False
    return bool((rows.values == 1).all() and (rows.offsets[1:] > rows.offsets[:-1]).all())


def side_by_side(
    parts: Sequence[tuple[Rows, int, int]], picks: Sequence[np.ndarray | None] = (), n_threads: int = 1
) -> Rows:
    """Join parts of the same rows, each given with the numbers to add to its features and fields.

    A part that has `picks` stands for those of its rows. Entries with a negative feature are left out.
    """
    table, held, blocks = [], [], []
    n_rows = len(picks[0] if picks and picks[0] is not None else parts[0][0])
    for (part, first_feature, first_field), pick in zip(parts, picks or [None] * len(parts), strict=True):
        if len(part if pick is None else pick) != n_rows:
            raise IndexError("parts differ in their number of rows")
        arrays = [part.offsets, part.features, part.fields, part.values, *([] if pick is None else [pick])]
        held.append(list(map(np.ascontiguousarray, arrays, (np.int64, np.int32, np.uint16, np.float32, np.int32))))
        table.append([*(array.ctypes.data for array in held[-1]), *[0] * (pick is None), first_feature, first_field])
        for block in part.blocks:
            index = block.index if pick is None else block.index[pick]
            blocks.append(
                Block(block.pool, index, block.first_feature + first_feature, block.first_field + first_field)
            )
        if pick is not None and _is_one_hot(part):
            table[-1][ragged.OFFSETS] = 0
    addresses = np.array(table, np.int64)
    uneven = addresses[addresses[:, ragged.OFFSETS] != 0]
    lengths = np.full(n_rows, len(addresses) - len(uneven), np.int64)
    n_spans = min(n_threads, n_rows // _ROWS_PER_THREAD + 1)
    spans = [(n_rows * i // n_spans, n_rows * (i + 1) // n_spans) for i in range(n_spans)]
    run_each(lambda span: ragged.add_lengths(uneven, *span, lengths), spans if len(uneven) else (), n_threads)
    offsets = offsets_of(lengths)
    out = _empty_entries(offsets[-1])
    run_each(
        lambda span: ragged.join_entries(addresses, *span, *(own[offsets[span[0]] :] for own in out)), spans, n_threads
    )
    return Rows(offsets, *out, tuple(blocks))


def end_to_end(parts: Sequence[Rows]) -> Rows:
    """The rows of each part in turn. The parts must come from one encoder, and so share their pools."""
    if len(parts) == 1:
        return parts[0]
    blocks = tuple(
        replace(block, index=np.concatenate([part.blocks[i].index for part in parts]))
        for i, block in enumerate(parts[0].blocks)
    )
    return Rows(
        offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
        np.concatenate([part.features for part in parts]),
        np.concatenate([part.fields for part in parts]),
        np.concatenate([part.values for part in parts]),
        blocks,
    )
