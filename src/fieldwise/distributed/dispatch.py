"""Fit on this machine, or on Ray where the settings ask for workers. Importing this does not import Ray."""

from pathlib import Path
from typing import Any

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.labelled import Labelled
from fieldwise.files import check_writable
from fieldwise.models.model import Model
from fieldwise.training import fit, registry
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, FACTORIZATIONS, GRADIENT_SOLVERS, Settings, check_number

MOST_WORKERS = 256  # each round has a message for every pair of them


def check_workers(workers: int | None, ray_address: str | None) -> None:
    if workers is not None:
        check_number("workers", workers, 1, MOST_WORKERS, whole=True, optional=False)
    elif ray_address is not None:
        raise FieldwiseError("ray_address (--ray-address) needs a number of workers. Give --workers too.")


def _check(settings: Settings) -> None:
    """What can be refused before Ray is started."""
    registry.checked(settings)
    if settings.checkpoint is not None:
        check_writable(Path(settings.checkpoint))
    if settings.model in FACTORIZATIONS and settings.solver not in (AUTO, *GRADIENT_SOLVERS):
        raise FieldwiseError(
            f"The {settings.solver} solver needs all rows on one machine. "
            f"Remove --workers, or choose one of {listed(list(GRADIENT_SOLVERS))}."
        )


def fit_anywhere(
    data: Labelled, settings: Settings, valid: Labelled | None, progress: Progress, positive: Any = None
) -> Model:
    check_workers(settings.workers, settings.ray_address)
    if (n_workers := settings.workers) is None:
        return fit.fit(data, settings, valid, progress, positive=positive)
    _check(settings)

    from fieldwise.distributed import cluster

    progress.stage("Starting Ray")
    with cluster.connected(settings.ray_address, n_workers, settings.n_jobs):
        n_threads = cluster.threads_each(n_workers, settings.n_jobs, progress.note)
        progress.note(f"Workers: {n_workers}, with {n_threads} thread{'s' * (n_threads > 1)} each.")
        if settings.model in FACTORIZATIONS:
            from fieldwise.distributed.actors import fit_on_workers
        else:
            from fieldwise.distributed.ray_train import fit_on_workers
        return fit_on_workers(data, settings, valid, progress, positive, n_workers, n_threads)
