"""Polars' threads do not survive a fork, so in a forked child any work that needs them would wait for ever."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from pathlib import Path
from threading import Thread
from typing import ParamSpec, TypeVar

from fieldwise.errors import FieldwiseError

P = ParamSpec("P")
T = TypeVar("T")

_THREAD_NAMES = ("async-executor", "polars-0")
_SECONDS_STALLED = 2.0  # Scoring rows in memory waits for nothing, so a pause this long has no other cause.
_BUSY_SHARE = 0.005  # of a core: less than a process gets on a crowded machine, and more than waiting takes
_MESSAGE = (
    "This process was forked after Polars had started its threads, which a fork leaves behind. "
    "Start it with multiprocessing.get_context('spawn') or with joblib, or fork before any table is read."
)

_had_threads = _has_lost_threads = False


def _before_fork() -> None:
    global _had_threads
    for name in Path("/proc/self/task").glob("*/comm"):  # Only on Linux do Python's own tools fork.
        with suppress(OSError):  # The thread has just ended.
            _had_threads |= name.read_bytes().decode(errors="replace").startswith(_THREAD_NAMES)


def _in_child() -> None:
    global _has_lost_threads
    _has_lost_threads = _had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def has_lost_threads() -> bool:
    return _has_lost_threads


def refuse_after_fork() -> None:
    """Call this before work that always needs Polars' threads, such as reading a file or a target."""
    if _has_lost_threads:
        raise FieldwiseError(_MESSAGE)


def watched_after_fork(work: Callable[P, T]) -> Callable[P, T]:
    """Decorate work that needs Polars' threads only for some rows: after a fork it runs, and fails if it stalls."""

    @wraps(work)
    def watched(*arguments: P.args, **options: P.kwargs) -> T:
        if not _has_lost_threads:
            return work(*arguments, **options)
        return _unless_stalled(lambda: work(*arguments, **options))

    return watched


def _unless_stalled(work: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = Thread(target=run, daemon=True)  # One that is stuck must not keep the process from ending.
    thread.start()
    while True:
        before = time.process_time()
        thread.join(_SECONDS_STALLED)
        if outcome.done():
            return outcome.result()
        if time.process_time() - before < _BUSY_SHARE * _SECONDS_STALLED:
            raise FieldwiseError(_MESSAGE)
