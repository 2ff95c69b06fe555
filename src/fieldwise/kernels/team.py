"""Threads that run one kernel together and wait for each other at barriers inside it."""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fieldwise.kernels.jit import inline
from fieldwise.kernels.simd import address

T = TypeVar("T")

_SPINS_BEFORE_YIELD = 2000  # about a microsecond, within which a running thread arrives
_LINE = 16  # int64 counters two cache lines apart


@intrinsic
def _load_acquire(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _c, builder, _s, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _store_release(_: Any, pointer: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(pointer, types.int64), build


@intrinsic
def _yield_core(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    return types.void(), build


@inline
def barrier(arrivals: np.ndarray, thread: int, number: int) -> None:
    """Wait until every thread has reached the barrier of that `number`, which counts up from 1."""
    _store_release(address(arrivals, thread), number)
    for other in range(len(arrivals)):
        spins = 0
        while _load_acquire(address(arrivals, other)) < number:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                _yield_core()


def run_together(work: Callable[[int, np.ndarray], None], n_threads: int) -> None:
    """Call `work(thread, arrivals)` on every thread at once, with a fresh barrier."""
    arrivals = np.zeros((n_threads, _LINE), np.int64)
    if n_threads == 1:
        work(0, arrivals)
        return

    def release(thread: int) -> None:
        arrivals[thread] = np.iinfo(np.int64).max

    def member(thread: int) -> None:
        try:
            work(thread, arrivals)
        finally:
            release(thread)

    with ThreadPoolExecutor(n_threads) as pool:
        futures: list[Any] = []
        try:
            futures.extend(pool.submit(member, thread) for thread in range(n_threads))
        finally:  # After Ctrl-C here, the started threads must not wait for the others.
            for thread in range(len(futures), n_threads):
                release(thread)
        for future in futures:
            future.result()


def run_each(work: Callable[[Any], T], items: Iterable[Any], n_threads: int) -> list[T]:
    """`work` of each item, in order, on up to `n_threads` threads."""
    items = list(items)
    if n_threads == 1 or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(work, items))
