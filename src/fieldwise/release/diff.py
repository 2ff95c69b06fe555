"""Two models on the same rows: each metric's paired difference, with its 95% interval."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.evaluation.confidence import Estimate, all_estimates
from fieldwise.evaluation.outcomes import Outcomes, warn_of_unused_weights
from fieldwise.features.target import as_label
from fieldwise.features.vocabulary import keys_of
from fieldwise.models.model import Model
from fieldwise.objectives.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER, OF_QUERIES
from fieldwise.objectives.queries import TOP
from fieldwise.release.list_diff import list_estimates
from fieldwise.tables.sources import open_table

Result = dict[str, Any]
MOVED_ROWS = 10


def _compared(old: Estimate | None, new: Estimate | None, clusterings: Sequence[np.ndarray | None]) -> Result:
    """Of several ways in which rows may go together, the one that gives the widest interval counts."""
    if old is None or new is None:
        return {"old": old and old.value, "new": new and new.value, "difference": None, "low": None, "high": None}
    difference = new - old
    margins = [difference.margin(clusters) for clusters in clusterings]
    margin = None if None in margins else max(margins)  # type: ignore[type-var]
    ends = (None, None) if margin is None else (difference.value - margin, difference.value + margin)
    return {"old": old.value, "new": new.value, "difference": difference.value, "low": ends[0], "high": ends[1]}


def verdict_on(metric: str, compared: Result) -> str:
    """Says whether the new model is "better" or "worse" beyond chance, or that it is "unclear"."""
    low, high = compared["low"], compared["high"]
    if low is None or low <= 0 <= high or metric not in HIGHER_IS_BETTER | LOWER_IS_BETTER:
        return "unclear"
    return "better" if (low > 0) == (metric in HIGHER_IS_BETTER) else "worse"


def _check_comparable(old: Model, new: Model) -> None:
    labels = [[as_label(label) for label in model.target.labels] for model in (old, new)]
    if old.target.task != new.target.task:
        raise FieldwiseError(
            f"The old model is for {old.target.task} and the new one for {new.target.task}. Give two of one kind."
        )
    if labels[0] != labels[1] and not (len(labels[0]) == len(labels[1]) and old.target.by_sign | new.target.by_sign):
        raise FieldwiseError(
            f"The old model has the labels {listed(labels[0])} and the new one {listed(labels[1])}. "
            "Give two with the same labels, and the same positive one."
        )


def _by_metric(models: Sequence[Model], pair: Sequence[Outcomes], user: str | None, top: int | None) -> Result:
    """Compares the metrics that both losses have. The new model's loss is the one that defines them."""
    users, groups = keys_of(pair[1].columns[user]) if user else None, pair[1].groups
    old, new = (all_estimates(outcomes, models[1].objective, users, top) for outcomes in pair)
    shared = [name for name in new if name in {*models[0].objective.metrics, *OF_QUERIES, "user_auc"}]
    clusterings: list[Any] = [clusters for clusters in (users, groups) if clusters is not None] or [None]
    return {"rows": len(pair[1].targets)} | {name: _compared(old[name], new[name], clusterings) for name in shared}


def _moved(old: Outcomes, new: Outcomes, model: Model, n_rows: int) -> list[Result]:
    """Lists the rows whose predictions differ most; of several classes, by the class that changed most."""
    before, after = (outcomes.predictions.reshape(len(outcomes.targets), -1) for outcomes in (old, new))
    gaps, labels, moved = np.abs(after - before), model.target.labels, []
    for row in np.argsort(-gaps.max(1), kind="stable")[:n_rows].tolist():
        output, target = int(gaps[row].argmax()), float(new.targets[row])
        if gaps[row, output] and new.numbers is not None:
            line: Result = {"row": int(new.numbers[row])}
            line |= {"class": labels[output]} if model.n_outputs > 1 else {}
            line |= {"old": float(before[row, output]), "new": float(after[row, output])}
            line["target"] = labels[int(target)] if labels and target.is_integer() else target
            moved.append(line | {"columns": {name: cells[row] for name, cells in new.columns.items()}})
    return moved


