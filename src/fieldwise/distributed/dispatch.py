"""Fit on this machine, or on Ray where the settings ask for workers. Importing this does not import Ray."""

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.training import fit, registry
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Settings
from fieldwise.training.settings.groups import MOST_WORKERS


def check_workers(workers: int | None, ray_address: str | None) -> None:
    if workers is not None:
        check_number("workers", workers, 1, MOST_WORKERS, whole=True)
    elif ray_address is not None:
        raise FieldwiseError("ray_address (--ray-address) needs a number of workers. Give --workers too.")


def names_a_gpu(settings: Settings) -> bool:
    """Workers take GPUs only when told to, since the driver cannot try those of other machines."""
    return str(settings.device) not in (AUTO, "cpu")


def fit_anywhere(data: Labelled, settings: Settings, valid: Labelled | None, progress: Progress) -> Model:
    check_workers(settings.workers, settings.ray_address)
    if (n_workers := settings.workers) is None:
        return fit.fit(data, settings, valid, progress)
    parallelism = registry.solver_class(fit.checked(settings)).parallelism
    if parallelism is None:
        raise FieldwiseError(
            f"The {settings.solver} solver needs all rows on one machine. Remove --workers, or choose adagrad."
        )
    if progress.callbacks and parallelism != "merging":
        raise FieldwiseError("A deep model's epochs run on the workers, where no callback is. Remove one or the other.")
    from fieldwise.distributed import cluster

    progress.stage("Starting Ray")
    with cluster.connected(settings.ray_address, n_workers, settings.n_jobs):
        n_threads = cluster.threads_each(n_workers, settings.n_jobs, progress.note, names_a_gpu(settings))
        progress.note(f"Workers: {n_workers}, with {n_threads} thread{'s' * (n_threads > 1)} each.")
        if parallelism == "merging":
            from fieldwise.distributed.sgd.actors import fit_on_workers
        else:
            from fieldwise.distributed.deep.ray_train import fit_on_workers
        return fit_on_workers(data, settings, valid, progress, n_workers, n_threads)
