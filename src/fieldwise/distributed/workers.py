"""The workers, as the driver sees them."""

from collections.abc import Callable, Sequence
from typing import Any

from fieldwise.distributed.shard import Shard

Handle = Any  # a result that may not be ready. As an argument, it goes from worker to worker and not by the driver.
Method = Callable[..., Any]  # of a Shard


class Workers:
    """Shards that take turns in this process, which gives the same bits as on Ray. Here a handle is its value."""

    def __init__(self, size: int, n_threads: int = 1) -> None:
        self.size = size
        self.shards = [Shard(worker, size, n_threads) for worker in range(size)]

    def call(self, worker: int, method: Method, *arguments: Any) -> Handle:
        """Each worker does its calls in order."""
        return method(self.shards[worker], *arguments)

    def scatter(self, worker: int, method: Method) -> list[Handle]:
        """Call a method that returns a value for each worker."""
        return self.call(worker, method)

    def share(self, value: Any) -> Handle:
        """Send a large argument once, for many calls."""
        return value

    def get(self, handles: list[Handle]) -> list[Any]:
        """Wait for the values, whose arrays may be read-only. Raises what their calls raised."""
        return handles

    def each(self, method: Method, *arguments: Any, per_worker: Sequence[Any] | None = None) -> list[Handle]:
        """Call every worker, with its item of `per_worker` before the other arguments."""
        firsts = [()] * self.size if per_worker is None else [(item,) for item in per_worker]
        return [self.call(worker, method, *first, *arguments) for worker, first in enumerate(firsts)]
