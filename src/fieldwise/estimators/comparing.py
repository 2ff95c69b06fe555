"""`fieldwise.compare`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import polars as pl

from fieldwise.console import ConsoleProgress
from fieldwise.estimators.inputs import flat_targets, other_rows
from fieldwise.estimators.loading import estimator_of
from fieldwise.evaluation.comparison import compare as comparison
from fieldwise.features.labelled import Labelled
from fieldwise.training.inputs import files_read
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import DECLARED


@dataclass(frozen=True)
class Comparison:
    table: pl.DataFrame  # a line for each model, the best first
    best: Any  # its fitted estimator


def compare(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    test_set: Any = None,
    trials: Any = None,
    exposure: Any = None,
    offset: Any = None,
    group: Any = None,
    models: Sequence[str] | None = None,
    tune: int = 0,
    verbose: bool = False,
    **parameters: Any,
) -> Comparison:
    """Train several kinds of model on the same rows, and measure them on others.

    Parameters
    ----------
    X : frame, matrix, path, list of paths or Files
        The rows.
    y : str or array-like of shape (rows,), default=None
        The target: a column's name, or a value for each row. libsvm and libffm text need none.
    sample_weight : str or array-like of shape (rows,), default=None
        How much each row counts: a column's name, or a value for each row.
    test_set : tuple or table, default=None
        The rows to measure on: `(X, y)`, `(X, y, weights)`, or X alone if it has the named target.
        By default a fifth of the rows are held out, and the best model is then fitted again on all rows.
    trials : str or array-like of shape (rows,), default=None
        Each row's number of chances, such as impressions. `y` then counts the positives among them.
    exposure : str, float or array-like of shape (rows,), default=None
        For the losses poisson and tweedie: each row's time at risk, or other size.
    offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
        A base score that is added to the raw score.
    group : str or array-like of shape (rows,), default=None
        Each row's query. Whole queries are held out.
    models : list of str, default=None
        By default "linear", "poly2", "fm", "ffm", "widedeep" and "deepfm".
    tune : int, default=0
        Try this many further settings for each model, with Optuna.
    verbose : bool, default=False
        Show each model's result as it comes.
    **parameters : dict
        `task` ("classification" or "regression", by default from the target), and any of the estimators'
        parameters, such as `columns`, `validation_time` or `random_state`. Each model takes those that it has.

    Returns
    -------
    Comparison
        Its `table` has the metrics with their 95% confidence intervals, times and sizes, and its `best` is the best
        model as a fitted estimator.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> result = fw.compare(rows, [1, 0, 0, 1] * 50, models=["linear", "fm"], n_factors=4, learning_rate=0.1, l2=0.1)
    >>> result.table["model"].to_list()
    ['fm', 'linear']
    """
    if unknown := sorted(parameters.keys() - (DECLARED.keys() - {"model", "network"})):
        raise TypeError(f"compare() got an unexpected keyword argument {unknown[0]!r}")
    data = Labelled.of(X, flat_targets(y), sample_weight, trials, exposure=exposure, offset=offset, group=group)
    test = None if test_set is None else other_rows(test_set, "test_set", data)
    with ConsoleProgress() if verbose else nullcontext(QUIET) as progress:
        table, model = comparison.compare(data, parameters, test, models, tune, progress)
    best = estimator_of(model).set_params(n_jobs=parameters.get("n_jobs"))
    best._inputs = files_read(parameters, data, test)
    return Comparison(table, best)
