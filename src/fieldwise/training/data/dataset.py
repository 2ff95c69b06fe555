"""Encoded rows with their targets, kept on disk when there are many, and read back in shuffled chunks.

The file has no name and lasts as long as the fit, so it can be neither shared nor stale.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xxhash

from fieldwise.errors import FieldwiseError
from fieldwise.kernels import ragged
from fieldwise.rows import Block, Rows, offsets_of

RESIDENT_BYTES = 2**29  # a data set up to this size is read back once
BUFFER_BYTES = 2**27  # a larger one, this much at a time
_SPOOL_BYTES = 2**26
_PIECE_ENTRIES = 2**17
_RUN = 16  # rows that a shuffle of a large chunk keeps together, which spares cache misses
_LARGE_CHUNK_ENTRIES = 2**23
# Shared entries are written out a part at a time. A part's size follows the number of rows, and not their lengths,
# since the whole history of a user with n rows makes n² entries.
_FLAT_ENTRIES_PER_ROW = 64
_BYTES_PER_FLAT_ENTRY = 40  # with the copies that are made on the way
# A piece is these arrays, and then an int32 index for each block.
_PER_ROW, _PER_ENTRY = (np.int32, np.float64, np.float64), (np.int32, np.uint16, np.float32)
_REPEATED = 4, 5  # the fields and the values


@dataclass(frozen=True)
class Examples:
    rows: Rows
    targets: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def groupings(self) -> dict[Hashable, tuple[Rows, np.ndarray]]:
        """Where solvers keep the rows as their kernels want them, for as long as these stay in memory."""
        return {}

    def take(self, rows: np.ndarray) -> Examples:
        return Examples(self.rows.take(rows), self.targets[rows], self.weights[rows])

    def slice(self, start: int, stop: int) -> Examples:
        return Examples(self.rows.slice(start, stop), self.targets[start:stop], self.weights[start:stop])


@dataclass(frozen=True)
class Piece:
    position: int
    n_rows: int
    n_entries: int
    n_flat_entries: int
    period: int = 0  # if set, every row has this many entries, with the fields and values that are stored for the first


class Store:
    """The file of pieces. `rescale` turns the targets and weights as written into those to train on."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._end = 0
        self._blocks: tuple[Block, ...] = ()
        self.digest = xxhash.xxh3_128()
        self.rescale: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] = lambda *same: same

    def close(self) -> None:
        self._file.close()

    def write(self, examples: Examples) -> list[Piece]:
        self._blocks = examples.rows.blocks
        return [self._write(examples.slice(*span)) for span in replace(examples.rows, blocks=()).spans(_PIECE_ENTRIES)]

    def _write(self, examples: Examples) -> Piece:
        rows, lengths = examples.rows, np.diff(examples.rows.offsets)
        period = int(lengths[0]) if lengths[0] and (lengths == lengths[0]).all() else 0
        if period and not all((array[period:] == array[:-period]).all() for array in (rows.fields, rows.values)):
            period = 0
        piece = Piece(self._end, len(rows), len(rows.features), int(rows.flat_lengths().sum()), period)
        stored = np.s_[: period or None]
        arrays = [lengths, examples.targets, examples.weights, rows.features, rows.fields[stored], rows.values[stored]]
        arrays += [block.index for block in rows.blocks]
        try:
            self._file.seek(self._end)
            for array, dtype in zip(arrays, self._dtypes(), strict=True):
                self._end += self._file.write(data := np.ascontiguousarray(array, dtype).data)
                self.digest.update(data)
        except OSError as error:
            raise FieldwiseError(
                f"Cannot keep the encoded rows in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room."
            ) from None
        return piece

    def _dtypes(self) -> tuple[type, ...]:
        return (*_PER_ROW, *_PER_ENTRY, *[np.int32] * len(self._blocks))

    def read(self, pieces: Sequence[Piece]) -> Examples:
        sizes = np.array([[p.n_rows] * 3 + [p.n_entries] * 3 + [p.n_rows] * len(self._blocks) for p in pieces])
        ends = np.cumsum(sizes, 0)
        arrays = [np.empty(size, dtype) for size, dtype in zip(ends[-1], self._dtypes(), strict=True)]
        for piece, piece_sizes, piece_ends in zip(pieces, sizes, ends, strict=True):
            self._file.seek(piece.position)
            for number, (array, size, end) in enumerate(zip(arrays, piece_sizes, piece_ends, strict=True)):
                copies = array[end - size : end].reshape(
                    (-1, piece.period) if piece.period and number in _REPEATED else (1, size)
                )
                self._file.readinto(copies[0].data)
                copies[1:] = copies[0]
        lengths, targets, weights, features, fields, values, *indices = arrays
        blocks = tuple(replace(block, index=index) for block, index in zip(self._blocks, indices, strict=True))
        targets, weights = (array.astype(np.float32) for array in self.rescale(targets, weights))
        return Examples(Rows(offsets_of(lengths), features, fields, values, blocks), targets, weights)


