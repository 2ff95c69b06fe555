"""fieldwise diff."""

import sys
from json import dumps
from pathlib import Path
from typing import Any

from fieldwise.cli.options import DEFAULT_READING, NO_ROLES, Names, Reading, Roles, Threads
from fieldwise.console import console_on, plain, table_of
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.release.diff import MOVED_ROWS, Result, diff, metrics_in, verdict_on

_HEADERS = ("old", "new", "difference", "low", "high", "")
_VERDICTS = {
    "better": "The new model is better by {metric}.",
    "worse": "The new model is worse by {metric}.",
    "unclear": "These rows show no difference in {metric} beyond chance.",
}


def _cells(metric: str, compared: Result) -> list[Any]:
    return [*compared.values(), verdict_on(metric, compared).replace("unclear", "")]


def _print(result: Result, by: str | None) -> None:
    console, metric = console_on(sys.stdout), result["metric"]
    console.print(table_of(("", *_HEADERS), [(name, *_cells(name, result[name])) for name in metrics_in(result)]))
    if by:
        lines = [
            (value or "<missing>", part["rows"], *_cells(metric, part[metric]))
            for value, part in result["slices"].items()
            if metric in part
        ]
        console.print(plain(f"\n{metric} by slice:"), table_of((by, "rows", *_HEADERS), lines))
    if moved := result.get("moved"):
        own = [name for name in moved[0] if name != "columns"]
        lines = [(*(row[name] for name in own), *row["columns"].values()) for row in moved]
        console.print("\nThe rows that moved most:", table_of((*own, *moved[0]["columns"]), lines))
    clusters = f", clustered by {result['user']}" if result.get("user") else ""
    footnote = f"\nlow and high bound a 95% interval of new − old, over {result['rows']:,} rows{clusters}."
    console.print(plain(f"{footnote}\n{_VERDICTS[result['verdict']].format(metric=metric)}"), soft_wrap=True)


def run(
    old: Path,
    new: Path,
    files: list[str],
    /,
    *,
    target: str | None = None,
    weight: str | None = None,
    trials: str | None = None,
    roles: Roles = NO_ROLES,
    metric: str | None = None,
    by: str | None = None,
    user: str | None = None,
    top: int | None = None,
    moved: int = MOVED_ROWS,
    keep: Names = None,
    json: bool = False,
    fail_if_worse: bool = False,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> int:
    """Score two models on the same rows, and say whether the new one is better.

    Parameters
    ----------
    old
        The model file in use.
    new
        The model file that might replace it.
    files
        Rows with their target, which neither was trained on.
    target
        The target column; by default as in the new model's training.
    weight
        A column of row weights.
    trials
        A column such as impressions; by default as in training.
    metric
        The metric that decides; by default the one that the new model stopped on.
    by
        Also compare them for each value of this column.
    user
        A column whose rows count as one observation for each value; by default the model's user column.
    top
        The length of the lists to measure, by default 10; or for several classes the k of top-k accuracy.
    moved
        The number of rows to list whose predictions moved most; by default 10.
    keep
        Columns to show beside those rows.
    json
        Print JSON.
    fail_if_worse
        Exit with status 1 if the whole interval of the deciding metric is on the worse side.
    """
    result = diff(
        Model.load(old),
        Model.load(new),
        reading.files(files),
        {"y": target, "weight": weight, "trials": trials} | vars(roles),
        metric=metric,
        by=by,
        user=user,
        keep=keep or (),
        top=top,
        n_moved=moved,
        n_threads=thread_count(threads),
    )
    if json:
        print(dumps(result))
    else:
        _print(result, by)
    return int(fail_if_worse and result["verdict"] == "worse")
