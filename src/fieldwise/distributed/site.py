"""The steps of a fit that need rows, done by the workers that hold them. The driver only adds up their results."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from fieldwise.distributed.crew import Crew
from fieldwise.distributed.parts import split_labelled
from fieldwise.distributed.shard import Counted, Holding, Observers, PlacedPiece, Shard, WorkerLost, mean_loss
from fieldwise.errors import FieldwiseError
from fieldwise.features.encoder import CrossChoice, Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.features.vocabulary import Growth
from fieldwise.models.model import Model
from fieldwise.rows import Rows, end_to_end
from fieldwise.tables.sources import Chain
from fieldwise.training.data.dataset import Dataset, Piece, Store
from fieldwise.training.data.problem import Problem, Totals
from fieldwise.training.data.splits import Split
from fieldwise.training.fit import Site
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings
from fieldwise.training.tuning import search

T = TypeVar("T")

_MOST_REPLAYS = 10  # of one step
_ENTRIES_TO_TUNE_ON = 2**25
_MOST_VARIANCE_BETWEEN = 0.01  # the share of the target's variance that may lie between shards, beyond chance


def _are_unlike(shards: list[Totals]) -> bool:
    """As with a file for each label. Such workers pull against each other, and no merge makes up for it."""
    whole = sum(shards, Totals())
    between = whole.squares - sum(shard.squares for shard in shards)
    return between > whole.squares * (_MOST_VARIANCE_BETWEEN + 3 * len(shards) / whole.n_rows)


class ShardedSite(Site):
    """The driver's data sets list the workers' pieces, and its store stays empty. A subclass adds the solver."""

    def __init__(self, crew: Crew, progress: Progress) -> None:
        self.crew, self._progress = crew, progress
        self._encodings: list[Callable[[], None]] = []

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
                self._progress.note("A worker was lost. Its replacement reads its rows, and the step starts again.")
        raise FieldwiseError(f"Workers were lost {_MOST_REPLAYS + 1} times in one step. Check the cluster's logs.")

    def holdings(self, dataset: Dataset) -> list[Holding]:
        holdings = [Holding([], dataset.store.rescale) for _ in range(self.crew.size)]
        for piece in dataset.pieces:
            assert isinstance(piece, PlacedPiece)
            holdings[piece.worker].pieces.append(piece)
        return holdings

    def ask(self, method: Callable[..., T], dataset: Dataset, *arguments: Any) -> list[T]:
        """Each worker's answer about its part of `dataset`."""
        return self.surviving(lambda: self.crew.get(self.crew.each(method, *arguments, own=self.holdings(dataset))))

    def _ask_first(self, method: Callable[..., T], *arguments: Any) -> T:
        return self.surviving(lambda: self.crew.get([self.crew.call(0, method, *arguments)]))[0]

    def plan(self, data: Labelled, settings: Settings) -> Encoder:
        encoder, messages = self._ask_first(Shard.plan, data, settings)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return deepcopy(encoder)

    def learn(
        self,
        encoder: Encoder,
        data: Labelled,
        observers: Observers,
        settings: Settings,
        progress: Progress,
        default_crosses: CrossChoice | None,
    ) -> int:
        crew, parts, n_rows = self.crew, split_labelled(data, self.crew.size), 0

        def observe(growth: Growth, of_pairs: bool) -> None:
            nonlocal n_rows
            progress.stage("Counting pairs" if of_pairs else "Reading", n_rows or None)
            watching = [] if of_pairs else observers
            seen = self.surviving(
                lambda: crew.get(crew.each(Shard.observe, crew.share(encoder), watching, growth, of_pairs, own=parts))
            )
            totals: list[Any] = [*(encoder.pairs if of_pairs else encoder.coders), *watching]
            for copies, _ in seen:
                for total, copy in zip(totals, copies, strict=True):
                    total.merge(copy)
            if not (n_rows := sum(count for _, count in seen)):
                raise FieldwiseError(f"{data.table.label} has no rows (0 sample(s)) to learn from.")

        encoder.learn_by(observe, None, settings.n_threads, default_crosses)
        return n_rows

    def encode(
        self,
        encoder: Encoder,
        data: Labelled,
        target: Target,
        store: Store,
        split: Split | None,
        settings: Settings,
        progress: Progress,
    ) -> tuple[list[Piece], list[Piece], Totals]:
        def encoded(mixed: bool) -> list[Any]:
            parts = split_labelled(data, self.crew.size, mixed)
            return self._encode_parts(parts, encoder, target, split, settings)

        is_training = not self._encodings
        shards = encoded(mixed=False)
        if is_training and isinstance(data.table, Chain) and _are_unlike([totals for _, _, totals, _ in shards]):
            progress.note("The files differ much in their targets, so each worker now takes rows from all of them.")
            shards = encoded(mixed=True)
        kept, held, totals, digests = zip(*shards, strict=True)
        store.digest.update(b"".join(digests))
        return list(chain(*kept)), list(chain(*held)), sum(totals, Totals())

    def _encode_parts(self, parts: list[Labelled], encoder: Encoder, *arguments: Any) -> list[Any]:
        crew, table = self.crew, len(self._encodings)

        def encoding() -> list[Any]:
            return crew.get(crew.each(Shard.encode, table, crew.share(encoder), *arguments, own=parts))

        def encoding_again() -> None:
            if encoding() != first:
                raise FieldwiseError(f"{parts[0].table.label} or a file with it changed during the fit. Train again.")

        first = self.surviving(encoding)
        self._encodings.append(encoding_again)
        return first

    def choose(self, problem: Problem, settings: Settings, progress: Progress) -> dict[str, Any]:
        """On the first worker, with rows from all: one shard alone may be small, or unlike the others."""
        if not search.is_open(settings):
            return super().choose(problem, settings, progress)
        crew, rng = self.crew, settings.random(7)
        n_rows = _ENTRIES_TO_TUNE_ON * problem.train.n_rows // max(problem.train.n_entries, problem.train.n_rows)
        samples = [self.holdings(part.sample(n_rows, rng)) for part in (problem.train, problem.valid) if part]
        outline = replace(problem, train=Counted(problem.train, np.empty(0)), valid=None)

        def work() -> dict[str, Any]:
            handles = [handle for holdings in samples for handle in crew.each(Shard.examples, own=holdings)]
            return crew.get([crew.call(0, Shard.choose, outline, settings, *handles)])[0]

        progress.stage("Choosing settings")
        return self.surviving(work)

    def counted(self, problem: Problem) -> Problem:
        """The problem without its rows, from which a solver can be made anywhere."""
        shape = problem.encoder.n_features, len(problem.encoder.field_names)
        counts = sum(self.ask(Shard.counts, problem.train, *shape), np.zeros(shape[0]))
        return replace(problem, train=Counted(problem.train, counts), valid=None)

    def constant_loss(self, problem: Problem) -> float:
        rows = problem.valid or problem.train
        return mean_loss(self.ask(Shard.constant_loss, rows, problem.mean, problem.is_regression))

    def background(self, train: Dataset, settings: Settings) -> Rows:
        samples = [rows for rows in self.ask(Shard.background, train, settings) if rows is not None]
        return deepcopy(end_to_end([rows.slice(0, -(-len(rows) // len(samples))) for rows in samples]))

    def remember(self, model: Model, data: Labelled) -> Model:
        if None in (model.settings.get("user"), model.settings.get("item")):
            return model
        return replace(model, extras=deepcopy(self._ask_first(Shard.remember, model, data)))
