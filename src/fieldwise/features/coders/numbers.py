"""Coders for numbers: scaled, in bins, or as a vector. What they learn is fixed by the first pass."""

from __future__ import annotations

from abc import abstractmethod
from itertools import pairwise
from typing import Any, Self

import numpy as np
import polars as pl

from fieldwise.checks import check_array
from fieldwise.features import kinds
from fieldwise.features.coders.base import MISSING, Coder, K
from fieldwise.features.vocabulary import VocabularyPolicy
from fieldwise.rows import Rows
from fieldwise.tables.lists import row_offsets
from fieldwise.tables.table import Batch, Distinct
from fieldwise.tables.vectors import Components, components_of

LINEAR_RANGE = 3.0  # Scaled numbers grow logarithmically beyond this, which 99.7% of a normal column stay within.
_MOST_DEFAULT_BINS = 64  # With more, a sample of 65,536 would leave each edge to fewer than 1,000 values.
_NORMAL_IQR = 1.349  # the interquartile range of a standard normal


class Sample:
    """A uniform sample of bounded size, and the exact extremes, of the numbers added to it."""

    CAPACITY = 2**16  # enough to place a quantile within about 0.2% of the rows

    def __init__(self) -> None:
        self.values, self.n_seen = np.empty(0), 0
        self.least, self.most = np.inf, -np.inf
        self._rate, self._rng = 1.0, np.random.default_rng(0)

    def add(self, numbers: np.ndarray) -> None:
        numbers = numbers[~np.isnan(numbers)]
        self.n_seen += len(numbers)
        self.least, self.most = numbers.min(initial=self.least), numbers.max(initial=self.most)
        self.values = np.concatenate([self.values, numbers[self._rng.random(len(numbers)) < self._rate]])
        self._fit_capacity()

    def merge(self, other: Sample) -> None:
        self.n_seen += other.n_seen
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        rate = min(self._rate, other._rate)
        thinned = [part.values[self._rng.random(len(part.values)) < rate / part._rate] for part in (self, other)]
        self.values, self._rate = np.concatenate(thinned), rate
        self._fit_capacity()

    def _fit_capacity(self) -> None:
        while len(self.values) > self.CAPACITY:
            self._rate /= 2
            self.values = self.values[self._rng.random(len(self.values)) < 0.5]

    def quantile_edges(self, n_bins: int | None) -> np.ndarray:
        """Edges of equally full bins. A value too common to share a bin gets exactly one to itself."""
        # The cube root is the rate at which a histogram's error is least.
        n_bins = n_bins or int(np.clip(self.n_seen ** (1 / 3), 2, _MOST_DEFAULT_BINS))
        values, counts = np.unique(self.values, return_counts=True)
        if len(values) <= n_bins:
            return values[1:]
        # fair_shares[i] is the size of a bin once the i most common values have each taken one.
        largest = np.sort(counts)[::-1][:n_bins]
        n_left = counts.sum() - np.cumsum(largest) + largest
        fair_shares = n_left / (n_bins - np.arange(n_bins))
        bin_size = fair_shares[np.argmax(largest <= fair_shares)]
        weights = np.minimum(counts, bin_size)
        bins = np.floor((np.cumsum(weights) - weights / 2) / bin_size)
        fills_a_bin = counts >= bin_size
        starts_a_bin = (np.diff(bins) > 0) | fills_a_bin[1:] | fills_a_bin[:-1]
        return values[1:][starts_a_bin]


def _as_printed(numbers: np.ndarray) -> np.ndarray:
    """The numbers that float32 values read as, once they are written out: 0.7, and not 0.699999988."""
    return pl.Series(numbers.astype(np.float32)).cast(pl.String).cast(pl.Float64).to_numpy()


def _suit_float32(numbers: np.ndarray) -> bool:
    """Says whether they might be float32 values or the text of such, and so differ with what holds them."""
    if not (numbers % 1).any() and np.abs(numbers).max(initial=0) <= 2**24:  # These are the same in any form.
        return False
    numbers = numbers[:: len(numbers) // 1000 + 1]
    return bool(((numbers == numbers.astype(np.float32)) | (numbers == _as_printed(numbers))).all())


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.float32).astype(np.float64)


def check_edges(edges: np.ndarray) -> np.ndarray:
    check_array("the edges of bins", edges, np.float64, None)
    if not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
        raise ValueError("the edges of bins do not rise")
    return edges


def bin_names(edges: np.ndarray) -> list[str]:
    """Names for `bins_of`."""
    spelled = [np.format_float_positional(edge, trim="-") for edge in edges]
    return [f"[{low}, {high})" for low, high in pairwise(["-inf", *spelled, "inf"])] + [MISSING]


def bins_of(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each number's bin, with one more after the last for NaN."""
    return np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers, "right"))


class SampledCoder(Coder[K]):
    # Whether numbers are first rounded to float32, which makes one of a float32 value and its text, widened or not.
    is_float32 = False
    goes_by_value = True

    def __init__(self, name: str, kind: K) -> None:
        super().__init__(name, kind)
        self._sample = Sample()

    def numbers(self, batch: Batch) -> np.ndarray:
        return batch.cells(self.source).numbers()

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        if not policy.update:
            distinct = batch.distinct(self.source) if self.goes_by_value else Distinct(batch, None)
            self._sample.add(distinct.per_row(self.numbers(distinct.batch)))

    def merge(self, other: Self) -> None:
        self._sample.merge(other._sample)

    @abstractmethod
    def summarize(self, sample: Sample) -> dict[str, Any]:
        """The state that fits the sample."""

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        moved = np.arange(self.size)
        if not policy.update:
            self.restore(self.summarize(self._sample))
            self._sample = Sample()
        return moved


