"""Limits on input, well above real use. docs/input.md lists them."""

import psutil

from fieldwise.errors import FieldwiseError

MAX_LINE_LENGTH = 2**24
MAX_COLUMNS = 50_000
MAX_FIELDS = 2**16 - 1
MAX_FEATURES = 2**31 - 1
MAX_LIST_LENGTH = 100_000
MAX_FACTORS = 1024


def require_memory(n_bytes: int, what: str, remedy: str) -> None:
    """Refuse, before allocating, what cannot fit in this machine's memory."""
    total = psutil.virtual_memory().total
    if n_bytes > total:
        raise FieldwiseError(
            f"{what} needs {n_bytes:,} bytes ({n_bytes / 1e9:,.1f} GB), "
            f"but this machine has {total / 1e9:,.1f} GB of memory. {remedy}"
        )
