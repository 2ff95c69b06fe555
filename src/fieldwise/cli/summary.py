"""A few lines on a model, for the end of training and for inspect."""

import sys
from pathlib import Path

from rich.filesize import decimal

from fieldwise.console import console_on, table_of
from fieldwise.models.model import Model


def _quality(model: Model) -> list[tuple[str, str]]:
    summary = model.summary
    if "best_epoch" not in summary:
        return []
    refit = ", then fitted again on all rows" if summary["refitted"] else ""
    trained = ("trained on", f"{summary['n_rows']:,} rows; kept epoch {summary['best_epoch']}{refit}")
    if "ndcg" in summary:
        beside = f"{summary['n_valid_rows']:,} validation rows, against {summary['popularity_ndcg']:.4f} for popularity"
        return [trained, (f"ndcg@{summary['top']}", f"{summary['ndcg']:.4f} on {beside}")]
    if "baseline_loss" not in summary:
        return [trained]
    loss, baseline = summary["loss"], summary["baseline_loss"]
    rows = f"{summary['n_valid_rows']:,} validation rows" if summary["n_valid_rows"] else "the training rows"
    gain = f" ({abs(1 - loss / baseline):.1%} {'better' if loss <= baseline else 'worse'})" if baseline else ""
    return [
        trained,
        (model.objective.loss_metric, f"{loss:#.5g} on {rows}, against {baseline:#.5g} for a constant{gain}"),
    ]


def print_summary(model: Model, path: Path, seconds: float | None = None) -> None:
    encoder, took = model.encoder, f", in {seconds:.1f} s" if seconds else ""
    counts = len(encoder.field_names), encoder.n_features, model.scorer.n_parameters
    sizes = "{:,} fields, {:,} features, {:,} parameters".format(*counts)
    lines = [
        ("model", f"{model.settings['model']} for {model.target.task}: {sizes}"),
        ("predicts", model.goal()),
        ("settings", ", ".join(f"{name}={value}" for name, value in model.chosen.items())),
        *_quality(model),
        ("saved to" if seconds else "file", f"{path} ({decimal(path.expanduser().stat().st_size)}){took}"),
    ]
    console_on(sys.stdout).print(table_of(("", ""), lines))
