"""What single features do, found by putting each one into a few of the training rows.

This works for any model, and also for a feature that is too rare to be in those rows itself.
"""

from __future__ import annotations

import numpy as np

from fieldwise.models.model import Model
from fieldwise.models.scorer import Scorer
from fieldwise.objectives.links import mean_of_draws
from fieldwise.rows import Rows, side_by_side

_ENTRIES_IN_ALL, _ENTRIES_AT_ONCE = 2**23, 2**20  # about a second's work, and some tens of megabytes
_FEWEST_PROBES, _MOST_PROBES = 2, 32  # rows for each feature
_ENOUGH_SIGHTINGS = 5  # of a feature in the sample, to take its frequency from there


def centred_scores(scorer: Scorer, rows: Rows, n_threads: int = 1) -> np.ndarray:
    """Gives the shape (outputs, rows). Of several classes only the gaps count, so their mean is taken out."""
    scores = scorer.score(rows, n_threads)
    return mean_of_draws(scores)[None] if scorer.n_outputs == 1 else scores - scores.mean(0)


def frequencies(model: Model, sample: Rows) -> np.ndarray:
    """Estimates the share of rows that have each feature. A solver's counts also tell the rare ones apart."""
    sightings = np.bincount(sample.features, minlength=model.scorer.n_features)
    counts, is_rare = model.optimizer.get("counts", np.ones(len(sightings))), sightings < _ENOUGH_SIGHTINGS
    # The rare features together are as common as in the sample, and share that in proportion to their counts.
    rare = counts * (sightings[is_rare].sum() + 1) / (counts[is_rare].sum(dtype=float) or 1)
    return np.minimum(np.where(is_rare, rare, sightings) / len(sample), 1)


def effects(scorer: Scorer, sample: Rows, features: np.ndarray, fields: np.ndarray, n_threads: int = 1) -> np.ndarray:
    """Gives the root mean square of what a value of 1 for each feature, in its field, adds to a row's score."""
    width = len(sample.features) // len(sample) + 1
    n_probes = int(np.clip(_ENTRIES_IN_ALL // (width * max(len(features), 1)), _FEWEST_PROBES, _MOST_PROBES))
    plain, squares = centred_scores(scorer, sample, n_threads), np.empty(len(features))
    step = max(_ENTRIES_AT_ONCE // (width * n_probes), 1)
    for start in range(0, len(features), step):
        some = np.s_[start : start + step]
        probes = Rows.of(features[some].repeat(n_probes), fields=fields[some].repeat(n_probes))
        hosts = (start * n_probes + np.arange(len(probes))) % len(sample)
        rows, before = sample.take(hosts), plain[:, hosts]
        is_probed = rows.features == probes.features[rows.row_of_entries()]
        if len(had_it := np.unique(rows.row_of_entries()[is_probed])):
            rows = rows.where(~is_probed)
            before[:, had_it] = centred_scores(scorer, rows.take(had_it), n_threads)
        rows = side_by_side([(rows, 0, 0), (probes, 0, 0)])
        changes = centred_scores(scorer, rows.sorted_by(rows.fields), n_threads) - before
        squares[some] = np.square(changes).mean(0).reshape(-1, n_probes).mean(1)
    return np.sqrt(squares)


def _deviations(model: Model, sample: Rows) -> np.ndarray:
    """Estimates the mean distance of each feature's value from its mean, over rows with and without it."""
    n_features, n_rows = model.scorer.n_features, len(sample)
    sightings = np.bincount(sample.features, minlength=n_features)
    means = np.bincount(sample.features, sample.values, n_features) / n_rows
    present = np.bincount(sample.features, np.abs(sample.values - means[sample.features]), n_features)
    seen = (present + np.maximum(n_rows - sightings, 0) * np.abs(means)) / n_rows
    # A value v in a small share p of the rows has the mean deviation 2 p (1 − p) v.
    is_rare, rates = sightings < _ENOUGH_SIGHTINGS, frequencies(model, sample)
    rare_values = np.abs(sample.values[is_rare[sample.features]])
    return np.where(is_rare, 2 * rates * (1 - rates) * (rare_values.mean() if len(rare_values) else 1), seen)


def feature_importances(
    model: Model, sample: Rows, features: np.ndarray, fields: np.ndarray, n_threads: int = 1
) -> np.ndarray:
    """Gives how far each feature moves the score: its effect, times how much its value varies."""
    return effects(model.scorer, sample, features, fields, n_threads) * _deviations(model, sample)[features]
