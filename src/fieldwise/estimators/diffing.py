"""`fieldwise.diff`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from fieldwise.errors import FieldwiseError
from fieldwise.estimators.base import Estimator
from fieldwise.estimators.inputs import flat_targets
from fieldwise.forks import watched_after_fork
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.release import diff as pairing


def _model_of(given: Any, argument: str) -> Model:
    if isinstance(given, str | os.PathLike):
        return Model.load(given)
    if not isinstance(given, Estimator):
        raise FieldwiseError(f"{argument} must be a fieldwise estimator or a model file; got {type(given).__name__}.")
    return given._model


@watched_after_fork
def diff(
    old: Any,
    new: Any,
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    trials: Any = None,
    exposure: Any = None,
    offset: Any = None,
    group: Any = None,
    metric: str | None = None,
    by: str | None = None,
    user: str | None = None,
    top: int | None = None,
    moved: int = pairing.MOVED_ROWS,
    keep: Sequence[str] = (),
    n_jobs: int | None = None,
) -> dict[str, Any]:
    """Score two models on the same rows, and say whether the new one is better.

    Parameters
    ----------
    old : estimator, str or path
        The model in use, or its file.
    new : estimator, str or path
        The model that might replace it.
    X : frame, matrix, path, list of paths or Files
        Rows that neither was trained on.
    y : str or array-like of shape (rows,), default=None
        The target: a column's name, or a value for each row. By default it is the new model's column of training.
    sample_weight : str or array-like of shape (rows,), default=None
        How much each row counts: a column's name, or a value for each row.
    trials : str or array-like of shape (rows,), default=None
        Each row's number of chances, such as impressions. `y` then counts the positives among them.
    exposure : str, float or array-like of shape (rows,), default=None
        For the losses poisson and tweedie: each row's time at risk. By default it is the column of training.
    offset : str, float or array-like of shape (rows,) or (rows, classes), default=None
        A base score that is added to the raw score. By default it is the column of training.
    group : str or array-like of shape (rows,), default=None
        Each row's query. By default it is the column of training.
    metric : str, default=None
        The metric that decides the verdict. By default it is the one that the new model stopped on.
    by : str, default=None
        A column for each of whose values they are also compared, under "slices".
    user : str, default=None
        A column whose rows count as one observation for each value. By default it is the model's `user`.
    top : int, default=None
        The depth of the NDCG, by default 10; or of several classes' top-k accuracy, by default up to 5.
    moved : int, default=10
        The number of rows to list, under "moved", whose predictions changed most.
    keep : list of str, default=()
        Columns to give beside those rows.
    n_jobs : int, default=None
        The number of threads; by default all.

    Returns
    -------
    dict
        As `fieldwise diff --json` gives it. Each metric has "old", "new", their "difference" (new − old), and the
        "low" and "high" ends of its 95% interval. "verdict" is "better", "worse" or "unclear", by the "metric".

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100, "clicked": [1, 0, 0, 1] * 50}
    >>> linear, fm = (fw.FMClassifier(k, learning_rate=0.1, l2=0.1).fit(rows, "clicked") for k in (0, 4))
    >>> fw.diff(linear, fm, rows)["verdict"]
    'better'
    """
    roles = {"exposure": exposure, "offset": offset, "group": group}
    return pairing.diff(
        _model_of(old, "old"),
        _model_of(new, "new"),
        X,
        {"y": flat_targets(y), "weight": sample_weight, "trials": trials} | roles,
        metric=metric,
        by=by,
        user=user,
        keep=[keep] if isinstance(keep, str) else keep,
        top=top,
        n_moved=moved,
        n_threads=thread_count(n_jobs),
    )
