"""A report's plots, each as an SVG image. They use no window and leave Matplotlib's settings as they were."""

from __future__ import annotations

import io
import warnings
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from fieldwise.errors import needing, printable
from fieldwise.evaluation.metrics import calibration_curve
from fieldwise.evaluation.outcomes import Outcomes

with needing("report"):
    import matplotlib.style
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#8a94a0"
_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, and so in any script.
    "svg.hashsalt": "fieldwise",
    "text.parse_math": False,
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


def _plot(draw: Callable[..., None]) -> Callable[..., str]:
    """Turns a function that draws on axes into one that gives the image as a data address."""

    @wraps(draw)
    def image(*arguments: Any) -> str:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            figure, svg = Figure((4.6, 3.7), layout="constrained"), io.BytesIO()
            draw(figure.subplots(), *arguments)
            figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return "data:image/svg+xml;base64," + b64encode(svg.getvalue()).decode()

    return image


def _labels(names: Sequence[str]) -> list[str]:
    """Long names lose their middle, as they often differ only at the end."""
    half = _LONGEST_LABEL // 2
    shown = ("".join(c if c.isprintable() else " " for c in printable(name)) for name in names)
    return [name if len(name) <= _LONGEST_LABEL else f"{name[:half]}…{name[1 - half :]}" for name in shown]


@_plot
def learning_curve(axes: Axes, history: list[dict[str, float]], loss: str, kept: int | None) -> None:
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


@_plot
def roc(axes: Axes, outcomes: Outcomes, auc: float) -> None:
    axes.plot(*roc_points(outcomes), color=_BLUE, label=f"AUC {auc:.4f}")
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle=":", label="chance")
    axes.set(xlabel="false positive rate", ylabel="true positive rate", xlim=(-0.01, 1), ylim=(0, 1.01))
    axes.grid()
    axes.legend(loc="lower right")


@_plot
def calibration(axes: Axes, outcomes: Outcomes) -> None:
    predicted, observed, _ = calibration_curve(outcomes.predictions, outcomes.targets, outcomes.weights)
    ends = [min(*predicted, *observed), max(*predicted, *observed)]
    axes.plot(predicted, observed, color=_BLUE, marker="o", markersize=4, label="tenths of the rows")
    axes.plot(ends, ends, color=_GREY, linestyle=":", label="perfect")
    axes.set(xlabel="mean prediction", ylabel="mean target")
    axes.grid()
    axes.legend(loc="upper left")


@_plot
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


@_plot
def bars(axes: Axes, names: Sequence[str], values: Sequence[float], label: str, form: str) -> None:
    drawn = axes.barh(np.arange(len(names)), values, 0.7, color=_BLUE)
    axes.bar_label(drawn, [format(value, form) for value in values], padding=3, fontsize=9)
    axes.set_yticks(np.arange(len(names)), _labels(names))
    axes.tick_params(axis="y", length=0)
    axes.set(xlabel=label, xticks=[], xlim=(0, 1.2 * (max(values) or 1)), ylim=(max(len(names), 5) - 0.4, -0.6))
    axes.spines.bottom.set_visible(False)


@_plot
def heat_map(axes: Axes, names: Sequence[str], strengths: np.ndarray) -> None:
    _matrix(axes, names, np.ma.masked_where(np.eye(len(names), dtype=bool), strengths))


@_plot
def confusion(axes: Axes, labels: Sequence[str], shares: np.ndarray) -> None:
    _matrix(axes, labels, shares)
    axes.set(xlabel="most probable class", ylabel="true class")


def _matrix(axes: Axes, names: Sequence[str], values: np.ndarray) -> None:
    colors = matplotlib.colormaps["Blues"].with_extremes(bad="#e9ebee")
    mesh = axes.pcolormesh(values, cmap=colors, vmin=0, edgecolors="white", lw=0.5)
    places, size = np.arange(len(names)) + 0.5, 10 if len(names) <= 8 else 8
    axes.set_xticks(places, _labels(names), rotation=45, ha="right", rotation_mode="anchor", fontsize=size)
    axes.set_yticks(places, _labels(names), fontsize=size)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.figure.colorbar(mesh, ax=axes).outline.set_visible(False)
