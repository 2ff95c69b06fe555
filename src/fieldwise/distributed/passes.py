"""The two passes over a table, made by workers that each read a part of it and keep its encoded rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

from fieldwise.distributed.parts import split_labelled
from fieldwise.distributed.shard import Shard, WorkerLost
from fieldwise.distributed.workers import Workers
from fieldwise.errors import FieldwiseError
from fieldwise.features.encoder import CrossChoice, Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.features.vocabulary import Growth
from fieldwise.tables.chain import Chain
from fieldwise.training.data.dataset import Store
from fieldwise.training.data.passes import Encoded, Learned, Observers, Passes, no_rows
from fieldwise.training.data.scaling import Totals
from fieldwise.training.data.splits import Split
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings

T = TypeVar("T")
_MOST_REPLAYS = 10  # of one step
_MOST_VARIANCE_BETWEEN = 0.01  # the share of the target's variance that may lie between shards, beyond chance


def _are_unlike(shards: list[Totals]) -> bool:
    """As with a file for each label. Such workers pull against each other, and no merge makes up for it."""
    whole = sum(shards, Totals())
    between = whole.squares - sum(shard.squares for shard in shards)
    return between > whole.squares * (_MOST_VARIANCE_BETWEEN + 3 * len(shards) / whole.n_rows)


class ShardedPasses(Passes):
    """The driver's data sets list the workers' pieces, and its store stays empty."""

    def __init__(self, workers: Workers, progress: Progress) -> None:
        super().__init__(progress)
        self.workers = workers
        self._encodings: list[Callable[[], None]] = []  # to repeat for a worker that replaces a lost one
        self._has_just_learnt = False  # The next table to encode is then the one to train on.

    def surviving(self, work: Callable[[], T], resume: Callable[[], None] = lambda: None) -> T:
        """`work`. If a worker was replaced meanwhile, it encodes its rows, and `work` starts again after `resume`."""
        for replay in range(_MOST_REPLAYS + 1):
            try:
                if replay:
                    for encoding in self._encodings:
                        encoding()
                    resume()
                return work()
            except WorkerLost:
                self.progress.note("A worker was lost. Its replacement reads its rows, and the step starts again.")
        raise FieldwiseError(f"Workers were lost {_MOST_REPLAYS + 1} times in one step. Check the cluster's logs.")

    @contextmanager
    def spooling(self, data: Labelled) -> Iterator[Labelled]:
        """Each worker spools its own part."""
        yield data

    def learn(
        self,
        encoder: Encoder,
        data: Labelled,
        observers: Observers,
        settings: Settings,
        default_crosses: CrossChoice | None = None,
        forget_after: int | None = None,
    ) -> Learned:
        workers, parts, n_rows = self.workers, split_labelled(data, self.workers.size), 0

        def observe(growth: Growth, of_pairs: bool) -> None:
            nonlocal n_rows
            self.progress.stage("Counting crosses" if of_pairs else "Reading", n_rows or None)
            watching = [] if of_pairs else observers
            seen = self.surviving(
                lambda: workers.get(
                    workers.each(Shard.observe, workers.share(encoder), watching, growth, of_pairs, per_worker=parts)
                )
            )
            totals: list[Any] = [*(encoder.pairs if of_pairs else encoder.coders), *watching]
            for copies, _ in seen:
                for total, copy in zip(totals, copies, strict=True):
                    total.merge(copy)
            if not (n_rows := sum(count for _, count in seen)):
                raise no_rows(data)

        moved = encoder.learn_by(observe, forget_after, settings.n_threads, default_crosses)
        self._has_just_learnt = True
        return Learned(n_rows, moved)

    def encode(
        self, encoder: Encoder, data: Labelled, target: Target, store: Store, split: Split | None, settings: Settings
    ) -> Encoded:
        def encoded(mixed: bool) -> list[Any]:
            parts = split_labelled(data, self.workers.size, mixed)
            return self._encode_parts(parts, is_training and not mixed, encoder, target, split, settings)

        is_training, self._has_just_learnt = self._has_just_learnt, False
        shards = encoded(mixed=False)
        if is_training and isinstance(data.table, Chain) and _are_unlike([totals for _, _, totals, _ in shards]):
            self.progress.note(
                "The files differ much in their targets, so each worker now takes rows from all of them."
            )
            shards = encoded(mixed=True)
        kept, held, totals, digests = zip(*shards, strict=True)
        store.digest.update(b"".join(digests))
        return Encoded(list(chain(*kept)), list(chain(*held)), sum(totals, Totals()))

    def _encode_parts(self, parts: list[Labelled], were_observed: bool, encoder: Encoder, *arguments: Any) -> list[Any]:
        workers, table = self.workers, len(self._encodings)

        def encoding() -> list[Any]:
            shared = table, were_observed, workers.share(encoder), *arguments
            return workers.get(workers.each(Shard.encode, *shared, per_worker=parts))

        def encoding_again() -> None:
            if encoding() != first:
                raise FieldwiseError(f"{parts[0].table.label} or a file with it changed during the fit. Train again.")

        first = self.surviving(encoding)
        self._encodings.append(encoding_again)
        return first
