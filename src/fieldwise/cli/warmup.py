"""fieldwise warmup."""

import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fieldwise.checks import check_number
from fieldwise.cli import rehearsals
from fieldwise.cli.options import Threads
from fieldwise.errors import FieldwiseError, printable
from fieldwise.kernels import cache
from fieldwise.kernels.team import run_each
from fieldwise.limits import MAX_FACTORS, thread_count
from fieldwise.models.model import Model

_SEARCHED_FACTORS = [4, 8, 16, 32, 64]


def run(
    models: list[Path] | None = None,
    /,
    *,
    factors: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    portable: bool = False,
    threads: Threads = None,
) -> None:
    """Compile kernels now, as when an image is built, so that later commands and programs start at once.

    Parameters
    ----------
    models
        Model files. Only what scores and serves them is compiled. By default it is what trains and scores any model.
    factors
        The numbers of factors to compile training for; by default all that the search may try.
    portable
        Compile for other machines too: on x86-64 for any CPU with AVX2, and on Arm for any. By default the kernels
        suit this machine's CPU, and another compiles them again.
    """
    if models and factors:
        raise FieldwiseError("A model file has its own number of factors. Remove --factors, or the files.")
    for n_factors in factors or ():
        check_number("--factors", n_factors, 0, MAX_FACTORS, whole=True)
    for path in models or ():
        Model.load(path)
    if (folder := cache.writable_folder()) is None:
        raise FieldwiseError(f"Cannot write kernels in {cache.folders()[0]}. Set NUMBA_CACHE_DIR to another folder.")

    started = time.perf_counter()
    variables = os.environ | ({"NUMBA_CPU_NAME": cache.PORTABLE_CPU, "NUMBA_CPU_FEATURES": ""} if portable else {})
    if variables.get("NUMBA_CACHE_DIR"):  # The jobs work in another folder.
        variables["NUMBA_CACHE_DIR"] = str(folder.parent)
    jobs = _jobs(models, factors or _SEARCHED_FACTORS)
    run_each(lambda job: _rehearse(job, variables), jobs, thread_count(threads))
    cpu = f"any {cache.PORTABLE_CPU} CPU" if portable else "this CPU"
    print(printable(f"The kernels for {cpu} are in {folder}, after {time.perf_counter() - started:.0f} s."))


def _jobs(models: list[Path] | None, factors: list[int]) -> list[list[Any]]:
    """Lists the calls to make, each as the name of a function in `rehearsals` and its arguments."""
    if models:
        return [["serve", *(str(path.expanduser().resolve()) for path in models)], ["read"]]
    jobs: list[list[Any]] = [["train", name, factors] for name in rehearsals.FITS]
    return [*jobs, ["read"], ["recommend"], ["search"], *([["train_deep"]] if find_spec("torch") else [])]


def _rehearse(job: list[Any], variables: dict[str, str]) -> None:
    """Numba compiles on one thread, and for the CPU that was named at its import, so each job has its own process."""
    command = [sys.executable, "-P", "-m", rehearsals.__name__, json.dumps(job)]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        last_line = ended.stderr.strip().rpartition("\n")[2] or f"exit status {ended.returncode}"
        raise FieldwiseError(f"Compiling failed in the job {job[0]!r}: {last_line}")
