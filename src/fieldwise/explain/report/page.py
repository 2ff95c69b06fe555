"""One self-contained page on a model and a table of labelled rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np

from fieldwise._version import __version__
from fieldwise.errors import needing, printable
from fieldwise.evaluation.metrics import calibration_curve, confusion
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.explain.explainer import ByGradients, Explainer
from fieldwise.explain.report import plots
from fieldwise.explain.report.measures import Survey, importances, interactions
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.objectives import Objective
from fieldwise.objectives.queries import Queries
from fieldwise.recommend.evaluation import evaluate_ranker

with needing("report"):
    import jinja2

MOST_BARS, MOST_IN_HEAT_MAP, MOST_IN_TABLE = 15, 12, 200
TOP = 10  # the length of a ranker's lists
_METRICS = {
    "auc": ("AUC", "0.5 is chance, 1 is perfect"),
    "logloss": ("Log loss", "lower is better"),
    "normalized_entropy": ("Normalised entropy", "a constant scores 1"),
    "calibration_ratio": ("Calibration ratio", "predicted ÷ observed rate"),
    "calibration_error": ("Calibration error", "mean gap from perfect"),
    "rmse": ("RMSE", "lower is better"),
    "mae": ("MAE", "lower is better"),
    "r2": ("R²", "a constant scores 0"),
    "deviance": ("Deviance", "lower is better"),
    "pinball": ("Pinball loss", "lower is better"),
    "coverage": ("Coverage", "targets at or below the prediction"),
    "accuracy": ("Accuracy", "the most probable class is right"),
    "macro_f1": ("Macro F1", "each class counts the same"),
    "top_k_accuracy": ("Top-k accuracy", "the class is among the first {top}"),
    "ndcg_loss": (f"1 − NDCG@{TOP}", "lower is better"),
    "ndcg": (f"NDCG@{TOP}", "1 is the best order"),
    "map": ("MAP", "mean average precision"),
    "mrr": ("MRR", "1 ÷ the rank of the first relevant row"),
}
_RANKER_METRICS = {
    "ndcg": (f"NDCG@{TOP}", "popularity scores {popularity_ndcg:#.4g}"),
    "recall": (f"Recall@{TOP}", "popularity scores {popularity_recall:#.4g}"),
    "mrr": (f"MRR@{TOP}", "popularity scores {popularity_mrr:#.4g}"),
}


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str  # or, without an image, why there is none
    image: str | None = None


def _learning(model: Model) -> Panel:
    if not model.history:
        return Panel("Learning curve", "This model has no record of its training.")
    loss = _METRICS.get(model.objective.loss_metric, [model.objective.loss_metric])[0]
    history = model.history
    if model.target.task == "ranking" and "valid_loss" in history[0]:  # Its two losses are of different kinds.
        loss = "NDCG"
        history = [
            {"epoch": record["epoch"], "valid_loss": 1 - record["valid_loss"]}
            for record in history
            if "valid_loss" in record
        ]
    image = plots.learning_curve(history, loss, model.summary.get("best_epoch"))
    refit = " The model was then fitted again on all rows." if model.summary.get("refitted") else ""
    return Panel("Learning curve", f"After each epoch, as recorded in training.{refit}", image)


def _quality_of_classes(outcomes: Outcomes, labels: list[str]) -> Iterator[Panel]:
    counts = confusion(outcomes.predictions, outcomes.targets, outcomes.weights)
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:MOST_IN_HEAT_MAP])
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1e-300))[np.ix_(shown, shown)]
    caption = f"What each class's rows are predicted to be.{_of_largest(len(shown), len(labels))}"
    yield Panel("Confusion", caption, plots.confusion([labels[number] for number in shown], shares))
    is_right = 1.0 * (outcomes.predictions.argmax(1) == outcomes.targets)
    of_best = replace(outcomes, predictions=outcomes.predictions.max(1), targets=is_right)
    yield Panel(
        "Calibration", "How often the most probable class is right, by its probability.", plots.calibration(of_best)
    )


def _quality(model: Model, outcomes: Outcomes, metrics: dict[str, Any]) -> Iterator[Panel]:
    if model.n_outputs > 1:
        yield from _quality_of_classes(outcomes, list(map(str, model.target.labels)))
        return
    if model.objective.needs_groups:
        queries = Queries.of(outcomes.predictions, outcomes.observed)
        depths = {f"NDCG@{top}": queries.mean(queries.ndcg(top)) or 0.0 for top in (1, 3, 5, 10, 20)}
        caption = "Over the queries that have a relevant row."
        yield Panel("Ranking", caption, plots.bars(list(depths), list(depths.values()), "NDCG", ".3f"))
        return
    if "coverage" in metrics:
        is_covered = 1.0 * (outcomes.targets <= outcomes.predictions)
        predicted, covered, _ = calibration_curve(outcomes.predictions, is_covered, outcomes.weights)
        caption = "The share of targets at or below the prediction, for each tenth of the predictions."
        yield Panel(
            "Coverage", caption, plots.bars([f"{value:.4g}" for value in predicted], list(covered), "coverage", ".1%")
        )
        return
    if "auc" not in metrics:
        yield Panel("Errors", "The outer bars also hold the largest 0.5% of errors.", plots.errors(outcomes))
    elif metrics["auc"] is None:
        yield Panel("ROC curve", "These rows all have the same label.")
    else:
        caption = "Positives found against false alarms."
        yield Panel("ROC curve", caption, plots.roc(outcomes, metrics["auc"]))
    yield Panel("Calibration", "On the dotted line, predictions are right on average.", plots.calibration(outcomes))


def _of_largest(n_shown: int, n_columns: int) -> str:
    return f" The first {n_shown} of {n_columns:,} are shown." if n_shown < n_columns else ""


def _importance(explainer: Explainer, sizes: dict[str, float], n_rows: int, units: str) -> Panel:
    what = (
        "contribution"
        if isinstance(explainer.methods[0], ByGradients) or explainer.model.background is None
        else "Shapley value"
    )
    names, values = list(sizes)[:MOST_BARS], list(sizes.values())[:MOST_BARS]
    caption = f"The mean size of each column’s {what}, over {n_rows:,} rows.{_of_largest(len(names), len(sizes))}"
    return Panel("Column importance", caption, plots.bars(names, values, units, "#.3g"))


def _interaction(names: list[str], strengths: np.ndarray, n_columns: int, units: str) -> Panel:
    if not strengths.any():
        return Panel("Interactions", "None on these rows: the columns’ effects simply add up.")
    caption = f"What two columns do together beyond their separate effects, in {units}."
    return Panel("Interactions", caption + _of_largest(len(names), n_columns), plots.heat_map(names, strengths))


def _unseen(shares: dict[str, float]) -> Panel:
    if not shares:
        return Panel("Unseen values", "No column of this model has a vocabulary of ids.")
    names, values = list(shares)[:MOST_BARS], list(shares.values())[:MOST_BARS]
    caption = f"Values that are new, or were too rare in training to learn.{_of_largest(len(names), len(shares))}"
    return Panel("Unseen values", caption, plots.bars(names, values, "share of the column’s values", ".1%"))


def report(model: Model, data: Any, model_name: str, data_name: str, n_threads: int = 1) -> str:
    """The page's HTML. `data` is Labelled, or for a ranking model a table of interactions."""
    panels = [_learning(model)]
    if isinstance(data, Labelled):
        outcomes = Outcomes.of(model, data, (), n_threads)
        metrics, batches = outcomes.metrics(model.objective), data.batches(model.encoder.sources)
        panels += _quality(model, outcomes, metrics)
    else:
        metrics, batches = evaluate_ranker(model, data, TOP, n_threads), model.batches(data)
    survey = Survey.of(model, batches, n_threads)
    explainer = Explainer(model, background=survey.sample if model.background is None else None)
    sizes = importances(explainer, survey.sample, n_threads)
    order = np.argsort(-sizes, kind="stable")
    ranked = {explainer.columns.names[column]: float(sizes[column]) for column in order}
    strengths = interactions(explainer, survey.sample, order[:MOST_IN_HEAT_MAP], n_threads)
    units = model.objective.score_units if model.link.name == model.objective.link else Objective.score_units
    panels += [
        _importance(explainer, ranked, len(survey.sample), units),
        _interaction(list(ranked)[:MOST_IN_HEAT_MAP], strengths, len(ranked), units),
        _unseen(survey.unseen),
    ]
    names = list(ranked | survey.unseen)
    own_loss = model.objective.loss_metric
    described = (_RANKER_METRICS if model.target.task == "ranking" else _METRICS) | {
        own_loss: _METRICS.get(own_loss, (own_loss, "lower is better"))
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=printable)
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8")).render(
        model=model,
        model_name=model_name,
        data_name=data_name,
        goal=model.goal(),
        n_rows=survey.n_rows,
        metrics=[
            (title, hint.format(**metrics), metrics[key]) for key, (title, hint) in described.items() if key in metrics
        ],
        panels=panels,
        columns=[(name, ranked.get(name), survey.unseen.get(name)) for name in names[:MOST_IN_TABLE]],
        n_more=max(len(names) - MOST_IN_TABLE, 0),
        version=__version__,
    )
