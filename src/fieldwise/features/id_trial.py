"""A trial on the target that tells ids from quantities, where a column of whole numbers could be either.

Take the target's mean for each value. For a quantity, that mean lies near the line between those of the values on
either side. For an id it does not, since neighbours have nothing in common. With m the means, and a + b = 1,

    d = m[v] − a m[v − 1] − b m[v + 1]        E d² = noise + (1 + a² + b²) τ²

where τ² is the variance that values have of their own. The trial estimates τ², and all the variance between values.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fieldwise.features.labelled import Labelled
from fieldwise.tables.table import Batch

_FEWEST_ROWS = 100
_FEWEST_VALUES = 4  # Fewer leave at most one value with two neighbours.
_MOST_CLASSES = 4  # Only the commonest classes have rows enough to show an effect.
_SURE = 4.0  # standard errors, so that hundreds of columns can be tried without one passing by chance
_LEAST_EFFECT = 0.01  # the share of the target's variance that is worth a field
_CHI2_ABOVE_1 = 0.317  # how often pure noise is larger than its own standard deviation


@dataclass(frozen=True)
class Evidence:
    """What the target shows of a column. By default, nothing."""

    own_share: float = 0.0  # of the variance between values, the part that neighbours do not share; 0 unless sure
    gain: float = 0.0  # the share of the target's variance in new rows that ids would explain, beyond a smooth curve
    is_widespread: bool = False  # Many values have effects of their own, and not just those at a step or a spike.
    has_trend: bool = False  # Neighbours are alike.


def outcomes_of(batch: Batch, data: Labelled) -> np.ndarray:
    """Gives columns that stand for the target under any loss: its ranks, or a 0/1 column for each common class.

    A row that does not count has NaN.
    """
    cells = batch.cells(data.target)
    numbers, are_words = cells.parse_numbers()
    if are_words.any():
        labels = cells.texts()
        common = labels.alias("label").value_counts().sort("count", "label", descending=True)["label"]
        shown = common.head(1 if len(common) == 2 else _MOST_CLASSES)
        outcomes = np.column_stack([(labels == label).to_numpy() for label in shown]).astype(np.float64)
    else:
        if data.trials:
            numbers = numbers / np.maximum(batch.cells(data.trials).parse_numbers()[0], 1)
        outcomes = pl.Series(numbers, nan_to_null=True).rank().to_numpy(writable=True)[:, None]
    if data.weight:
        outcomes[~(batch.cells(data.weight).parse_numbers()[0] > 0)] = np.nan
    return outcomes


def weigh(numbers: np.ndarray, outcomes: np.ndarray) -> Evidence:
    """Tries a column, with NaN where it is missing, on each outcome, and gives the strongest evidence."""
    counted = np.isfinite(numbers) & np.isfinite(outcomes[:, 0])
    values, codes, counts = np.unique(numbers[counted], return_inverse=True, return_counts=True)
    if len(codes) < _FEWEST_ROWS or np.count_nonzero(counts > 1) < _FEWEST_VALUES:
        return Evidence()
    found = [_weigh(values, codes, counts, (y - y.mean()) / y.std()) for y in outcomes[counted].T if np.ptp(y)]
    return max(found, key=lambda evidence: (evidence.own_share, evidence.has_trend), default=Evidence())


def _weigh(values: np.ndarray, codes: np.ndarray, counts: np.ndarray, y: np.ndarray) -> Evidence:
    """Weighs the values that repeat, for an outcome `y` of mean 0 and variance 1."""
    means = np.bincount(codes, y) / counts
    squares = np.bincount(codes, (y - means[codes]) ** 2)
    values, means, squares, counts = (array[counts > 1] for array in (values, means, squares, counts))
    # Each mean's noise, from its own rows, which is unbiased however the spread varies; and from all, which is steady.
    own_noise, pooled_noise = squares / (counts - 1) / counts, squares.sum() / (counts - 1).sum() / counts
    b = (values[1:-1] - values[:-2]) / (values[2:] - values[:-2])
    a = 1 - b

    def of_d(variances: np.ndarray) -> np.ndarray:
        return variances[1:-1] + a**2 * variances[:-2] + b**2 * variances[2:]

    between_neighbours = a * means[:-2] + b * means[2:]
    d2, noise = (means[1:-1] - between_neighbours) ** 2, of_d(pooled_noise)
    weights = 1 / (noise + _LEAST_EFFECT) ** 2  # the inverse of d²'s variance, at the least effect that matters
    excess = weights @ (d2 - of_d(own_noise))
    # Var d² is 2 noise². Neighbouring d share means, and the noise is an estimate: each about doubles that.
    error = np.sqrt(8 * np.sum((weights * np.maximum(noise, of_d(own_noise))) ** 2))
    own = excess / (weights @ (1 + a**2 + b**2))

    weights = 1 / (pooled_noise + _LEAST_EFFECT) ** 2
    centred = means - np.average(means, weights=weights)
    between = np.average(centred**2 - own_noise, weights=weights)
    products = weights[1:-1] * centred[1:-1] * (centred[:-2] + centred[2:])

    has_trend = bool(products.sum() > _SURE * np.sqrt(np.sum(products**2)))
    ranks = np.arange(len(means)) - np.average(np.arange(len(means)), weights=weights)
    on_a_line = (weights @ (ranks * centred)) ** 2 / (weights @ ranks**2) / weights.sum()
    if between > _LEAST_EFFECT and on_a_line > 0.7 * between:  # Among few values, a step or a bend looks like an id.
        has_trend, own = True, min(own, between - on_a_line)
    if excess <= _SURE * error or own < _LEAST_EFFECT:
        return Evidence(has_trend=has_trend)
    n_apart, n_expected = np.count_nonzero(d2 > noise + _LEAST_EFFECT), _CHI2_ABOVE_1 * len(d2)
    learnt = own / (own + pooled_noise * counts / (counts - 1))  # the part of a value's effect that its other rows show
    gain = own * (np.minimum(counts, 0.05 * len(y)) @ learnt) / len(y)  # A very common value has a bin of its own.
    is_widespread = n_apart > n_expected + np.sqrt(n_expected)
    return Evidence(float(own / max(between, own)), float(gain), bool(is_widespread), has_trend)
