"""Uses fewer threads while other processes want the cores.

A thread that loses its core in the middle of a part holds up its whole team for some milliseconds, which is a hundred
of the gradient solvers' phases. Results do not depend on the number of threads, so it may follow the clock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, thread_time

_SECONDS_TO_JUDGE = 0.06  # some twenty of a scheduler's time slices
_LEAST_SHARE = 0.75  # of that time in which a thread runs. Short waits are spins, so with a core of its own it is all
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before more threads are tried again


class Crowding:
    def __init__(self) -> None:
        self._limit, self._until, self._pause = 1, 0.0, _FIRST_PAUSE
        self._elapsed = self._running = 0.0

    def usable(self, n_threads: int) -> int:
        return min(n_threads, self._limit) if perf_counter() < self._until else n_threads

    @contextmanager
    def watching(self, n_threads: int) -> Iterator[None]:
        """Wrap it around work that this thread does in a team of `n_threads`, whose parts are of even sizes."""
        started, ran_before = perf_counter(), thread_time()
        yield
        if n_threads == 1:
            return
        now = perf_counter()
        self._elapsed, self._running = self._elapsed + now - started, self._running + thread_time() - ran_before
        if self._elapsed < _SECONDS_TO_JUDGE:
            return
        if self._running < _LEAST_SHARE * self._elapsed:
            self._limit, self._until = n_threads // 2, now + self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
        elif started >= self._until:
            self._pause = _FIRST_PAUSE
        self._elapsed = self._running = 0.0
