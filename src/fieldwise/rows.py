"""Rows: the one encoded form that every model reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from fieldwise.kernels import ragged

_CACHED_ENTRIES = 2**16  # output that stays in the cache while each part adds to it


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


def side_by_side(parts: Sequence[tuple[Rows, int, int]]) -> Rows:
    """Join parts of the same rows, each given with the numbers to add to its features and fields.

    Entries with a negative feature are left out.
    """
    lengths = np.zeros(len(parts[0][0]), np.int64)
    for part, _, _ in parts:
        if len(part) != len(lengths):
            raise IndexError("parts differ in their number of rows")
        ragged.add_lengths(part.offsets, part.features, lengths)
    offsets = offsets_of(lengths)
    out = _empty_entries(offsets[-1])
    cursors = offsets[:-1].copy()
    step = max(_CACHED_ENTRIES * len(lengths) // max(offsets[-1], 1), 1024)
    for start in range(0, len(lengths), step):
        for part, first_feature, first_field in parts:
            entries = part.offsets[start:], part.features, part.fields, part.values
            ragged.append_entries(*entries, first_feature, first_field, cursors[start : start + step], *out)
    blocks = tuple(
        replace(block, first_feature=block.first_feature + first_feature, first_field=block.first_field + first_field)
        for part, first_feature, first_field in parts
        for block in part.blocks
    )
    return Rows(offsets, *out, blocks)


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
