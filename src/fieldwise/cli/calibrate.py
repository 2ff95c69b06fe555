"""fieldwise calibrate."""

from pathlib import Path

from fieldwise.cli.options import DEFAULT_READING, NO_ROLES, Output, Reading, Roles, Threads, check_output
from fieldwise.cli.saving import save_trained
from fieldwise.cli.summary import print_saved
from fieldwise.explain.summary import release_lines
from fieldwise.files import exclusive
from fieldwise.limits import thread_count
from fieldwise.models.model import Model
from fieldwise.models.origin import Origin
from fieldwise.release.calibration import calibrated, check_can_calibrate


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
    """Correct a model's predictions to suit fresh rows, without changing their order.

    Parameters
    ----------
    model
        A model file.
    files
        Rows with their target, like those to come, which the model was not trained on.
    output
        The model file to write. It may be MODEL itself.
    target
        The target column; by default as in training.
    weight
        A column of row weights.
    trials
        A column such as impressions; by default as in training.
    """
    check_output(output, files)
    origin, old = Origin.of(model), Model.load(model)
    check_can_calibrate(old)
    new = calibrated(
        old, old.labelled(reading.files(files), target, weight, trials, **vars(roles)), thread_count(threads)
    )
    with exclusive(output.expanduser()):
        save_trained(new, output, origin)
    print_saved(release_lines(new), output)
