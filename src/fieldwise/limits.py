"""Limits on input, which docs/reference/input.md lists, and on the memory and threads that this process may use."""

import os
import sys
from numbers import Integral
from pathlib import Path

import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.forks import has_lost_threads

MAX_CROSS_ORDER = 4  # fields in one cross; the combinations of more are hardly ever seen twice
MAX_CLASSES = 1000  # A target with more values is most likely an id or a quantity.
MAX_QUERY_ROWS = 10_000  # All rows of a query are scored before any of them steps.
MAX_FIELDS = 2**16 - 1  # Fields are numbered in uint16,
MAX_FEATURES = 2**31 - 1  # and features in int32.
# These lie well above real use. They turn a wrong file or a slip of the finger into a message, not a long wait.
MAX_LINE_LENGTH = 2**24
MAX_COLUMNS = 50_000
MAX_LIST_LENGTH = 100_000
MAX_FACTORS = 1024

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None and −1 mean every core that this process may use, −2 all but one, and so on."""
    if n_jobs is None:
        n_jobs = _jobs_set_by_joblib() or -1
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise FieldwiseError(f"n_jobs (--threads) must be a number of threads, or -1 for all; got {n_jobs!r}.")
    if has_lost_threads():  # A pool whose thread waits for Polars would keep the process from ending.
        return 1
    if n_jobs > 0:
        return int(n_jobs)
    return max(_usable_cores() + 1 + int(n_jobs), 1)


def _jobs_set_by_joblib() -> int | None:
    """Give the n_jobs of an enclosing `joblib.parallel_config`, which is what None means in scikit-learn."""
    return sys.modules["joblib"].parallel.get_active_backend()[1] if "joblib" in sys.modules else None


def _usable_cores() -> int:
    """Polars knows the CPU affinity and a container's quota. Schedulers and joblib's workers set OMP_NUM_THREADS."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    n_cores = pl.thread_pool_size()
    return min(n_cores, int(outermost) or n_cores) if outermost.isdecimal() else n_cores


def require_memory(n_bytes: int, what: str, remedy: str) -> None:
    """Refuse, before allocating, what cannot fit in the memory of this machine or container."""
    physical = physical_memory()
    total = min([physical, *_cgroup_limits()])
    if n_bytes > total:
        raise FieldwiseError(
            f"{what} needs {n_bytes:,} bytes ({n_bytes / 1e9:,.1f} GB), "
            f"but this {'machine' if total == physical else 'container'} has {total / 1e9:,.1f} GB of memory. {remedy}"
        )


def physical_memory() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_limits() -> list[int]:
    """List the memory limits of this process's control groups and of all above them, in version 1 or 2."""
    files = {_CGROUPS / "memory.max", _CGROUPS / "memory/memory.limit_in_bytes"}  # as seen from within a container
    for line in _text_of(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            if not controllers:
                files.add(_CGROUPS / folder / "memory.max")
            elif "memory" in controllers.split(","):
                files.add(_CGROUPS / "memory" / folder / "memory.limit_in_bytes")
    return [int(text) for text in map(_text_of, files) if text.isdecimal()]  # "max" stands for no limit.


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # There are no control groups here, or they are hidden.
        return ""
