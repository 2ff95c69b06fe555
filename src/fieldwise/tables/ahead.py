"""Work on the batches to come, on other threads, while the one before is in use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fieldwise.limits import thread_count

S = TypeVar("S")
T = TypeVar("T")

_MOST_READERS = 8  # More would only hold memory, while they wait for the one thread that reads from the file.


def reader_count() -> int:
    return min(thread_count(None), _MOST_READERS)


def read_ahead(batches: Iterator[T]) -> Iterator[T]:
    """Yield the same batches, each made on another thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def map_ahead(work: Callable[[S], T], items: Iterable[S], n_threads: int) -> Iterator[T]:
    """Does as `map`, with its errors in the same order, on up to `n_threads` items at once.

    It starts with two, for the readers that want only the first.
    """
    if n_threads == 1:
        yield from map(work, items)
        return
    coming: deque[Future[T]] = deque()
    most = 2
    with ThreadPoolExecutor(n_threads) as pool:
        for future in _submitted(pool, work, items):
            coming.append(future)
            if len(coming) >= most:
                yield coming.popleft().result()
                most = min(2 * most, n_threads + 1)
        while coming:
            yield coming.popleft().result()


def _submitted(pool: ThreadPoolExecutor, work: Callable[[S], T], items: Iterable[S]) -> Iterator[Future[T]]:
    try:
        for item in items:
            yield pool.submit(work, item)
    except Exception as error:
        failed: Future[T] = Future()
        failed.set_exception(error)
        yield failed
