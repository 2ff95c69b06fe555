"""fieldwise report."""

import sys
from pathlib import Path
from typing import Any

from fieldwise.cli.options import DEFAULT_READING, NO_ROLES, Output, Reading, Roles, Threads, check_output
from fieldwise.errors import FieldwiseError, printable
from fieldwise.files import replacing
from fieldwise.limits import thread_count
from fieldwise.models.model import Model


def run(
    model: Path,
    files: list[str],
    /,
    *,
    output: Output,
    target: str | None = None,
    weight: str | None = None,
    trials: str | None = None,
    roles: Roles = NO_ROLES,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Write one self-contained page of metrics and plots.

    Parameters
    ----------
    model
        A model file.
    files
        Rows with their target, best such as the model was not trained on.
    output
        The HTML file to write.
    target
        The target column; by default as in training.
    weight
        A column of row weights, for the metrics and their plots.
    trials
        A column such as impressions; by default as in training.
    """
    from fieldwise.explain.report.page import report  # needs the extra, which --help does not

    check_output(output, [model, *files])
    fitted = Model.load(model)
    data: Any = reading.files(files)
    if fitted.target.task != "ranking":
        data = fitted.labelled(data, target, weight, trials, **vars(roles))
    elif target or weight or trials or roles != NO_ROLES:
        raise FieldwiseError("A ranking model is measured on its own user and item columns. Remove the other flags.")
    data_name = Path(files[0]).name + (f" and {len(files) - 1:,} more" if files[1:] else "")
    page = report(fitted, data, model.name, data_name, thread_count(threads))
    with replacing(output) as unfinished:
        unfinished.write_text(page, "utf-8", "replace")
    print(printable(f"Wrote {output}."), file=sys.stderr)