def _roles_of(model: Model, roles: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the base scores that the model cannot take, as only one of the two may have had them."""
    takes = {"exposure": model.link.name == "log", "offset": model.target.offset or "offset" in model.target.as_values}
    return {role: column for role, column in roles.items() if takes.get(role, True)}


def _of_rows(
    old: Model,
    new: Model,
    data: Any,
    labelling: dict[str, Any],
    by: str | None,
    user: str | None,
    keep: Sequence[str],
    top: int | None,
    n_moved: int,
    n_threads: int,
) -> Result:
    unused = labelling.keys() - _roles_of(old, labelling).keys()  # If the new model refuses them too, it says why.
    rows = new.labelled(data, **_roles_of(new, labelling) | {role: labelling[role] for role in unused})
    user = user or (new.settings.get("user") and rows.table.find(new.settings["user"]))
    after = Outcomes.of(new, rows, [name for name in dict.fromkeys([by, user, *keep]) if name], n_threads)
    warn_of_unused_weights(new, rows)
    as_new = {"y": None if rows.table.is_sparse else rows.target, "trials": rows.trials, "group": rows.group}
    old_rows = old.labelled(data, **{key: as_new[key] for key in as_new if as_new[key]} | _roles_of(old, labelling))
    predictions = Outcomes.of(old, old_rows, (), n_threads).predictions
    if len(predictions) != len(after.predictions):
        raise FieldwiseError("The two models do not read the same rows. Name the target, and any trials, for both.")
    before = replace(after, predictions=predictions)
    result = _by_metric((old, new), (before, after), user, top)
    if by:
        result["slices"] = {
            value: _by_metric((old, new), (before.take(some), after.take(some)), user, top)
            for value, some in after.slices(by).items()
        }
    return result | {"user": user or None, "moved": _moved(before, after, new, n_moved)}


def _of_lists(old: Model, new: Model, data: Any, y: Any, top: int, n_threads: int) -> Result:
    counts, before, after = list_estimates(old, new, data, y, top, n_threads)
    return counts | {name: _compared(before[name], after[name], [None]) for name in after}


def metrics_in(result: Result) -> list[str]:
    return [name for name, value in result.items() if isinstance(value, dict) and name != "slices"]


def _deciding_metric(result: Result, new: Model, asked: str | None) -> str:
    names = [name for name in metrics_in(result) if name in HIGHER_IS_BETTER | LOWER_IS_BETTER]
    if not names:
        raise FieldwiseError("The two models' losses have no metric in common. Evaluate each alone.")
    if asked is not None and asked not in names:
        raise FieldwiseError(f"metric must be one of {listed(names)} for these models and rows; got {quoted(asked)}.")
    stopped_on = (new.settings.get("eval_metric") or "").partition("@")[0]
    return next(name for name in (asked, stopped_on, new.objective.loss_metric, *names) if name in names)


def diff(
    old: Model,
    new: Model,
    data: Any,
    labelling: dict[str, Any],
    *,
    metric: str | None = None,
    by: str | None = None,
    user: str | None = None,
    keep: Sequence[str] = (),
    top: int | None = None,
    n_moved: int = MOVED_ROWS,
    n_threads: int = 1,
) -> Result:
    """`labelling` has arguments of `Model.labelled`: y, weight, trials, exposure, offset and group."""
    _check_comparable(old, new)
    check_number("moved", n_moved, 0, whole=True)
    if top is not None:
        check_number("top", top, 1, whole=True)
    labelling = {name: column for name, column in labelling.items() if column is not None}
    data = open_table(data, new.layout.names)  # once, as it may be a stream
    if new.target.task != "ranking":
        result = _of_rows(old, new, data, labelling, by, user, keep, top, n_moved, n_threads)
    elif by or user or keep or labelling.keys() - {"y"}:
        raise FieldwiseError("Rankers are compared by their users' lists. Give only the rows, target, metric and top.")
    else:
        result = _of_lists(old, new, data, labelling.get("y"), top or TOP, n_threads)
    metric = _deciding_metric(result, new, metric)
    return {"metric": metric, "verdict": verdict_on(metric, result[metric])} | result
