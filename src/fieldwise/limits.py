"""Limits on input, which docs/input.md lists, and on the memory and threads that this process may use."""

from numbers import Integral

import polars as pl
import psutil

from fieldwise.errors import FieldwiseError

MAX_FIELDS = 2**16 - 1  # Fields are numbered in uint16,
MAX_FEATURES = 2**31 - 1  # and features in int32.
# These lie well above real use. They turn a wrong file or a slip of the finger into a message, not a long wait.
MAX_LINE_LENGTH = 2**24
MAX_COLUMNS = 50_000
MAX_LIST_LENGTH = 100_000
MAX_FACTORS = 1024


def thread_count(n_jobs: int | None) -> int:
    """Resolve `n_jobs`: None and −1 mean every core that this process may use, −2 all but one, and so on."""
    if n_jobs is None:
        n_jobs = -1
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise FieldwiseError(f"n_jobs (--threads) must be a number of threads, or -1 for all; got {n_jobs!r}.")
    if n_jobs > 0:
        return int(n_jobs)
    return max(pl.thread_pool_size() + 1 + int(n_jobs), 1)


def require_memory(n_bytes: int, what: str, remedy: str) -> None:
    """Refuse, before allocating, what cannot fit in this machine's memory."""
    total = psutil.virtual_memory().total
    if n_bytes > total:
        raise FieldwiseError(
            f"{what} needs {n_bytes:,} bytes ({n_bytes / 1e9:,.1f} GB), "
            f"but this machine has {total / 1e9:,.1f} GB of memory. {remedy}"
        )
