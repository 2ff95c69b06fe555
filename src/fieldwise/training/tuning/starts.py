"""The settings from which trials start."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.training import registry
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import AUTO, Resolved, Settings
from fieldwise.training.solvers.base import Grid
from fieldwise.training.tuning.pattern import Move, moved

_MOST_EPOCHS = 50  # of one trial; one that needs more is better off with a higher rate
_LINEAR_RATE = 0.3  # for rows of length 1: AdaGrad's first step then moves a score by a good part of its range
_SGD_SHARE = 0.2  # of that rate, as plain SGD's steps do not shrink
# Where to start beside the defaults: with weak interactions, with many strong ones, and with rare ids.
_OPENINGS: list[Move] = [
    {"l2": 1, "dropout": -1, "learning_rate": -1},
    {"n_factors": 1, "l2": -1},
    {"dropout": 2, "l2": -1},
]
_TUNED = ("solver", "n_factors", "learning_rate", "l2", "linear_l2", "dropout", "max_epochs")


def for_trials(problem: Problem, given: Settings) -> Resolved:
    settings = registry.resolved(problem, given)
    return replace(settings, max_epochs=_MOST_EPOCHS, early_stopping=True) if given.max_epochs == AUTO else settings


def default_fm(given: Settings) -> Settings:
    """Gives the settings of an FM for the same rows and loss, with all else left open."""
    opened: dict[str, Any] = dict.fromkeys(_TUNED, AUTO)
    return replace(given, **opened, model="fm", l1=0.0)


def linear(fold: Problem, settings: Resolved, grids: Mapping[str, Grid]) -> Resolved:
    """Gives the linear model. Without pairs, a row's steps add up as its Euclidean length does, and not its entries."""
    if "learning_rate" not in grids:
        return replace(settings, n_factors=0)
    values = fold.train.whole.rows.values
    length = np.sqrt(max(np.square(values).clip(max=1).sum(dtype=float) / fold.train.n_rows, 1))
    wanted = _LINEAR_RATE / length * (_SGD_SHARE if settings.solver == "sgd" else 1)
    rate = min(grids["learning_rate"].values, key=lambda rate: abs(np.log(rate / wanted)))
    return replace(settings, n_factors=0, learning_rate=rate)


def openings(start: Resolved, best_linear: Resolved | None, grids: Mapping[str, Grid]) -> list[Resolved]:
    """Gives a few settings far apart. Where the linear model wants a far higher rate, as on text, one follows it."""
    others = [moved(start, move, grids) for move in _OPENINGS]
    if best_linear and best_linear.learning_rate > 4 * start.learning_rate:
        following = replace(start, learning_rate=best_linear.learning_rate)
        others.insert(0, moved(following, {"learning_rate": -1, "dropout": 2}, grids))
    return others


def judges(fold: Problem, given: Settings) -> tuple[Resolved, Resolved]:
    """Gives a linear model and an FM that judge columns for any model, with small steps so that there is less noise."""
    plain = default_fm(given)
    grids = registry.solver_class(plain).grids(plain)
    fm = moved(for_trials(fold, plain), {"learning_rate": -1, "l2": 1, "linear_l2": 1}, grids)
    return moved(linear(fold, fm, grids), {"learning_rate": -1}, grids), fm
