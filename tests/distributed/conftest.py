import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import QUICK

from fieldwise.distributed.sgd.solver import MergingBackend
from fieldwise.distributed.shard import Shard, WorkerLost
from fieldwise.distributed.workers import Workers
from fieldwise.features.labelled import Labelled
from fieldwise.training.fit import fit
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Settings


def sent(value):
    """As Ray delivers it: a copy whose arrays are read-only."""
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


class Remote(Workers):
    """Shares no memory with its shards. `lose` is asked before each call whether to replace the worker."""

    def __init__(self, size, lose=lambda worker, method: False, n_threads=1):
        super().__init__(size, n_threads)
        self.lose = lose

    def call(self, worker, method, *arguments):
        if self.lose(worker, method.__name__):
            self.shards[worker] = Shard(worker, self.size, 1)
        if lost := [value for value in arguments if isinstance(value, WorkerLost)]:
            return lost[0]
        try:
            return sent(super().call(worker, method, *sent(arguments)))
        except WorkerLost as error:  # The other workers go on, as on Ray.
            return error

    def scatter(self, worker, method):
        values = super().scatter(worker, method)
        return [values] * self.size if isinstance(values, WorkerLost) else values

    def get(self, handles):
        for value in handles:
            if isinstance(value, WorkerLost):
                raise value
        return handles


@pytest.fixture(scope="session")
def remote():
    return Remote


@pytest.fixture(scope="session")
def fit_on():
    """Fits with these workers, or a number of simulated ones, or for 0 in the ordinary way."""

    def call(workers, data, y="clicked", valid=None, progress=QUIET, weight=None, **settings):
        workers = Remote(workers) if isinstance(workers, int) and workers else workers
        data = Labelled.of(data, y, weight)
        settings = Settings(**QUICK | {"workers": workers.size if workers else None} | settings)
        backend = MergingBackend(workers, progress) if workers else None
        return fit(data, settings, None if valid is None else data.companion(valid), progress, backend=backend)

    return call


@pytest.fixture(scope="session")
def isolated():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "isolated.py")))
