"""fieldwise evaluate."""

import sys
from json import dumps
from pathlib import Path

from fieldwise.cli.options import DEFAULT_READING, NO_ROLES, Reading, Roles, Threads
from fieldwise.console import console_on, table_of
from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.outcomes import evaluate
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.objectives.queries import TOP


def run(
    model: Path,
    files: list[str],
    /,
    *,
    target: str | None = None,
    weight: str | None = None,
    trials: str | None = None,
    roles: Roles = NO_ROLES,
    by: str | None = None,
    user: str | None = None,
    top: int | None = None,
    per_row: bool = False,
    json: bool = False,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Measure a model on labelled rows.

    Parameters
    ----------
    model
        A model file.
    files
        Rows with their target.
    target
        The target column; by default as in training.
    weight
        A column of row weights.
    trials
        A column such as impressions; by default as in training.
    by
        Also give the metrics for each value of this column.
    user
        Also give the AUC within each value of this column, averaged.
    top
        The length of the lists to measure, by default 10; or for several classes the k of top-k accuracy.
    per_row
        For a ranking model: a list in each row's context, in place of one for each user.
    json
        Print JSON.
    """
    fitted = Model.load(model)
    if fitted.target.task == "ranking":
        from fieldwise.recommend.evaluation import evaluate_ranker

        if weight or trials or by or user or roles != NO_ROLES:
            raise FieldwiseError(
                "--weight, --trials, --exposure, --offset, --group, --by and --user do not apply to a ranking model. "
                "Remove them."
            )
        result = evaluate_ranker(
            fitted, reading.files(files), TOP if top is None else top, thread_count(threads), per_row, target
        )
    else:
        data = fitted.labelled(reading.files(files), target, weight, trials, **vars(roles))
        result = evaluate(fitted, data, by, user, thread_count(threads), top)
    if json:
        print(dumps(result))
        return
    console, slices = console_on(sys.stdout), result.pop("slices", None)
    console.print(table_of(("", ""), result.items()))
    if slices and by:
        console.print()
        console.print(
            table_of((by, *result), [(value or "<missing>", *metrics.values()) for value, metrics in slices.items()])
        )
