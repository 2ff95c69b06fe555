"""fieldwise train."""

import time
from pathlib import Path
from typing import Any

from fieldwise.cli import config as configs
from fieldwise.cli.options import DEFAULT_READING, NO_ROLES, Output, Reading, Roles, Verbose, check_output, given
from fieldwise.cli.saving import save_trained
from fieldwise.cli.settings import TrainFlags, values_of
from fieldwise.cli.summary import print_summary
from fieldwise.console import ConsoleProgress
from fieldwise.distributed.dispatch import fit_anywhere
from fieldwise.errors import FieldwiseError
from fieldwise.files import is_same_file, is_stream
from fieldwise.models.layout import Layout
from fieldwise.tables.interaction_matrices import implied_ids, ranking_rows
from fieldwise.training import checkpoints, fit, registry
from fieldwise.training.inputs import files_in_settings


def run(
    files: list[str],
    /,
    *,
    output: Output,
    target: str | None = None,
    weight: str | None = None,
    trials: str | None = None,
    roles: Roles = NO_ROLES,
    valid: str | None = None,
    config: Path | None = None,
    verbose: Verbose = False,
    flags: TrainFlags | None = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Fit a model to a table, and save it. What is not given is chosen from the data.

    Parameters
    ----------
    files
        CSV, JSON Lines, Parquet, libsvm or libffm files, folders or globs. Text may be compressed.
    output
        The model file to write.
    target
        The column to predict. libsvm and libffm text need none. For ranking: only rows where it is above 0 count.
    weight
        A column of row weights.
    trials
        A column such as impressions, of which the target counts the positives.
    valid
        A file of rows to stop on. By default some training rows are held out.
    config
        A TOML file of settings and column kinds. Flags take precedence.
    """
    started = time.perf_counter()
    chosen = {} if is_stream(output) else {"checkpoint": f"{output}.checkpoint"}
    chosen |= configs.read_config(config) if config else {}
    chosen |= given({"target": target, "weight": weight, "trials": trials} | vars(roles)) | values_of(flags)
    check_output(output, [*files, *filter(None, [valid, config]), *files_in_settings(chosen)])
    if "checkpoint" in chosen and is_same_file(Path(chosen["checkpoint"]), output):
        raise FieldwiseError(f"{output} cannot be both the output and the checkpoint. Name another checkpoint.")
    chosen |= implied_ids(files, chosen)
    settings = fit.checked(registry.settings_from(configs.picked(chosen, configs.SETTINGS)))
    how = configs.picked(chosen, configs.READING)

    def rows(paths: list[str]) -> Any:
        return ranking_rows(reading.files(paths, how), vars(settings))

    data = configs.labelled_rows(rows(files), chosen, settings.implied_target)
    held_out = data.companion(Layout.of(data).open(rows([valid]))) if valid else None
    with ConsoleProgress(verbose) as progress, checkpoints.removed_on_success(settings.checkpoint):
        fitted = fit_anywhere(data, settings, held_out, progress)
        save_trained(fitted, output)
    if not is_stream(output):  # The summary would follow the model into /dev/stdout.
        print_summary(fitted, output, time.perf_counter() - started)
