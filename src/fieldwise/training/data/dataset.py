"""Encoded rows with their targets, kept on disk when there are many, and read back in shuffled chunks.

The file has no name and lasts as long as the fit, so it can be neither shared nor stale.
"""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from threading import Lock
from typing import IO, Any

import numpy as np
import xxhash

from fieldwise.kernels import ragged
from fieldwise.kernels.sgd.lambdas import starts_of
from fieldwise.kernels.team import run_each
from fieldwise.objectives.base import Observed
from fieldwise.rows import Block, Rows, offsets_of
from fieldwise.tables.spool import no_room

RESIDENT_BYTES = 2**29  # a data set up to this size is read back once
BUFFER_BYTES = 2**27  # a larger one, this much at a time
_SPOOL_BYTES = 2**26  # A store up to this size needs no file.
_PIECE_ENTRIES = 2**17
_PIECES_PER_THREAD = 8
_RUN = 16  # rows that a shuffle of a large chunk keeps together, which spares cache misses
_LARGE_CHUNK_ENTRIES = 2**23
# Shared entries are written out a part at a time. A part's size follows the number of rows, and not their lengths,
# since the whole history of a user with n rows makes n² entries.
_FLAT_ENTRIES_PER_ROW = 64
_BYTES_PER_FLAT_ENTRY = 40  # with the copies that are made on the way
_BUCKETS = 64  # that queries are hashed into, so that each query's rows can be read back together
# A piece is these arrays, an int32 index for each block, and then any base scores, queries and ages.
_PER_ROW, _PER_ENTRY = (np.int32, np.float64, np.float64), (np.int32, np.uint16, np.float32)
_REPEATED = 4, 5  # the fields and the values


@dataclass(frozen=True)
class Examples:
    rows: Rows
    targets: np.ndarray
    weights: np.ndarray
    base_scores: np.ndarray | None = None
    groups: np.ndarray | None = None  # only for a loss or a metric of queries, whose rows no sample or fold may part
    ages: np.ndarray | None = None  # only for rows in order of time: the share of the table's rows that are later

    @property
    def observed(self) -> Observed:
        return Observed(self.targets, self.weights, self.base_scores, self.groups)

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def groupings(self) -> dict[Hashable, tuple[Rows, np.ndarray]]:
        """Where solvers keep the rows as their kernels want them, for as long as these stay in memory."""
        return {}

    def take(self, rows: np.ndarray) -> Examples:
        return Examples(self.rows.take(rows), *self.observed.take(rows), self._ages_of(rows))

    def slice(self, start: int, stop: int) -> Examples:
        part = np.s_[start:stop]
        return Examples(self.rows.slice(start, stop), *self.observed.take(part), self._ages_of(part))

    def _ages_of(self, rows: Any) -> np.ndarray | None:
        return None if self.ages is None else self.ages[rows]


@dataclass(frozen=True)
class Piece:
    position: int
    n_rows: int
    n_entries: int
    n_flat_entries: int
    period: int = 0  # if set, every row has this many entries, with the fields and values that are stored for the first
    bucket: int | None = None  # of its queries


