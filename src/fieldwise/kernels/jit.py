"""The decorators every kernel is compiled with."""

import logging
from collections.abc import Callable
from typing import Any

import numba
from numba.core import event

Compiled = Callable[..., Any]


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


def _cached(function: Compiled, **options: Any) -> Compiled:
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no writable cache folder: compile once per process.
        return numba.njit(**options)(function)


def kernel(function: Compiled) -> Compiled:
    """A function called from Python. It cannot allocate, and so counts no references."""
    return _cached(function, _nrt=False)


def inline(function: Compiled) -> Compiled:
    """A helper that is compiled into the kernels that call it."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(forceinline=True, error_model="numpy", **options)(function)
