"""The decorators every kernel is compiled with."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import event

from fieldwise.kernels.cache import KernelCache
from fieldwise.kernels.compiler import HelperCompiler, KernelCompiler

Compiled = Callable[..., Any]
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def is_of_a_kernel(compiling: event.Event) -> bool:
    """Tells our compiling from that of the user's own functions, or of Numba's."""
    return compiling.data["dispatcher"].py_func.__module__.startswith("fieldwise.")


class _FirstCompile(event.Listener):
    """Says, once, why a first run is slow."""

    has_spoken = False

    def on_start(self, started: event.Event) -> None:
        if not self.has_spoken and is_of_a_kernel(started):
            self.has_spoken = True
            logging.getLogger("fieldwise").warning("Compiling kernels for this machine. Later runs reuse them.")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _FirstCompile())


def kernel(function: Compiled) -> Compiled:
    """Compiles a function that is called from Python. It cannot allocate, and so counts no references."""
    compiled = numba.njit(nogil=True, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    compiled._compilation_chain_init_hook = lambda: (
        None
    )  # It loads other packages' extensions, as compiling does anyway.
    with suppress(OSError):  # With no source to tell a stale cache by, compile once per process.
        compiled._cache = KernelCache(function)
    return compiled


def inline(function: Compiled) -> Compiled:
    """A helper that is compiled into the kernels that call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, pipeline_class=HelperCompiler, **_OPTIONS)(function)
