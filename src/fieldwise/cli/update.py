"""fieldwise update."""

import time
from contextlib import nullcontext
from pathlib import Path

from fieldwise.cli.options import DEFAULT_READING, NO_ROLES, Output, Reading, Roles, Threads, Verbose, check_output
from fieldwise.cli.saving import save_trained
from fieldwise.console import ConsoleProgress
from fieldwise.files import exclusive, is_same_file
from fieldwise.models.model import Model
from fieldwise.models.origin import Origin
from fieldwise.training import fit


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
    epochs: int = 1,
    learning_rate: float | None = None,
    forget_after: int | None = None,
    verbose: Verbose = False,
    threads: Threads = None,
    reading: Reading = DEFAULT_READING,
) -> None:
    """Go on training a saved model with new rows. New ids get features of their own.

    Parameters
    ----------
    model
        A model file.
    files
        The new rows.
    output
        The model file to write. It may be MODEL itself; such updates wait for each other.
    target
        The column to predict; by default as in training.
    weight
        A column of row weights; by default as in training.
    trials
        A column such as impressions; by default as in training.
    epochs
        Passes over the new rows; by default 1.
    learning_rate
        The step size; by default as in training.
    forget_after
        Drop the ids that this many updates in a row, this one included, have not had.
    """
    started = time.perf_counter()
    check_output(output, files)
    progress, waiting = ConsoleProgress(verbose), f"Waiting for another update of {model} to end."
    turn = (
        exclusive(model.expanduser(), lambda: progress.note(waiting)) if is_same_file(model, output) else nullcontext()
    )
    with progress, turn:
        origin, old = Origin.of(model), Model.load(model)
        data = old.labelled(reading.files(files), target, weight or old.target.weight, trials, **vars(roles))
        new = fit.update(
            old, data, forget_after, progress, max_epochs=epochs, learning_rate=learning_rate, n_jobs=threads
        )
        save_trained(new, output, origin)
        progress.note(
            f"Learnt from {new.summary['n_rows'] - old.summary['n_rows']:,} rows: "
            f"{old.encoder.n_features:,} features became {new.encoder.n_features:,}. "
            f"Saved to {output}, in {time.perf_counter() - started:.1f} s."
        )
