"""On a first run, other processes compile the kernels that a search needs later, while this one compiles the first.

Numba compiles on one thread. The processes share only the cache of kernels, and nothing waits for them: a kernel that
is not there in time is compiled here too.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core import event

from fieldwise.features.labelled import Labelled
from fieldwise.kernels.cache import writable_folder
from fieldwise.kernels.jit import is_of_a_kernel
from fieldwise.training import registry
from fieldwise.training.settings import AUTO, Settings

_MOST_PROCESSES = 3  # Each takes some 300 MB, and compiles the kernels' shared helpers for itself.
_MOST_COLUMNS = 40  # Wider rows take the same kernels, as sparse ones mostly do.
_CHAIN_FACTORS = 8, 16, 32, 64


def later_fits(given: Settings) -> list[dict[str, Any]]:
    """Gives the settings whose kernels a search needs after those of the linear model, in that order."""
    solver_class = registry.solver_class(given)
    if given.task == "ranking" or not solver_class.has_quick_trials:
        return []
    grid = solver_class.grids(given).get("n_factors")
    if grid is None:
        return []
    if given.model != "fm":
        return [{"model": given.model, "n_factors": n_factors} for n_factors in grid.values]
    fits: list[dict[str, Any]] = [{"n_factors": k} for k in grid.values[1:]]  # The linear model runs on the first.
    if given.solver == AUTO:
        fits += [{"solver": "gibbs", "n_factors": k} for k in _CHAIN_FACTORS]
    return fits


class _Helpers(event.Listener):
    """Starts the processes when this one first has to compile a kernel."""

    def __init__(self, given: Settings, n_columns: int) -> None:
        self.given, self.n_columns = given, n_columns
        self.has_started = False
        self.processes: list[subprocess.Popen[bytes]] = []

    def on_start(self, started: event.Event) -> None:
        if self.has_started or not is_of_a_kernel(started):
            return
        self.has_started, fits = True, later_fits(self.given)
        n_processes = min(self.given.n_threads - 1, _MOST_PROCESSES, len(fits))
        # In a frozen program or an embedded Python, the executable is the program itself.
        if not (n_processes and Path(sys.executable or "").name.lower().startswith("python") and writable_folder()):
            return
        silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        for first in range(n_processes):
            job = json.dumps([self.n_columns, fits[first::n_processes]])
            with suppress(OSError):
                command = sys.executable, "-P", "-m", "fieldwise.training.rehearsal", job
                self.processes.append(subprocess.Popen(command, **silent))

    def on_end(self, ended: event.Event) -> None:
        pass


@contextmanager
def compiling_ahead(given: Settings, data: Labelled) -> Iterator[None]:
    n_columns = _MOST_COLUMNS if data.table.is_sparse else len(data.table.names) - len(data.columns)
    helpers = _Helpers(given, min(max(n_columns, 1), _MOST_COLUMNS))
    try:
        with event.install_listener("numba:compile", helpers):
            yield
    finally:
        for process in helpers.processes:
            process.kill()
            process.wait()