class Dataset:
    """Some of a store's pieces. Their rows are in no particular order."""

    def __init__(self, store: Store, pieces: list[Piece]) -> None:
        self.store, self.pieces = store, pieces
        self.n_rows = sum(piece.n_rows for piece in pieces)
        self.n_entries = sum(piece.n_flat_entries for piece in pieces)  # with blocks written out
        self.n_bytes = sum(10 * piece.n_entries + 40 * piece.n_rows for piece in pieces)  # in memory

    @classmethod
    def of(cls, examples: Examples) -> Dataset:
        """Rows that are in memory already."""
        data = cls(
            Store(), [Piece(0, len(examples), len(examples.rows.features), int(examples.rows.flat_lengths().sum()))]
        )
        data.store.close()
        data.whole, data.n_bytes = examples, 0
        return data

    def __add__(self, other: Dataset) -> Dataset:
        return Dataset(self.store, self.pieces + other.pieces)

    @cached_property
    def whole(self) -> Examples:
        """All rows at once, whatever their size."""
        return self.store.read(self.pieces)

    def release(self) -> None:
        vars(self).pop("whole", None)

    def sample(self, n_rows: int, rng: np.random.Generator) -> Dataset:
        """About `n_rows` of the rows, as whole pieces."""
        if len(self.pieces) == 1:  # as for rows that are only in memory
            return self
        n_pieces = int(np.ceil(len(self.pieces) * n_rows / self.n_rows))
        return Dataset(self.store, [self.pieces[i] for i in rng.permutation(len(self.pieces))[:n_pieces]])

    def chunks(self, rng: np.random.Generator | None = None) -> Iterator[Examples]:
        """Every row once. With `rng`, each chunk of a large data set is a random choice of its pieces."""
        if self.n_bytes <= RESIDENT_BYTES:
            yield self.whole
            return
        order = np.arange(len(self.pieces)) if rng is None else rng.permutation(len(self.pieces))
        for chosen in np.array_split(order, min(-(-self.n_bytes // BUFFER_BYTES), len(order))):
            yield self.store.read([self.pieces[i] for i in chosen])

    def shuffled(self, rng: np.random.Generator) -> Iterator[tuple[Examples, np.ndarray]]:
        """Chunks without blocks, each with the order in which to visit its rows."""
        for chunk in self.chunks(rng):
            if chunk.rows.blocks:
                affordable = max(_FLAT_ENTRIES_PER_ROW * len(chunk), _PIECE_ENTRIES)
                part_entries = min(affordable, BUFFER_BYTES // _BYTES_PER_FLAT_ENTRY)
                n_parts = min(int(chunk.rows.flat_lengths().sum()) // part_entries + 1, len(chunk))
                for rows in np.array_split(rng.permutation(len(chunk)), n_parts):
                    part = chunk.take(rows)
                    yield replace(part, rows=part.rows.flat()), np.arange(len(part))
            else:
                run = _RUN if len(chunk.rows.features) > _LARGE_CHUNK_ENTRIES else 1
                order = (rng.permutation(-(-len(chunk) // run))[:, None] * run + np.arange(run)).ravel()
                yield chunk, order[order < len(chunk)]

    def counts(self, n_features: int, n_fields: int) -> np.ndarray:
        """For each feature, the total weight of the rows that have it."""
        counts = np.zeros(n_features)
        for chunk in self.chunks():
            chunk.rows.check(n_features, n_fields)
            ragged.add_counts(chunk.rows.offsets, chunk.rows.features, chunk.weights, counts)
            for block in chunk.rows.blocks:
                weights = np.bincount(block.index, chunk.weights, len(block.pool)).astype(np.float32)
                ragged.add_counts(block.pool.offsets, block.pool.features, weights, counts[block.first_feature :])
        return counts
