"""The FM and FFM kernels on other shapes of generated rows, and their distance from this machine's memory speed."""

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse
from common import Row, seconds, show

from fieldwise.features.labelled import Labelled
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved

SETTINGS = Resolved(
    solver="adagrad", learning_rate=0.005, l2=0.3, linear_l2=0.3, dropout=0.0, early_stopping=False, n_jobs=1
)


def generated(n_fields: int, per_field: int, n_values: int, n_entries: int = 8_000_000) -> Problem:
    """Each field has `per_field` Zipf draws from `n_values` ids; with one id, a real number."""
    rng, width = np.random.default_rng(0), n_fields * per_field
    n_rows, mass = n_entries // width, np.cumsum(np.arange(1, n_values + 1) ** -1.05)
    ids = np.searchsorted(mass, rng.random((n_rows, width)) * mass[-1]) + np.arange(width) // per_field * n_values
    values = rng.uniform(-1, 1, ids.size) if n_values == 1 else np.full(ids.size, 1 / per_field)
    matrix = scipy.sparse.csr_array((values, ids.ravel(), np.arange(n_rows + 1) * width), (n_rows, n_fields * n_values))
    settings = replace(SETTINGS, fields=np.arange(matrix.shape[1]) // n_values)
    return Backend().read(Labelled.of(matrix, rng.integers(2, size=n_rows)), None, settings, Store())


def bandwidth() -> float:
    """Bytes per second that one thread reads and writes back, in order, far beyond its caches."""
    numbers = np.ones(2**27, np.float32)
    return 2 * numbers.nbytes / min(seconds(lambda: np.add(numbers, 1, out=numbers)) for _ in range(3))


def timed(job: str, problem: Problem, limit: float, **changes: object) -> Iterator[Row]:
    settings = replace(SETTINGS, **changes)
    solver, data = registry.solver(problem, settings), problem.train
    train = min(seconds(lambda number=number: solver.epoch(number, QUIET)) for number in (1, 2, 3))
    scorer = solver.scorer()
    score = min(seconds(lambda: scorer.score(data.whole.rows, settings.n_threads)) for _ in range(2))
    parameter_bytes = 4 * data.n_entries * (solver.n_vectors * solver.k + 4)
    shares = 2 * parameter_bytes / train / limit, parameter_bytes / score / limit
    note = f"moves {shares[0]:.0%} of the memory limit; scores {data.n_rows / score:,.0f} rows/s, at {shares[1]:.0%}"
    yield Row(f"{settings.model.upper()} k={settings.n_factors}, {job}", data.n_rows / train, unit="rows/s", note=note)


def measure() -> Iterator[Row]:
    limit = bandwidth()
    yield Row("The memory limit: one thread's bandwidth", limit / 1e9, unit="GB/s")
    usual = generated(39, 1, 10_000)
    for k in 4, 16, 128:
        yield from timed("39 fields", usual, limit, n_factors=k)
    yield from timed("39 fields", usual, limit, model="ffm", n_factors=4)
    for n_jobs in os.cpu_count(), 4 * os.cpu_count():
        yield from timed(f"39 fields, {n_jobs} threads", usual, limit, n_factors=16, n_jobs=n_jobs)
    shapes = {
        "2 fields": generated(2, 1, 100_000, 2_000_000),
        "200 fields": generated(200, 1, 200, 2_000_000),
        "4 lists of 100": generated(4, 100, 10_000, 4_000_000),
        "50 real numbers": generated(50, 1, 1, 4_000_000),
    }
    for name, problem in shapes.items():
        yield from timed(name, problem, limit, n_factors=16)
        yield from timed(name, problem, limit, model="ffm", n_factors=4)


if __name__ == "__main__":
    show(measure())