class NumericCoder(SampledCoder[kinds.Numeric]):
    """Feature 0 carries the number, and feature 1 marks that it is missing."""

    def summarize(self, sample: Sample) -> dict[str, Any]:
        if not self.kind.scale or np.isin(sample.values, (0, 1)).all():
            return {"center": 0.0, "scale": 1.0, "is_float32": False}
        is_float32 = not self.kind.log and _suit_float32(sample.values)  # A logarithm hides the last digits anyway.
        values = _narrowed(sample.values) if is_float32 else self._logged(sample.values)
        low, center, high = np.quantile(values, (0.25, 0.5, 0.75))
        distances = np.abs(values[values != center] - center)
        scale = (high - low) / _NORMAL_IQR
        if not scale:  # Most values are equal.
            scale = np.median(distances) if len(distances) else 1.0
        return {"center": float(center), "scale": float(scale), "is_float32": is_float32}

    def _logged(self, numbers: np.ndarray) -> np.ndarray:
        return np.copysign(np.log1p(np.abs(numbers)), numbers) if self.kind.log else numbers

    def scaled(self, numbers: np.ndarray) -> np.ndarray:
        numbers = _narrowed(numbers) if self.is_float32 else self._logged(numbers)
        if not self.kind.scale:
            return numbers
        scaled = (numbers - self.center) / self.scale
        size = np.abs(scaled)
        tail = np.log1p(np.maximum(size - LINEAR_RANGE, 0))
        return np.copysign(np.minimum(size, LINEAR_RANGE) + tail, scaled)

    def encode(self, batch: Batch) -> Rows:
        numbers = self.numbers(batch)
        missing = np.isnan(numbers)
        return Rows.of(missing, np.where(missing, 1, self.scaled(numbers)))

    def feature_names(self) -> list[str]:
        return [self.name, f"{self.name}={MISSING}"]

    def describe(self) -> str:
        number = "log(1 + x)" if self.kind.log else "x"
        return f"({number} − {self.center:.6g}) / {self.scale:.6g}" if self.kind.scale else f"{number}, unscaled"

    def state(self) -> dict[str, Any]:
        return {"center": self.center, "scale": self.scale, "is_float32": self.is_float32}

    def restore(self, state: dict[str, Any]) -> None:
        self.size, self.center, self.scale = 2, float(state["center"]), float(state["scale"])
        self.is_float32 = bool(state["is_float32"])
        if not (np.isfinite([self.center, self.scale]).all() and self.scale > 0):
            raise ValueError("a number's centre or scale is not finite")


class BinnedCoder(SampledCoder[kinds.Binned]):
    def summarize(self, sample: Sample) -> dict[str, Any]:
        given = np.array(self.kind.edges or (), float)
        with np.errstate(over="ignore"):
            edges_suit = (given == _as_printed(given)).all()
        is_float32 = bool(edges_suit and _suit_float32(sample.values))
        if is_float32:
            sample.values, given = _narrowed(sample.values), _narrowed(given)
        edges = sample.quantile_edges(self.kind.n_bins) if self.kind.edges is None else given
        return {"edges": edges, "is_float32": is_float32}

    def encode(self, batch: Batch) -> Rows:
        numbers = self.numbers(batch)
        return Rows.of(bins_of(_narrowed(numbers) if self.is_float32 else numbers, self.edges))

    def feature_names(self) -> list[str]:
        return [f"{self.name}={name}" for name in bin_names(_as_printed(self.edges) if self.is_float32 else self.edges)]

    def describe(self) -> str:
        return f"{len(self.edges) + 1} bins"

    def state(self) -> dict[str, Any]:
        return {"edges": self.edges, "is_float32": self.is_float32}

    def restore(self, state: dict[str, Any]) -> None:
        self.edges, self.is_float32 = check_edges(state["edges"]), bool(state["is_float32"])
        self.size = len(self.edges) + 2


class VectorCoder(Coder[kinds.Vector]):
    """A feature for each component. Zeros and missing components make no entry."""

    _length = 0

    @property
    def sources(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else list(self.source)

    def _components(self, batch: Batch) -> Components:
        cells = batch.cells(self.source)
        found = components_of(cells, self.kind.separator)
        lengths = found.lengths
        self._length = self._length or int(lengths[np.argmax(lengths > 0)])
        cells.reject(
            (lengths > 0) & (lengths != self._length), f"is not a vector of {self._length} numbers like the rest."
        )
        return found

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        if not isinstance(self.source, str):
            self._length = len(self.sources)
        elif not self._length:
            self._components(batch)

    def merge(self, other: Self) -> None:
        self._length = self._length or other._length

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        moved, self.size = np.arange(self.size), self._length
        return moved

    def encode(self, batch: Batch) -> Rows:
        if not isinstance(self.source, str):
            return self.encode_matrix(np.column_stack([batch.cells(name).numbers() for name in self.sources]))
        _, rows, positions, numbers = self._components(batch)
        kept = np.flatnonzero((np.nan_to_num(numbers) != 0) & (positions < self.size))
        return Rows.of(positions[kept], numbers[kept], row_offsets(rows[kept], len(batch)))

    def encode_matrix(self, matrix: np.ndarray) -> Rows:
        matrix = np.nan_to_num(matrix[:, : self.size])
        rows, features = np.nonzero(matrix)
        return Rows.of(features, matrix[rows, features], row_offsets(rows, len(matrix)))

    def feature_names(self) -> list[str]:
        return [f"{self.name}[{i}]" for i in range(self.size)] if isinstance(self.source, str) else self.sources

    def describe(self) -> str:
        return f"{self.size:,} components"

    def state(self) -> dict[str, Any]:
        return {"length": self.size}

    def restore(self, state: dict[str, Any]) -> None:
        self.size = self._length = state["length"]
