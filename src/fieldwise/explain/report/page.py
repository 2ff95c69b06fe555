"""One self-contained page on a model and a table of labelled rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np

from fieldwise._version import __version__
from fieldwise.errors import needing, printable
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.explain.explainer import Explainer
from fieldwise.explain.importance import Importance
from fieldwise.explain.methods import ByGradients
from fieldwise.explain.report import plots
from fieldwise.explain.report.titles import METRICS
from fieldwise.explain.survey import Survey
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.objectives.metrics import confusion
from fieldwise.objectives.queries import Queries
from fieldwise.recommend.evaluation import evaluate_ranker

with needing("report"):
    import jinja2

MOST_BARS, MOST_IN_HEAT_MAP, MOST_IN_TABLE = 15, 12, 200
TOP = 10  # the length of a ranker's lists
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
    image = plots.image(plots.learning_curve, model)
    refit = " The model was then fitted again on all rows." if model.summary.get("refitted") else ""
    return Panel("Learning curve", f"After each epoch, as recorded in training.{refit}", image)


def _quality_of_classes(outcomes: Outcomes, labels: list[str]) -> Iterator[Panel]:
    counts = confusion(outcomes.predictions, outcomes.targets, outcomes.weights)
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:MOST_IN_HEAT_MAP])
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1e-300))[np.ix_(shown, shown)]
    caption = f"What each class's rows are predicted to be.{_of_largest(len(shown), len(labels))}"
    yield Panel("Confusion", caption, plots.image(plots.confusion, [labels[number] for number in shown], shares))
    yield Panel(
        "Calibration",
        "How often the most probable class is right, by its probability.",
        plots.image(plots.calibration, outcomes),
    )


def _quality(model: Model, outcomes: Outcomes, metrics: dict[str, Any]) -> Iterator[Panel]:
    if model.n_outputs > 1:
        yield from _quality_of_classes(outcomes, list(map(str, model.target.labels)))
        return
    if model.objective.needs_groups:
        queries = Queries.of(outcomes.predictions, outcomes.observed)
        depths = {f"NDCG@{top}": queries.mean(queries.ndcg(top)) or 0.0 for top in (1, 3, 5, 10, 20)}
        caption = "Over the queries that have a relevant row."
        yield Panel("Ranking", caption, plots.image(plots.bars, list(depths), list(depths.values()), "NDCG", ".3f"))
        return
    if "coverage" in metrics:
        caption = "The share of targets at or below the prediction, for each tenth of the predictions."
        yield Panel("Coverage", caption, plots.image(plots.coverage, outcomes))
        return
    if "auc" not in metrics:
        yield Panel(
            "Errors", "The outer bars also hold the largest 0.5% of errors.", plots.image(plots.errors, outcomes)
        )
    elif metrics["auc"] is None:
        yield Panel("ROC curve", "These rows all have the same label.")
    else:
        caption = "Positives found against false alarms."
        yield Panel("ROC curve", caption, plots.image(plots.roc, outcomes, metrics["auc"]))
    yield Panel(
        "Calibration", "On the dotted line, predictions are right on average.", plots.image(plots.calibration, outcomes)
    )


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
    return Panel("Column importance", caption, plots.image(plots.bars, names, values, units, "#.3g"))


def _interaction(names: list[str], strengths: np.ndarray, n_columns: int, units: str) -> Panel:
    if not strengths.any():
        return Panel("Interactions", "None on these rows: the columns’ effects simply add up.")
    caption = f"What two columns do together beyond their separate effects, in {units}."
    return Panel(
        "Interactions", caption + _of_largest(len(names), n_columns), plots.image(plots.heat_map, names, strengths)
    )


def _unseen(shares: dict[str, float]) -> Panel:
    if not shares:
        return Panel("Unseen values", "No column of this model has a vocabulary of ids.")
    names, values = list(shares)[:MOST_BARS], list(shares.values())[:MOST_BARS]
    caption = f"Values that are new, or were too rare in training to learn.{_of_largest(len(names), len(shares))}"
    return Panel(
        "Unseen values", caption, plots.image(plots.bars, names, values, "share of the column’s values", ".1%")
    )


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
    importance = Importance(model, survey.sample, n_threads)
    ranked, units = importance.ranked(), importance.units
    panels += [
        _importance(importance.explainer, ranked, len(survey.sample), units),
        _interaction(*importance.strengths(MOST_IN_HEAT_MAP), len(ranked), units),
        _unseen(survey.unseen),
    ]
    names = list(ranked | survey.unseen)
    own_loss = model.objective.loss_metric
    described = (_RANKER_METRICS if model.target.task == "ranking" else METRICS) | {
        own_loss: METRICS.get(own_loss, (own_loss, "lower is better"))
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
