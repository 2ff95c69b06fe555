"""FM and FFM epochs on a million generated rows, beside xLearn and LIBFFM."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
import workload
from common import HERE, WORK, Row, peers_python, run_process, seconds, show
from sklearn.metrics import log_loss

from fieldwise.features.labelled import Labelled
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.data.problem import Problem
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved, Settings

N_EPOCHS = 3
OURS = {
    "fm": Resolved(model="fm", solver="adagrad", n_factors=16, learning_rate=0.02, l2=0.3, linear_l2=30.0, dropout=0.0),
    "ffm": Resolved(
        model="ffm", solver="adagrad", n_factors=4, learning_rate=0.02, l2=0.3, linear_l2=30.0, dropout=0.0
    ),
}
# With its default settings, xLearn's FM learns next to no interactions here.
XLEARN = {
    "fm": {"k": 16, "normalize": False, "lr": 0.02, "lambda": 0.002, "init": 0.1},
    "ffm": {"k": 4, "normalize": True},
}


def files() -> tuple[str, str]:
    return str(workload.write(WORK / "train-1000000.ffm", 1_000_000, 0)), str(
        workload.write(WORK / "test.ffm", 100_000, 1)
    )


def encoded() -> Problem:
    train, test = (Labelled.of(path, None) for path in files())
    return Backend().read(train, test, Settings(), Store())


def our_epochs(problem: Problem, settings: Resolved, n_epochs: int = N_EPOCHS) -> tuple[list[float], list[float]]:
    """Each epoch's seconds and test loss."""
    solver_class = registry.solver_class(settings)
    solver_class(replace(problem, train=problem.valid), settings).epoch(1, QUIET)  # compiles, or loads the kernels
    solver, times, losses = solver_class(problem, settings), [], []
    for number in range(1, n_epochs + 1):
        times.append(seconds(lambda number=number: solver.epoch(number, QUIET)))
        losses.append(solver.validate(problem.valid))
    return times, losses


def xlearn(model: str, threads: int, test: str, **settings: object):
    arguments = model, files()[0], test, json.dumps(XLEARN[model] | {"nthread": threads} | settings)
    return run_process(peers_python(), HERE / "peers/run_xlearn.py", *arguments, threads=threads)


def libffm(threads: int, n_epochs: int):
    script = HERE / "peers/run_libffm.py"
    return run_process(peers_python(), script, *files(), json.dumps({"nr_iters": n_epochs}), threads=threads)


def table_in(output: str, pattern: str) -> np.ndarray:
    return np.array([line.split() for line in re.findall(pattern, output, re.MULTILINE)], float)


def peer_epochs(peer: str, model: str, threads: int) -> tuple[np.ndarray, float]:
    """Each epoch's seconds, and the test loss: LIBFFM's best, or xLearn's last."""
    if peer == "LIBFFM":
        table = table_in(libffm(threads, N_EPOCHS).output, r"^\s*\d+((?:\s+[\d.]+){3})\s*$")
        return np.diff(table[:, 2], prepend=0), table[:, 1].min()
    table = table_in(xlearn(model, threads, files()[1], epoch=N_EPOCHS).output, r"%\s*\]\s+\d+((?:\s+[\d.]+){2})\s*$")
    labels = pl.read_csv(files()[1], has_header=False, separator=" ", columns=[0]).to_series()
    return table[:, 1], log_loss(labels, np.loadtxt(WORK / "xlearn.out"))


def measure() -> Iterator[Row]:
    problem = encoded()
    for model, peer, thread_counts in ("fm", "xLearn", (1, 2)), ("ffm", "LIBFFM", (1, 2)), ("ffm", "xLearn", (2,)):
        for threads in thread_counts:
            settings = replace(OURS[model], n_jobs=threads)
            # Ours runs before and after the peer, so that a machine whose speed drifts favours neither.
            before, losses = our_epochs(problem, settings)
            theirs, their_loss = peer_epochs(peer, model, threads)
            times = before + our_epochs(problem, settings)[0]
            job = f"{model.upper()} k={settings.n_factors}, epoch, {threads} thread{'s' * (threads > 1)}"
            note = f"logloss {min(losses):.4f} against {their_loss:.4f}"
            yield Row(job, np.median(times), peer, np.median(theirs), note=note)
            if threads == 2 and min(losses) <= their_loss:
                n_epochs = int(np.argmax(np.array(losses) <= their_loss)) + 1
                job = f"{model.upper()}, training until the peer's loss, 2 threads"
                yield Row(
                    job,
                    n_epochs * np.median(times),
                    peer,
                    theirs.sum(),
                    note=f"{n_epochs} against {len(theirs)} epochs",
                )


if __name__ == "__main__":
    show(measure())
