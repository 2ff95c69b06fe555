"""The decorators every kernel is compiled with."""

import inspect
import logging
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import xxhash
from numba.core import event

Compiled = Callable[..., Any]
_KERNEL_IMPORT = re.compile(r"^from (fieldwise\.kernels[\w.]*) import (.*)", re.MULTILINE)


class _FirstCompile(event.Listener):
    """Says, once, why a first run is slow."""

    has_spoken = False

    def on_start(self, started: event.Event) -> None:
        if not self.has_spoken and started.data["dispatcher"].py_func.__module__.startswith("fieldwise."):
            self.has_spoken = True
            logging.getLogger("fieldwise").warning("Compiling kernels for this machine. Later runs reuse them.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _FirstCompile())


@cache
def _sources_digest(module: str) -> bytes:
    """A digest of the module's source, and of every kernel module that it imports from."""
    source = inspect.getsource(sys.modules[module])
    digest = xxhash.xxh3_128(source.encode())
    for origin, names in _KERNEL_IMPORT.findall(source):
        for imported in (origin, *(f"{origin}.{name}" for name in names.split(", "))):
            if imported in sys.modules:
                digest.update(_sources_digest(imported))
    return digest.digest()


def _ignoring_a_full_disk(save: Callable[..., None]) -> Callable[..., None]:
    """A kernel that cannot be cached still runs."""

    def save_if_possible(*arguments: Any) -> None:
        with suppress(OSError):
            save(*arguments)

    return save_if_possible


def kernel(function: Compiled) -> Compiled:
    """Compiles a function that is called from Python. It cannot allocate, and so counts no references."""
    options = {"nogil": True, "error_model": "numpy", "_nrt": False}
    try:
        compiled = numba.njit(cache=True, **options)(function)
        # Numba stamps a cache with the kernel's own file, and so would miss a change in a helper from another.
        compiled._cache._cache_file._source_stamp = _sources_digest(function.__module__)
        compiled._cache.save_overload = _ignoring_a_full_disk(compiled._cache.save_overload)
    except (RuntimeError, OSError):  # With no writable cache folder or no source, compile once per process.
        return numba.njit(**options)(function)
    return compiled


def inline(function: Compiled) -> Compiled:
    """A helper that is compiled into the kernels that call it."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(forceinline=True, error_model="numpy", **options)(function)
