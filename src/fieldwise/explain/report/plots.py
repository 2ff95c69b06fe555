"""The plots, each drawn on axes that it is given. Users' text in them is never read as a formula."""

from __future__ import annotations

import io
import warnings
from base64 import b64encode
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fieldwise.errors import needing, printable
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.explain.report.titles import title_of
from fieldwise.models.model import Model
from fieldwise.objectives.metrics import calibration_curve

with needing("report"):
    import matplotlib.style
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#8a94a0"
_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, and so in any script.
    "svg.hashsalt": "fieldwise",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}
_LONGEST_LABEL = 24
_CURVE_POINTS = 400


def image(draw: Callable[..., None], *arguments: Any) -> str:
    """Gives a plot as the data address of an SVG image. It uses no window, and leaves Matplotlib's settings alone."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, svg = Figure((4.6, 3.7), layout="constrained"), io.BytesIO()
        draw(figure.subplots(), *arguments)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()


def _labels(names: Sequence[str]) -> list[str]:
    """Long names lose their middle, as they often differ only at the end."""
    half = _LONGEST_LABEL // 2
    shown = ("".join(c if c.isprintable() else " " for c in printable(name)) for name in names)
    return [name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[1 - half :]}" for name in shown]


def learning_curve(axes: Axes, model: Model) -> None:
    history, loss, kept = model.history, title_of(model.objective.loss_metric), model.summary.get("best_epoch")
    if model.target.task == "ranking" and "valid_loss" in history[0]:  # Its two losses are of different kinds.
        validated = [record for record in history if "valid_loss" in record]
        history, loss = (
            [{"epoch": at["epoch"], "valid_loss": 1 - at["valid_loss"]} for at in validated],
            title_of(model.summary.get("metric", "ndcg")).partition("@")[0],
        )
    for key, label, color in ("train_loss", "training", _BLUE), ("valid_loss", "validation", _ORANGE):
        if points := [(record["epoch"], record[key]) for record in history if key in record]:
            axes.plot(*zip(*points, strict=True), color=color, label=label, marker="." if len(points) < 40 else None)
    if kept and kept < len(history):
        axes.axvline(kept, color=_GREY, linestyle=":", label="chosen epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel=loss)
    axes.grid()
    axes.legend()


def roc_points(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray]:
    """The shares of negatives and of positives that score above each threshold."""
    ranks = np.unique_inverse(-outcomes.predictions)[1]
    masses = outcomes.weights * (1 - outcomes.targets), outcomes.weights * outcomes.targets
    false, true = (np.r_[0, np.cumsum(np.bincount(ranks, mass))] / mass.sum() for mass in masses)
    kept = np.unique(np.searchsorted(false + true, np.linspace(0, false[-1] + true[-1], _CURVE_POINTS)))
    return false[kept], true[kept]


def roc(axes: Axes, outcomes: Outcomes, auc: float) -> None:
    axes.plot(*roc_points(outcomes), color=_BLUE, label=f"AUC {auc:.4f}")
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle=":", label="chance")
    axes.set(xlabel="false positive rate", ylabel="true positive rate", xlim=(-0.01, 1), ylim=(0, 1.01))
    axes.grid()
    axes.legend(loc="lower right")


def coverage(axes: Axes, outcomes: Outcomes) -> None:
    is_covered = 1.0 * (outcomes.targets <= outcomes.predictions)
    predicted, covered, _ = calibration_curve(outcomes.predictions, is_covered, outcomes.weights)
    bars(axes, [f"{value:.4g}" for value in predicted], list(covered), "coverage", ".1%")


def calibration(axes: Axes, outcomes: Outcomes) -> None:
    """Of several classes, it shows how often the most probable one is right."""
    predictions, targets = outcomes.predictions, outcomes.targets
    if predictions.ndim == 2:
        predictions, targets = predictions.max(1), 1.0 * (predictions.argmax(1) == targets)
    predicted, observed, _ = calibration_curve(predictions, targets, outcomes.weights)
    ends = [min(*predicted, *observed), max(*predicted, *observed)]
    axes.plot(predicted, observed, color=_BLUE, marker="o", markersize=4, label="tenths of the rows")
    axes.plot(ends, ends, color=_GREY, linestyle=":", label="perfect")
    axes.set(xlabel="mean prediction", ylabel="mean target")
    axes.grid()
    axes.legend(loc="upper left")


def errors(axes: Axes, outcomes: Outcomes) -> None:
    misses = outcomes.predictions - outcomes.targets
    reach = np.quantile(np.abs(misses), 0.995) or 1.0
    axes.hist(
        misses.clip(-reach, reach),
        41,
        range=(-reach, reach),
        weights=outcomes.weights / outcomes.weights.sum(),
        color=_BLUE,
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="prediction − target", ylabel="share of rows")
    axes.grid(axis="y")


def bars(axes: Axes, names: Sequence[str], values: Sequence[float], label: str, form: str) -> None:
    drawn = axes.barh(np.arange(len(names)), values, 0.7, color=_BLUE)
    axes.bar_label(drawn, [format(value, form) for value in values], padding=3, fontsize=9)
    axes.set_yticks(np.arange(len(names)), _labels(names), parse_math=False)
    axes.tick_params(axis="y", length=0)
    axes.set(xlabel=label, xticks=[], xlim=(0, 1.2 * (max(values) or 1)), ylim=(max(len(names), 5) - 0.4, -0.6))
    axes.spines[["bottom", "top", "right"]].set_visible(False)


def waterfall(axes: Axes, names: Sequence[str], amounts: np.ndarray, units: str) -> None:
    """The first amount is where the score starts, and each bar goes on from the one above it."""
    ends, places = np.cumsum(amounts), np.arange(1, len(amounts))
    drawn = axes.barh(places, amounts[1:], 0.7, ends[:-1], color=[_ORANGE if up else _BLUE for up in amounts[1:] > 0])
    axes.bar_label(drawn, [f"{amount:+.3g}" for amount in amounts[1:]], padding=3, fontsize=9)
    axes.plot(ends[[0, -1]], [0, len(amounts)], "D", color=_GREY)
    labels = [f"{names[0]} {ends[0]:.3g}", *_labels(names[1:]), f"score {ends[-1]:.3g}"]
    axes.set_yticks(np.arange(len(labels)), labels, parse_math=False)
    margin = 0.2 * (np.ptp(ends) or 1)
    axes.set(xlabel=units, xlim=(ends.min() - margin, ends.max() + margin), ylim=(len(labels) - 0.4, -0.6))


def heat_map(axes: Axes, names: Sequence[str], strengths: np.ndarray) -> None:
    _matrix(axes, names, np.ma.masked_where(np.eye(len(names), dtype=bool), strengths))


def confusion(axes: Axes, labels: Sequence[str], shares: np.ndarray) -> None:
    _matrix(axes, labels, shares)
    axes.set(xlabel="most probable class", ylabel="true class")


def _matrix(axes: Axes, names: Sequence[str], values: np.ndarray) -> None:
    colors = matplotlib.colormaps["Blues"].with_extremes(bad="#e9ebee")
    mesh = axes.pcolormesh(values, cmap=colors, vmin=0, edgecolors="white", lw=0.5)
    places, size = np.arange(len(names)) + 0.5, 10 if len(names) <= 8 else 8
    axes.set_xticks(
        places, _labels(names), rotation=45, ha="right", rotation_mode="anchor", fontsize=size, parse_math=False
    )
    axes.set_yticks(places, _labels(names), fontsize=size, parse_math=False)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.figure.colorbar(mesh, ax=axes).outline.set_visible(False)
