"""`fieldwise.compare`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import Any

import polars as pl

from fieldwise.console import ConsoleProgress
from fieldwise.errors import FieldwiseError
from fieldwise.estimators.loading import estimator_of
from fieldwise.estimators.supervised import flat_targets
from fieldwise.evaluation.comparison import compare as comparison
from fieldwise.features.labelled import Labelled
from fieldwise.models.layout import Layout
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Settings

_SETTINGS = {field.name for field in fields(Settings)} - {"model", "options"}
_FOR_DEEP_MODELS = {"hidden_units", "batch_size", "batch_norm", "pooling", "device"}


@dataclass(frozen=True)
class Comparison:
    table: pl.DataFrame  # a line for each model, the best first
    best: Any  # its fitted estimator


def _test_rows(test_set: Any, data: Labelled) -> Labelled:
    X, y, weights = (*test_set, None, None)[:3] if isinstance(test_set, tuple) else (test_set, None, None)
    if y is None and data.target not in data.given.names:
        raise FieldwiseError("test_set needs its own targets. Pass (X, y).")
    return data.companion(Layout.of(data.given, data.columns).open(X), flat_targets(y), weights)


def compare(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    test_set: Any = None,
    trials: Any = None,
    models: Sequence[str] | None = None,
    tune: int = 0,
    verbose: bool = False,
    **parameters: Any,
) -> Comparison:
    """Train several kinds of model on the same rows, and measure them on others.

    The result has a `table` of metrics with their 95% confidence intervals, times and sizes, and the `best`
    model as a fitted estimator.

    Parameters
    ----------
    X, y, sample_weight, trials : as for `fit`.
    test_set : the rows to measure on: `(X, y)`, `(X, y, weights)`, or X alone if it has the named target.
        By default a fifth of the rows are held out, and the best model is then fitted again on all rows.
    models : by default "linear", "poly2", "fm", "ffm", "widedeep" and "deepfm".
    tune : try this many further settings for each model, with Optuna.
    verbose : show each model's result as it comes.
    parameters : `task` ("classification" or "regression", by default from the target), and any of the estimators'
        parameters, such as `columns`, `validation_time` or `random_state`. Each model takes those that it has.
    """
    if unknown := sorted(parameters.keys() - _SETTINGS - _FOR_DEEP_MODELS):
        raise TypeError(f"compare() got an unexpected keyword argument {unknown[0]!r}")
    options = {name: parameters.pop(name) for name in sorted(parameters.keys() & _FOR_DEEP_MODELS)}
    settings, data = Settings(**parameters, options=options), Labelled.of(X, flat_targets(y), sample_weight, trials)
    test = None if test_set is None else _test_rows(test_set, data)
    with ConsoleProgress() if verbose else nullcontext(QUIET) as progress:
        table, model = comparison.compare(data, settings, test, models, tune, progress)
    return Comparison(table, estimator_of(model).set_params(n_jobs=settings.n_jobs))
