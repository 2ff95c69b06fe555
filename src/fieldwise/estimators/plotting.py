"""The report's plots, as functions that take and return Matplotlib axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError
from fieldwise.estimators.base import Estimator
from fieldwise.estimators.inputs import flat_targets
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.explain.explainer import Explainer, score_units
from fieldwise.explain.importance import Importance
from fieldwise.limits import thread_count
from fieldwise.release.calibration import check_can_calibrate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _drawn(ax: Axes | None, plot: str, *arguments: Any) -> Axes:
    """Draws the plot of that name. Matplotlib is an extra, so it is imported only here."""
    from fieldwise.explain.report import plots

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    getattr(plots, plot)(ax, *arguments)
    return ax


def _importance(model: Estimator, X: Any, top: int) -> Importance:
    check_number("top", top, 1, whole=True)
    return Importance.of(model._model, X, thread_count(model.n_jobs))


def plot_learning_curve(model: Estimator, *, ax: Axes | None = None) -> Axes:
    """Plot each epoch's loss on the training and validation rows, and the epoch that was kept.

    Parameters
    ----------
    model : estimator
        A fitted model.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100, "clicked": [1, 0, 0, 1] * 50}
    >>> model = fw.FMClassifier(2, learning_rate=0.1, l2=0.1).fit(rows, "clicked")
    >>> fw.plot_learning_curve(model).figure.savefig("plot.png")
    """
    if not model._model.history:
        raise FieldwiseError("This model was imported, so it has no record of its training to plot.")
    return _drawn(ax, "learning_curve", model._model)


def plot_importance(model: Estimator, X: Any = None, *, top: int = 15, ax: Axes | None = None) -> Axes:
    """Plot the mean size of each column's contribution to the raw score.

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : frame, matrix, path, list of paths or Files, default=None
        Rows, of which up to 1,000 are used. By default those are the training rows that the model keeps.
    top : int, default=15
        The number of columns to show.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100, "clicked": [1, 0, 0, 1] * 50}
    >>> model = fw.FMClassifier(2, learning_rate=0.1, l2=0.1).fit(rows, "clicked")
    >>> fw.plot_importance(model).figure.savefig("plot.png")
    """
    importance = _importance(model, X, top)
    names, sizes = zip(*list(importance.ranked().items())[:top], strict=True)
    return _drawn(ax, "bars", names, sizes, importance.units, "#.3g")


def plot_interactions(model: Estimator, X: Any = None, *, top: int = 12, ax: Axes | None = None) -> Axes:
    """Plot a map of what each two columns do together, beyond what each does alone.

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : frame, matrix, path, list of paths or Files, default=None
        Rows, of which up to 1,000 are used. By default those are the training rows that the model keeps.
    top : int, default=12
        The number of columns to show, the most important ones.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100, "clicked": [1, 0, 0, 1] * 50}
    >>> model = fw.FMClassifier(2, learning_rate=0.1, l2=0.1).fit(rows, "clicked")
    >>> fw.plot_interactions(model).figure.savefig("plot.png")
    """
    return _drawn(ax, "heat_map", *_importance(model, X, top).strengths(top))


def plot_calibration(
    model: Estimator, X: Any, y: Any = None, sample_weight: Any = None, *, ax: Axes | None = None, **columns: Any
) -> Axes:
    """Plot the mean target against the mean prediction, by tenths of the rows; for a quantile, its coverage.

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : frame, matrix, path, list of paths or Files
        Rows that the model was not trained on.
    y : str or array-like of shape (rows,), default=None
        The target: a column's name, or a value for each row. By default it is the column of training.
    sample_weight : str or array-like of shape (rows,), default=None
        How much each row counts: a column's name, or a value for each row.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default a new figure is made.
    **columns : dict
        `trials`, `exposure` or `offset`, as for `evaluate`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100, "clicked": [1, 0, 0, 1] * 50}
    >>> model = fw.FMClassifier(2, learning_rate=0.1, l2=0.1).fit(rows, "clicked")
    >>> fw.plot_calibration(model, rows).figure.savefig("plot.png")
    """
    fitted = model._model
    check_can_calibrate(fitted)
    data = fitted.labelled(X, flat_targets(y), sample_weight, **columns)
    outcomes = Outcomes.of(fitted, data, (), thread_count(model.n_jobs))
    return _drawn(ax, "coverage" if "coverage" in fitted.objective.metrics else "calibration", outcomes)


def plot_explanation(
    model: Estimator, X: Any, row: int = 0, *, label: Any = None, top: int = 10, ax: Axes | None = None
) -> Axes:
    """Plot how one row's raw score comes about, part by part, as `explain` gives them.

    Parameters
    ----------
    model : estimator
        A fitted model.
    X : frame, matrix, path, list of paths or Files
        The rows.
    row : int, default=0
        The number of the row to explain, from 0.
    label : object, default=None
        With more than two classes: the one whose score to explain. By default it is the most probable.
    top : int, default=10
        The number of parts to show. The others are added up.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100, "clicked": [1, 0, 0, 1] * 50}
    >>> model = fw.FMClassifier(2, learning_rate=0.1, l2=0.1).fit(rows, "clicked")
    >>> fw.plot_explanation(model, rows, 3).figure.savefig("plot.png")
    """
    check_number("top", top, 1, whole=True)
    fitted = model._model
    lines = Explainer(fitted).of_row(X, row, label, top, thread_count(model.n_jobs))
    names = [part if value is None else f"{part} = {value}" for part, value in lines.select("part", "value").rows()]
    return _drawn(ax, "waterfall", names, lines["contribution"].to_numpy(), score_units(fitted))
