"""A few lines on a model: for the end of training, for inspect, and for a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from fieldwise.errors import printable
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer
from fieldwise.training.data.interactions import KEY, Interactions

_MOST_COLUMNS_IN_A_NOTEBOOK = 100
# A model counts as better than a constant if its loss is lower by a share that matters, and by more than chance gives.
# Over all validation rows, a true gain of G in log likelihood stands √(G / 2) standard errors from none.
_LEAST_GAIN, _LUCKY_LIKELIHOOD = 0.001, 6
_SURE_GAIN = 0.05  # counts on any number of rows


def _quality(model: Model) -> list[tuple[str, str]]:
    summary = model.summary
    if "best_epoch" not in summary:
        return []
    refit = ", then fitted again on all rows" if summary["refitted"] else ""
    trained = ("trained on", f"{summary['n_rows']:,} rows; kept epoch {summary['best_epoch']}{refit}")
    if "ndcg" in summary:
        beside = f"{summary['n_valid_rows']:,} validation rows, against {summary['popularity_ndcg']:.4f} for popularity"
        return [trained, (f"{summary.get('metric', 'ndcg')}@{summary['top']}", f"{summary['ndcg']:.4f} on {beside}")]
    if "baseline_loss" not in summary:
        return [trained]
    loss, baseline = summary["loss"], summary["baseline_loss"]
    rows = f"{summary['n_valid_rows']:,} validation rows" if summary["n_valid_rows"] else "the training rows"
    gain = f" ({abs(1 - loss / baseline):.1%} {'better' if loss <= baseline else 'worse'})" if baseline else ""
    return [
        trained,
        (model.objective.loss_metric, f"{loss:#.5g} on {rows}, against {baseline:#.5g} for a constant{gain}"),
        *((name, f"{value:#.5g} on the same rows") for name, value in summary.get("metrics", {}).items()),
    ]


def shortfall_of(model: Model) -> str | None:
    """Says so if a model, as first trained, did no better than what needs no model."""
    summary = model.summary
    if model.encoder.updates > 0:
        return None
    if "ndcg" in summary and summary["ndcg"] <= summary["popularity_ndcg"]:
        return "This model's lists are no better than the most popular items. It may need more rows for each user."
    if "baseline_loss" not in summary:
        return None
    baseline, n_rows = summary["baseline_loss"], summary["n_valid_rows"] or summary["n_rows"]
    likelihood = n_rows * (baseline if model.objective.loss_metric == "logloss" else 1)  # for a relative gain of 1
    by_luck = 0 if model.target.trials else _LUCKY_LIKELIHOOD / (likelihood or 1)
    if summary["loss"] < baseline * (1 - min(max(by_luck, _LEAST_GAIN), _SURE_GAIN)):
        return None
    return (
        f"On the {'validation' if summary['n_valid_rows'] else 'training'} rows, this model is no better than a "
        "constant, beyond chance. Check the target and the columns' kinds; it may need more rows, or other columns."
    )


def _roles(model: Model) -> list[tuple[str, str]]:
    if KEY not in model.extras:
        return []
    return [("roles", Interactions.from_state(model.extras[KEY]).describe(model.encoder))]


def release_lines(model: Model) -> list[tuple[str, str]]:
    """Says what was done to the model after training, and what that rules out."""
    lines = []
    if calibration := model.calibration:
        how, (before, after) = f"by a {calibration['form']}, on {calibration['n_rows']:,} rows", calibration["losses"]
        lines.append(
            ("calibrated", f"{how}, whose {model.objective.loss_metric} went from {before:#.5g} to {after:#.5g}")
        )
    if compaction := model.compaction:
        how = "{bits}-bit parameters"
        if compaction["change"] is not None:
            how += ", {pruned_share:.0%} pruned ({n_pruned:,} whole features)"
            how += "; scores moved by {change:.2%} of their spread"
        explanations = "explanations" if isinstance(model.scorer, NetworkScorer) else "Shapley values"
        lines += [
            ("compact", how.format(**compaction)),
            ("cannot", f"be updated, or give intervals, {explanations} or feature_importances_"),
        ]
    return lines


def summary_lines(model: Model) -> list[tuple[str, str]]:
    """Gives each line's heading and text."""
    counts = len(model.encoder.field_names), model.encoder.n_features, model.scorer.n_parameters
    sizes = "{:,} fields, {:,} features, {:,} parameters".format(*counts)
    return [
        ("model", f"{model.settings['model']} for {model.target.task}: {sizes}"),
        ("predicts", model.goal()),
        *_roles(model),
        ("settings", ", ".join(f"{name}={value}" for name, value in model.chosen.items())),
        *_quality(model),
        *[("note", shortfall) for shortfall in [shortfall_of(model)] if shortfall],
        *release_lines(model),
    ]


def _html_rows(rows: Iterable[Sequence[Any]], tag: str = "td") -> str:
    # Notebooks would typeset what stands between two dollar signs, unless elements part them.
    def cell(value: Any) -> str:
        text = escape(printable(value)).replace("$", "<span>$</span>")
        return f'<{tag} style="text-align: left">{text}</{tag}>'

    return "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)


def summary_html(model: Model, title: str) -> str:
    """Gives the summary, and what was decided for each column, as two tables."""
    columns = [(name, kind, f"{size:,}", decided) for name, kind, size, decided in model.encoder.describe()]
    if (n_more := len(columns) - _MOST_COLUMNS_IN_A_NOTEBOOK) > 0:
        columns[-n_more:] = [(f"and {n_more:,} more", "", "", "see columns_")]
    head = _html_rows([("column", "kind", "features", "decided")], "th")
    return (
        f"<div><pre>{escape(printable(title))}</pre><table>{_html_rows(summary_lines(model))}</table>"
        f"<table><thead>{head}</thead><tbody>{_html_rows(columns)}</tbody></table></div>"
    )
