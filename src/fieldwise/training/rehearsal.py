"""The program that compiling.py starts. It fills the cache of kernels by training on a few made-up rows."""

import json
import sys
from typing import Any

import numpy as np

from fieldwise.features.labelled import Labelled
from fieldwise.training import registry
from fieldwise.training.backend import Backend
from fieldwise.training.data.dataset import Store
from fieldwise.training.loop import Run
from fieldwise.training.settings import Settings

_N_ROWS = 64


def rehearse(n_columns: int, fits: list[dict[str, Any]]) -> None:
    rng = np.random.default_rng(0)
    rows = Labelled.of(rng.normal(size=(_N_ROWS, n_columns)), rng.normal(size=_N_ROWS))
    given = Settings(task="regression", learning_rate=0.01, l2=1.0, n_factors=0, n_jobs=1)
    problem = Backend().read(rows, rows, given, Store())
    for values in fits:
        settings = registry.resolved(problem, Settings(n_jobs=1, **values))
        Run(registry.solver(problem, settings), stops_early=False).step()


if __name__ == "__main__":
    rehearse(*json.loads(sys.argv[1]))
