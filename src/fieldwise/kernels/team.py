"""Threads that run one kernel together.

The kernel's work is a series of phases, each cut into the same number of parts. A phase starts when all parts of the
one before are done, which is the barrier. Every thread runs

    for phase in range(n_phases):
        while takes_a_part(team, thread, phase):
            part = part_in_hand(team, thread)
            ...

and so takes the part of its own number, whose data is in its cache, and then any part that no thread has begun. A
thread that is asleep or has lost its core thus holds up nothing but the part that it is in, and none needs waking.
"""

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

# A team is an array of counters: a row for each part and its thread, and a last one for the parts that are done.
_ROW = 16  # int64s: two cache lines
_PHASES_BEGUN, _HAS_A_PART, _PART = 0, 8, 9  # The first has its line to itself, since other threads read it.
_SPINS_BEFORE_HELPING = 2**11  # about a microsecond, within which a running thread begins its own part
_SPINS_BEFORE_SLEEP = 2**19  # longer than the shortest sleep, or threads that woke late would put each other to sleep
_SHORTEST_SLEEP, _LONGEST_SLEEP = 50, 1000  # microseconds

_members = ThreadPoolExecutor(1024, "fieldwise")  # It starts a thread only when none is idle.


@intrinsic
def _load_acquire(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _c, builder, _s, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def _count_up(_: Any, pointer: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "release")

    return types.void(pointer), build


@intrinsic
def _count_up_from(_: Any, pointer: Any, expected: Any) -> Any:
    """Adds 1 if the counter is as `expected`, and tells whether it was."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        following = builder.add(args[1], args[1].type(1))
        return builder.extract_value(builder.cmpxchg(args[0], args[1], following, "acquire", "monotonic"), 1)

    return types.boolean(pointer, types.int64), build


@intrinsic
def _sleep(_: Any, microseconds: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32 = ir.IntType(32)
        name, length = ("Sleep", int32(1)) if sys.platform == "win32" else ("usleep", args[0])  # Sleep counts in ms.
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(int32, [int32]), name), [length])

    return types.void(types.int32), build


@inline
def count_parts(team: np.ndarray) -> int:
    return len(team) - 1


@inline
def part_in_hand(team: np.ndarray, thread: int) -> int:
    return address(team, thread)[_PART]


@inline
def takes_a_part(team: np.ndarray, thread: int, phase: int) -> bool:
    """Ends the part that this thread had, and takes another of that phase. Says no once all of them are done."""
    n_parts, own = count_parts(team), address(team, thread)
    n_done, had_a_part = address(team, n_parts), own[_HAS_A_PART]
    own[_HAS_A_PART], own[_PART] = 1, thread
    if had_a_part:
        _count_up(n_done)
    elif _count_up_from(address(own, _PHASES_BEGUN), phase):
        return True
    spins, sleep = 0, _SHORTEST_SLEEP
    while _load_acquire(n_done) < (phase + 1) * n_parts:
        spins += 1
        if spins == _SPINS_BEFORE_HELPING:
            for distance in range(1, n_parts):
                own[_PART] = (thread + distance) % n_parts
                begun = address(address(team, own[_PART]), _PHASES_BEGUN)
                if _load_acquire(begun) == phase and _count_up_from(begun, phase):
                    return True
        elif spins > _SPINS_BEFORE_SLEEP:
            _sleep(sleep)
            sleep = min(2 * sleep, _LONGEST_SLEEP)
    own[_HAS_A_PART] = 0
    return False


def run_together(work: Callable[[int, np.ndarray], None], n_threads: int) -> None:
    """Calls `work(thread, team)` here and on other threads, with as many parts to a phase as there are threads.

    When it returns here every part is done, so the others are not waited for.
    """
    team = np.zeros((n_threads + 1, _ROW), np.int64)
    others = [_members.submit(work, thread, team) for thread in range(1, n_threads)]
    try:
        work(0, team)
    finally:
        for other in others:
            other.cancel()


def run_each(work: Callable[[Any], T], items: Iterable[Any], n_threads: int) -> list[T]:
    """`work` of each item, in order, on up to `n_threads` threads."""
    items = list(items)
    if n_threads == 1 or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(work, items))