def _return_freed_memory() -> None:
    """glibc keeps for each thread what its batches have freed, and cannot make one large array out of that."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Store:
    """The file of pieces. `rescale` turns the targets and weights as written into those to train on."""

    def __init__(self) -> None:
        self.n_threads = 1
        self._held: dict[int, list[np.ndarray]] = {}  # each piece's arrays by its position, until there is a file
        self._file: IO[bytes] | None = None
        self._seeking = Lock()
        self._end = 0
        self._blocks: tuple[Block, ...] = ()
        self._extras: dict[str, np.ndarray] = {}  # an empty array like each that the examples have
        self.digest = xxhash.xxh3_128()
        self.rescale: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] = lambda *same: same

    def close(self) -> None:
        self._held = {}
        if self._file:
            self._file.close()

    def write(self, examples: Examples) -> list[Piece]:
        self._blocks = examples.rows.blocks
        extras = {"base_scores": examples.base_scores, "groups": examples.groups, "ages": examples.ages}
        self._extras = {name: array[:0].copy() for name, array in extras.items() if array is not None}
        if examples.groups is None:
            return self._write_pieces(examples)
        buckets = examples.groups % np.uint64(_BUCKETS)
        return [
            replace(piece, bucket=bucket)
            for bucket in np.unique(buckets).tolist()
            for piece in self._write_pieces(examples.take(np.flatnonzero(buckets == bucket)))
        ]

    def _write_pieces(self, examples: Examples) -> list[Piece]:
        return [self._write(examples.slice(*span)) for span in replace(examples.rows, blocks=()).spans(_PIECE_ENTRIES)]

    def _write(self, examples: Examples) -> Piece:
        rows, lengths = examples.rows, np.diff(examples.rows.offsets)
        period = int(lengths[0]) if lengths[0] and (lengths == lengths[0]).all() else 0
        if period and not all((array[period:] == array[:-period]).all() for array in (rows.fields, rows.values)):
            period = 0
        piece = Piece(self._end, len(rows), len(rows.features), int(rows.flat_lengths().sum()), period)
        stored = np.s_[: period or None]
        arrays = [lengths, examples.targets, examples.weights, rows.features, rows.fields[stored], rows.values[stored]]
        arrays += [block.index for block in rows.blocks] + [getattr(examples, name).ravel() for name in self._extras]
        arrays = [
            np.array(array, dtype, copy=None if self._file else True, order="C")
            for array, dtype in zip(arrays, self._dtypes(), strict=True)
        ]
        for array in arrays:
            self._end += array.nbytes
            self.digest.update(array.data)
        self._held[piece.position] = arrays
        if self._end > _SPOOL_BYTES:
            self._write_held()
        return piece

    def _write_held(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.seek(0, os.SEEK_END)
            self._file.writelines(array.data for arrays in self._held.values() for array in arrays)
            self._file.flush()
        except OSError as error:
            raise no_room("the encoded rows", error) from None
        self._held = {}

    def _read_into(self, piece: Piece, arrays: list[np.ndarray]) -> None:
        if not self._file:
            for array, held in zip(arrays, self._held[piece.position], strict=True):
                array[:] = held
            return
        for array in arrays:
            array[:] = 0  # New pages cost more than the copy, so threads get them before they queue.
        with self._seeking:
            self._file.seek(piece.position)
            for array in arrays:
                self._file.readinto(array.data)  # type: ignore[attr-defined]

    def _dtypes(self) -> list[Any]:
        return [
            *_PER_ROW,
            *_PER_ENTRY,
            *[np.int32] * len(self._blocks),
            *(like.dtype for like in self._extras.values()),
        ]

    def read(self, pieces: Sequence[Piece]) -> Examples:
        widths = [1] * len(self._blocks) + [prod(like.shape[1:]) for like in self._extras.values()]
        sizes = np.array([[p.n_rows] * 3 + [p.n_entries] * 3 + [p.n_rows * width for width in widths] for p in pieces])
        ends = np.cumsum(sizes, 0)
        if ends[-1].max() > _LARGE_CHUNK_ENTRIES:
            _return_freed_memory()
        arrays = [np.empty(size, dtype) for size, dtype in zip(ends[-1], self._dtypes(), strict=True)]

        def fill(number: int) -> None:
            piece = pieces[number]
            own = [
                array[end - size : end] for array, size, end in zip(arrays, sizes[number], ends[number], strict=True)
            ]
            self._read_into(piece, [a[: piece.period or None] if i in _REPEATED else a for i, a in enumerate(own)])
            for i in _REPEATED if piece.period else ():
                copies = own[i].reshape(-1, piece.period)
                copies[1:] = copies[0]

        # Each thread has a stretch of its own, since threads that fill one large page wait for each other.
        stretches = np.array_split(np.arange(len(pieces)), min(self.n_threads, len(pieces) // _PIECES_PER_THREAD + 1))
        run_each(lambda numbers: list(map(fill, numbers)), stretches, self.n_threads)
        lengths, targets, weights, features, fields, values, *rest = arrays
        indices, flat_extras = rest[: len(self._blocks)], rest[len(self._blocks) :]
        extras = {
            name: flat.reshape(-1, *like.shape[1:])
            for (name, like), flat in zip(self._extras.items(), flat_extras, strict=True)
        }
        blocks = tuple(replace(block, index=index) for block, index in zip(self._blocks, indices, strict=True))
        targets, weights = (array.astype(np.float32) for array in self.rescale(targets, weights))
        return Examples(Rows(offsets_of(lengths), features, fields, values, blocks), targets, weights, **extras)


def random_order(n_rows: int, groups: np.ndarray | None, rng: np.random.Generator, run: int = 1) -> np.ndarray:
    """Shuffles whole queries, or else runs of that many rows."""
    if groups is not None:
        keys, queries = np.unique_inverse(groups)
        return np.argsort(rng.permutation(len(keys))[queries], kind="stable")
    order = (rng.permutation(-(-n_rows // run))[:, None] * run + np.arange(run)).ravel()
    return order[order < n_rows]


def split_whole(order: np.ndarray, n_parts: int, groups: np.ndarray | None) -> list[np.ndarray]:
    """Cuts an order of rows into about `n_parts` of nearly equal sizes, and never inside a query."""
    if groups is None:
        return np.array_split(order, n_parts)
    starts = starts_of(groups[order])
    cuts = np.unique(starts[np.searchsorted(starts, np.linspace(0, len(order), n_parts + 1))])
    return np.split(order, cuts[1:-1])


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

    def _units(self) -> list[list[Piece]]:
        """Gives the pieces in the groups that must be read together: each alone, or else those of a bucket."""
        units: dict[int, list[Piece]] = {}
        for number, piece in enumerate(self.pieces):
            units.setdefault(number if piece.bucket is None else piece.bucket, []).append(piece)
        return list(units.values())

    def sample(self, n_rows: int, rng: np.random.Generator) -> Dataset:
        """About `n_rows` of the rows, as whole pieces and whole queries."""
        if len(self.pieces) == 1:  # as for rows that are only in memory
            return self
        units = self._units()
        chosen = rng.permutation(len(units))[: int(np.ceil(len(units) * n_rows / self.n_rows))]
        return Dataset(self.store, [piece for i in chosen for piece in units[i]])

    def chunks(self, rng: np.random.Generator | None = None) -> Iterator[Examples]:
        """Every row once, and each query in one chunk. With `rng`, each chunk of a large data set is a random part."""
        if self.n_bytes <= RESIDENT_BYTES:
            yield self.whole
            return
        units = self._units()
        order = np.arange(len(units)) if rng is None else rng.permutation(len(units))
        for chosen in np.array_split(order, min(-(-self.n_bytes // BUFFER_BYTES), len(order))):
            yield self.store.read([piece for i in chosen for piece in units[i]])

    def shuffled(self, rng: np.random.Generator) -> Iterator[tuple[Examples, np.ndarray]]:
        """Chunks without blocks, each with the order in which to visit its rows. A query's rows follow each other."""
        for chunk in self.chunks(rng):
            if chunk.rows.blocks:
                affordable = max(_FLAT_ENTRIES_PER_ROW * len(chunk), _PIECE_ENTRIES)
                part_entries = min(affordable, BUFFER_BYTES // _BYTES_PER_FLAT_ENTRY)
                n_parts = min(int(chunk.rows.flat_lengths().sum()) // part_entries + 1, len(chunk))
                for rows in split_whole(random_order(len(chunk), chunk.groups, rng), n_parts, chunk.groups):
                    part = chunk.take(rows)
                    yield replace(part, rows=part.rows.flat()), np.arange(len(part))
            else:
                run = _RUN if len(chunk.rows.features) > _LARGE_CHUNK_ENTRIES else 1
                yield chunk, random_order(len(chunk), chunk.groups, rng, run)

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
