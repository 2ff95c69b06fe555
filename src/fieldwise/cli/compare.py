"""fieldwise compare."""

import sys
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
from cyclopts import Parameter
from rich.filesize import decimal

from fieldwise.cli import config as configs
from fieldwise.cli.options import DEFAULT_READING, Names, OptionalOutput, Reading, Threads, check_output, given
from fieldwise.console import ConsoleProgress, console_on, plain, table_of
from fieldwise.evaluation.comparison.compare import compare
from fieldwise.features.labelled import Labelled
from fieldwise.models.layout import Layout


def _interval(line: dict[str, Any], name: str) -> str:
    value, margin = line[name], line[f"{name}_margin"]
    if value is None:
        return "-"
    form = "#.5g" if name in ("rmse", "mae") or ("rmse" in line and name == "gap") else ".4f"
    return f"{value:{form}}" + ("" if margin is None else f" ± {margin:{form.replace('5', '2')}}")


def _print_table(table: pl.DataFrame) -> None:
    loss, second = ("rmse", "mae") if "rmse" in table.columns else ("logloss", "auc")
    lines = [
        (
            line["model"],
            _interval(line, loss),
            _interval(line, second),
            _interval(line, "gap") if rank else "best",
            f"{line['seconds']:.1f} s",
            decimal(line["bytes"]),
        )
        for rank, line in enumerate(table.filter(pl.col("skipped").is_null()).to_dicts())
    ]
    console = console_on(sys.stdout)
    console.print(table_of(("model", loss, second, f"gap in {loss}", "time", "size"), lines))
    console.print("± gives 95% confidence intervals. A gap that is smaller than its ± may be chance.", soft_wrap=True)
    for name, reason in table.drop_nulls("skipped").select("model", "skipped").iter_rows():
        console.print(plain(f"{name} was skipped. {reason}"), soft_wrap=True)


def run(
    files: list[str],
    /,
    *,
    output: OptionalOutput = None,
    target: str | None = None,
    models: Names = None,
    tune: int = 0,
    test: str | None = None,
    task: Literal["classification", "regression"] | None = None,
    positive: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    weight: str | None = None,
    trials: str | None = None,
    validation_time: str | None = None,
    validation_group: str | None = None,
    json: bool = False,
    threads: Threads = None,
    seed: int | None = None,
    config: Path | None = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Train several kinds of model on the same rows, measure them on others, and keep the best.

    Parameters
    ----------
    files
        CSV, TSV, Parquet, libsvm or libffm files, or globs. Text may be gzipped.
    output
        The file to save the best model to.
    target
        The column to predict. libsvm and libffm text need none.
    models
        By default linear poly2 fm ffm widedeep deepfm. Any other model of train can be named too.
    tune
        Try this many further settings for each model, with Optuna.
    test
        A file of rows to measure on. By default a fifth of the rows are held out, and the best model is then
        fitted again on all rows.
    task
        By default, a target of two values is classification, and other numbers are regression.
    positive
        The label whose probability is predicted; by default the later in order.
    weight
        A column of row weights.
    trials
        A column such as impressions, of which the target counts the positives.
    validation_time
        Hold out the latest rows by this column.
    validation_group
        Hold out whole groups by this column.
    json
        Print JSON.
    seed
        By default 0.
    config
        A TOML file of settings and column kinds, as for train. Each model takes the settings that it has.
    """
    flags = {
        "target": target,
        "task": task,
        "positive": positive,
        "weight": weight,
        "trials": trials,
        "validation_time": validation_time,
        "validation_group": validation_group,
        "n_jobs": threads,
        "random_state": seed,
    }
    chosen = (configs.read_config(config) if config else {}) | given(flags)
    check_output(output, [*files, *filter(None, [test, config])])
    settings, how = configs.settings_from(chosen), configs.picked(chosen, configs.READING)
    data = Labelled.of(reading.files(files, how), chosen.get("target"), chosen.get("weight"), chosen.get("trials"))
    held_out = data.companion(Layout.of(data.given, data.columns).open(reading.files([test], how))) if test else None
    with ConsoleProgress() as progress:
        table, best = compare(data, settings, held_out, models, tune, progress, chosen.get("positive"), bool(output))
    if output:
        best.save(output)
    if json:
        print(dumps(table.to_dicts()))
    else:
        _print_table(table)
    progress.note(
        f"Saved {table['model'][0]} to {output}." if output else "No model was saved. To keep the best, give -o."
    )
