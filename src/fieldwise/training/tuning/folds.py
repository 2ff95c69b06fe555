"""The rows that trials train and validate on: samples of a problem, split as the model will be used."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fieldwise.features.coders.categories import CategoricalCoder
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import SHARE
from fieldwise.training.settings import Settings, Stream

_ENOUGH_VALID_ROWS = 6000  # over all folds: two settings' losses can then be told apart to about 0.2%
_MOST_VALID_ROWS = 20_000  # More would cost as much as training does.
FOLDS = 5
_FEWEST_PERIODS, _MOST_PERIODS = 2, 4  # One may be unusual; before the fourth there is too little to train on.


def sample_of(data: Dataset, most_rows: int, rng: np.random.Generator) -> Examples:
    """Gives all rows, or about `most_rows` of them. The rows of a query stay together."""
    examples = (data if data.n_rows <= most_rows else data.sample(2 * most_rows, rng)).whole
    if len(examples) <= most_rows:
        return examples
    places = _places(examples, rng)
    return examples.take(np.flatnonzero(places <= np.partition(places, most_rows)[most_rows - 1]))


def _places(examples: Examples, rng: np.random.Generator) -> np.ndarray:
    """Gives each row its place in a random order, which the rows of a query share."""
    if examples.groups is None:
        return rng.permutation(len(examples))
    queries, query_of_row = np.unique(examples.groups, return_inverse=True)
    return rng.permutation(len(queries))[query_of_row]


def _fold(problem: Problem, train: Examples, valid: Examples) -> Problem:
    return replace(problem, train=Dataset.of(train), valid=Dataset.of(valid))


def _masked(problem: Problem, rows: Examples, trains: np.ndarray, validates: np.ndarray) -> list[Problem]:
    """Gives the fold that two masks make, unless a part of it is empty."""
    if not (trains.any() and validates.any()):
        return []
    return [_fold(problem, rows.take(np.flatnonzero(trains)), rows.take(np.flatnonzero(validates)))]


def _cross_validation(problem: Problem, rows: Examples, most_rows: int, rng: np.random.Generator) -> list[Problem]:
    """Makes as many of five folds as are needed and affordable. Each has the same mix of targets."""
    places = _places(rows, rng)
    if rows.groups is None:
        places[np.lexsort((places, rows.targets))] = np.arange(len(rows))
    needed = -(-_ENOUGH_VALID_ROWS * FOLDS // len(rows))
    affordable = most_rows * FOLDS // (len(rows) * (FOLDS - 1))
    masks = [places % FOLDS == number for number in range(max(min(needed, affordable, FOLDS), 1))]
    return [fold for is_held in masks for fold in _masked(problem, rows, ~is_held, is_held)]


def _forward(problem: Problem, rows: Examples) -> list[Problem]:
    """Validates on each of the latest tenths in turn, after training on all that came before it."""
    assert rows.ages is not None
    periods = rows.ages // SHARE
    n_periods = int(np.clip(_ENOUGH_VALID_ROWS // (SHARE * len(rows)) + 1, _FEWEST_PERIODS, _MOST_PERIODS))
    return [fold for back in range(n_periods) for fold in _masked(problem, rows, periods > back, periods == back)]


def across_a_gap(fold: Problem, gap: float) -> Problem:
    """Leaves out the training rows whose age is under `gap`, as if the model had been in use for that long."""
    train = fold.train.whole
    if train.ages is None or not (is_old := train.ages >= gap).any():
        return fold
    return replace(fold, train=Dataset.of(train.take(np.flatnonzero(is_old))))


def is_random(problem: Problem, settings: Settings) -> bool:
    """Says whether the validation rows, if there are any, were drawn at random from the training table."""
    # The folds of a loss of queries keep those whole by themselves.
    is_by_group = settings.validation_group or (problem.target.group and not problem.objective.needs_groups)
    return not problem.valid or (problem.is_split and not (settings.is_forward or is_by_group))


def folds_of(problem: Problem, settings: Settings, most_rows: int) -> list[Problem]:
    """Gives folds that together train on about `most_rows` at most. The first has the most recent rows."""
    rng, folds = settings.random(Stream.FOLDS), []
    if problem.is_split and settings.is_forward:
        folds = _forward(problem, sample_of(problem.unsplit().train, int(most_rows / (2 - 3 * SHARE)), rng))
    elif not problem.valid or (is_random(problem, settings) and problem.valid.n_rows < _ENOUGH_VALID_ROWS):
        rows = sample_of(problem.unsplit().train, most_rows * FOLDS // (FOLDS - 1), rng)
        folds = _cross_validation(problem, rows, most_rows, rng)
    if folds or not problem.valid:
        return folds
    return [_fold(problem, sample_of(problem.train, most_rows, rng), sample_of(problem.valid, _MOST_VALID_ROWS, rng))]


def n_independent(folds: list[Problem]) -> int:
    """Counts the validation rows of all folds, or where a loss is one of queries, their queries."""
    parts = [fold.valid.whole for fold in folds if fold.valid]
    return sum(len(part if part.groups is None else np.unique(part.groups)) for part in parts)


def with_unseen_as_rare(fold: Problem) -> Problem:
    """Gives the values that training has too seldom their column's feature for rare ones, as a model in use would.

    The vocabularies were made from all rows, so a value that only the validation rows have has a feature of its own.
    """
    assert fold.valid is not None
    counts = np.bincount(fold.train.whole.rows.features, minlength=fold.n_features)
    features, starts = np.arange(fold.n_features, dtype=np.int32), fold.encoder.starts()
    for coder in fold.encoder.coders:
        if isinstance(coder, CategoricalCoder):
            rare = starts[coder.name][0]
            own = np.s_[rare : rare + coder.size]
            min_count = coder.kind.min_count or (2 if counts[rare] else 1)
            features[own][counts[own] < min_count] = rare
    return _renumbered(fold, features)


def _renumbered(fold: Problem, numbers: np.ndarray) -> Problem:
    assert fold.valid is not None
    parts = fold.train.whole, fold.valid.whole
    return _fold(
        fold, *(replace(part, rows=replace(part.rows, features=numbers[part.rows.features])) for part in parts)
    )


def compacted(fold: Problem) -> Problem:
    """Gives the fold with flat rows, and only the features that they have: a trial then costs what its rows do."""
    assert fold.valid is not None
    parts = [replace(part, rows=part.rows.flat()) for part in (fold.train.whole, fold.valid.whole)]
    numbers = np.zeros(fold.n_features, np.int32)
    for part in parts:
        numbers[part.rows.features] = 1
    used = np.flatnonzero(numbers)
    numbers[used] = np.arange(len(used))
    return replace(_renumbered(_fold(fold, *parts), numbers), only_features=used)
