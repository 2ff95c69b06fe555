"""fieldwise compare."""

import sys
from json import dumps
from pathlib import Path
from typing import Any

import polars as pl
from rich.filesize import decimal

from fieldwise.cli import config as configs
from fieldwise.cli.options import DEFAULT_READING, NO_ROLES, Names, OptionalOutput, Reading, Roles, check_output, given
from fieldwise.cli.saving import save_trained
from fieldwise.cli.settings import CompareFlags, values_of
from fieldwise.console import ConsoleProgress, console_on, plain, table_of
from fieldwise.evaluation.comparison.compare import compare
from fieldwise.models.layout import Layout
from fieldwise.training.inputs import files_in_settings


def _interval(line: dict[str, Any], name: str) -> str:
    value, margin = line[name], line[f"{name}_margin"]
    if value is None:
        return "-"
    form = ".4f" if "auc" in line else "#.5g"  # The others are in the target's units, of any size.
    return f"{value:{form}}" + ("" if margin is None else f" ± {margin:{form.replace('5', '2')}}")


def _print_table(table: pl.DataFrame) -> None:
    loss, second = (name for name in table.columns if f"{name}_margin" in table.columns and name != "gap")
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
    weight: str | None = None,
    trials: str | None = None,
    roles: Roles = NO_ROLES,
    json: bool = False,
    config: Path | None = None,
    flags: CompareFlags | None = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Train several kinds of model on the same rows, measure them on others, and keep the best.

    Parameters
    ----------
    files
        CSV, JSON Lines, Parquet, libsvm or libffm files, folders or globs. Text may be compressed.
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
    weight
        A column of row weights.
    trials
        A column such as impressions, of which the target counts the positives.
    json
        Print JSON.
    config
        A TOML file of settings and column kinds, as for train. Each model takes the settings that it has.
    """
    chosen = configs.read_config(config) if config else {}
    chosen |= given({"target": target, "weight": weight, "trials": trials} | vars(roles)) | values_of(flags)
    check_output(output, [*files, *filter(None, [test, config]), *files_in_settings(chosen)])
    settings, how = configs.picked(chosen, configs.SETTINGS), configs.picked(chosen, configs.READING)
    data = configs.labelled_rows(reading.files(files, how), chosen)
    held_out = data.companion(Layout.of(data).open(reading.files([test], how))) if test else None
    with ConsoleProgress() as progress:
        table, best = compare(data, settings, held_out, models, tune, progress, bool(output))
    if output:
        save_trained(best, output)
    if json:
        print(dumps(table.to_dicts()))
    else:
        _print_table(table)
    progress.note(
        f"Saved {table['model'][0]} to {output}." if output else "No model was saved. To keep the best, give -o."
    )
