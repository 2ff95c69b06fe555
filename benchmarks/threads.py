"""Two threads beside two busy processes; and how evenly 4, 8 and 16 threads would share an epoch, which is counted."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import epochs
import numpy as np
import psutil
import scipy.sparse
import workload
from common import Row, seconds, show

from fieldwise.features.labelled import Labelled
from fieldwise.kernels.sgd.owners import FEATURES_PER_LINE
from fieldwise.rows import ranges
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.sgd.solver import Call, GradientSolver

FIELDS = {39: np.arange(39), 8: np.arange(3, 39, 5)}  # of the workload
N_ROWS = 1_000_000


def encoded(fields: np.ndarray) -> Problem:
    ids, labels = workload.generate(N_ROWS, 0)
    entries = np.ones(N_ROWS * len(fields), np.float32), ids[:, fields].ravel(), np.arange(N_ROWS + 1) * len(fields)
    matrix = scipy.sparse.csr_array(entries, (N_ROWS, workload.SIZES.sum()))
    settings = Resolved(fields=np.repeat(np.arange(len(workload.SIZES)), workload.SIZES), early_stopping=False)
    return Backend().read(Labelled.of(matrix, labels), None, settings, Store())


@contextmanager
def two_busy_cores() -> Iterator[None]:
    """Confines this process to two cores, and starts two more there that never wait."""
    process, cores = psutil.Process(), psutil.Process().cpu_affinity()
    process.cpu_affinity(cores[:2])
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        yield
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
        process.cpu_affinity(cores)


def beside_busy_processes(name: str, problem: Problem, settings: Resolved, n_epochs: int) -> Row:
    def fit(n_threads: int) -> None:
        solver = registry.solver(problem, replace(settings, n_jobs=n_threads))
        for number in range(1, n_epochs + 1):
            solver.epoch(number, QUIET)

    fit(2)  # loads the kernels
    with two_busy_cores():
        one, two, two_again, one_again = (seconds(lambda n=n: fit(n)) for n in (1, 2, 2, 1))
    job = f"{name}, {n_epochs} epoch{'s' * (n_epochs > 1)} on 2 threads, beside 2 busy processes"
    return Row(job, (two + two_again) / 2, "1 thread there", (one + one_again) / 2)


def work_by_phase(solver: GradientSolver, call: Call) -> list[np.ndarray]:
    """Gives the floats of parameters that each part reads or steps, as an array (batches, parts) for each phase."""
    rows, n_parts, block = call.rows, call.n_parts, solver.n_vectors * solver.k + 4
    n_rows = np.diff(rows.starts).reshape(-1, n_parts)
    in_batch = n_rows.sum(1, keepdims=True)
    if solver.is_field_aware and solver.has_tiles(call):
        tiles, starts = solver.tiles(n_parts)
        squares = [(1 + (part[:, 0] != part[:, 1])).sum() for part in np.split(tiles, starts[1:-1])]
        slots = np.diff(np.arange(n_parts + 1) * solver.n_groups // n_parts) * solver.side
        by_tile = 2 * in_batch * np.array(squares) * solver.side**2 * solver.k  # to step and to score
        return [n_rows * solver.width * 4, in_batch * slots * 4, by_tile]
    if not solver.is_field_aware and solver.has_whole_groups(call):
        entries = np.diff(call.facts[rows.order][:, :: (len(solver.bounds) - 1) // n_parts])
        return [2 * block * np.add.reduceat(entries, rows.starts[:-1:n_parts]), n_rows * solver.k * len(solver.bounds)]
    lengths = np.diff(call.offsets)[rows.order]
    owners = solver.ownership.owners(n_parts)[
        rows.features[ranges(call.offsets[rows.order], lengths)] // FEATURES_PER_LINE
    ]
    batches = np.repeat(np.repeat(np.arange(len(n_rows)), in_batch.ravel()), lengths)
    stepped = np.bincount(batches * n_parts + owners, minlength=n_rows.size).reshape(n_rows.shape)
    return [block * n_rows * solver.width, block * stepped]


def counted(name: str, problem: Problem, settings: Resolved, n_threads: int) -> Row:
    """Counts over the second epoch, and the first, which starts on fewer threads. One thread does all the parts."""
    solver, counts = registry.solver(problem, replace(settings, n_jobs=n_threads)), []

    def run_alone(call: Call) -> None:
        for work in work_by_phase(solver, call):
            counts[-1] += work.max(1).sum(), work.sum(), len(work) * (call.n_parts > 1)
        with solver.ownership.under_aliases(solver._whole_tables):
            solver._work(call)(0, np.zeros((call.n_parts + 1, 16), np.int64))

    solver._run = run_alone
    for number in 1, 2:
        counts.append(np.zeros(3))
        solver.epoch(number, QUIET)
    first, second = (longest / total * n_threads for longest, total, _ in counts)
    note = f"{first:.2f} in the first epoch; {counts[-1][2] * 1e6 / N_ROWS:,.0f} barriers in a million rows"
    return Row(f"{name}, {n_threads} threads: the longest share", second, unit="× even", note=note)


def measure(parts: tuple[str, ...] = ("busy", "counted")) -> Iterator[Row]:
    for n_fields, fields in FIELDS.items():
        problem = encoded(fields)
        for model, settings in epochs.OURS.items():
            name = f"{model.upper()} k={settings.n_factors}, {n_fields} fields"
            if "busy" in parts:
                yield beside_busy_processes(name, problem, settings, 1 if (model, n_fields) == ("ffm", 39) else 4)
            for n_threads in (4, 8, 16) if "counted" in parts else ():
                yield counted(name, problem, settings, n_threads)


if __name__ == "__main__":
    show(measure(*[tuple(sys.argv[1:])] * (len(sys.argv) > 1)))
