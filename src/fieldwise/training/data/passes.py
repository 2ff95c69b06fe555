"""Makes two passes over a table: to learn its encoder and its labels, and then to encode it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fieldwise.errors import FieldwiseError, listed, warn
from fieldwise.features.encoder import CrossChoice, Encoder
from fieldwise.features.label_survey import LabelSurvey
from fieldwise.features.labelled import Labelled
from fieldwise.features.target import Target
from fieldwise.objectives import Binary
from fieldwise.objectives.base import Observed
from fieldwise.tables.ahead import map_ahead
from fieldwise.tables.spool import Spooled
from fieldwise.tables.table import Batch
from fieldwise.training.data.dataset import Dataset, Examples, Piece, Store
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.roles import outcomes_to_learn
from fieldwise.training.data.scaling import Totals
from fieldwise.training.data.splits import Split, recency_weights
from fieldwise.training.progress import QUIET, Progress
from fieldwise.training.settings import AUTO, Settings, Stream

_MOST_AT_ONCE = 4  # batches being encoded. Each takes tens of megabytes, and shares its columns among the threads.
Observers = list[LabelSurvey | Split]  # what watches the first pass, beside the encoder


class Learned(NamedTuple):
    n_rows: int
    moved: np.ndarray  # the new number of each feature that the encoder had before, or −1


class Encoded(NamedTuple):
    kept: list[Piece]
    held_out: list[Piece]
    totals: Totals


def columns_observed(observers: Observers) -> list[str]:
    return [name for observer in observers if isinstance(observer, Split) for name in observer.columns]


def no_rows(data: Labelled) -> FieldwiseError:
    return FieldwiseError(f"{data.table.label} has no rows (0 sample(s)) to learn from.")


def survey_of(data: Labelled, settings: Settings) -> LabelSurvey:
    is_text = data.given.is_text and data.target in data.given.names
    return LabelSurvey(data.target, settings.task, settings.regression, is_text)


def target_of_trials(data: Labelled, settings: Settings) -> Target | None:
    """Gives the target where it counts positives among trials, which needs no survey of its labels."""
    if data.trials and settings.task == "regression":
        raise FieldwiseError("Trials count the chances of a click, so they are for classification. Use weights.")
    return Target(data.target, Binary(), (0, 1)) if data.trials else None


class _Ordered(NamedTuple):
    """A batch whose rows to keep, and then those to hold out, are `order`."""

    batch: Batch
    order: np.ndarray
    n_kept: int
    observed: Observed
    ages: np.ndarray | None
    n_trials: float
    is_first: bool


def _ordered_batches(
    data: Labelled, names: list[str], target: Target, split: Split | None, settings: Settings
) -> Iterator[_Ordered]:
    """Makes the random draws, which must come in the order of the batches."""
    rng = settings.random(Stream.SHUFFLE)
    for number, batch in enumerate(data.batches([*names, *(split.columns if split else ())])):
        observed, ages = outcomes_to_learn(data, batch, target, settings), split.ages(batch) if split else None
        if ages is not None:
            recency = 0.0 if settings.recency == AUTO else settings.recency
            observed = observed._replace(weights=observed.weights * recency_weights(ages, recency))
        has_weight = observed.weights > 0
        n_trials = batch.cells(data.trials).numbers()[has_weight].sum() if data.trials else has_weight.sum()
        is_held = split.held_out(batch, observed.targets * has_weight) if split else np.zeros(len(batch), bool)
        kept, held_out = (rng.permutation(np.flatnonzero(has_weight & own)) for own in (~is_held, is_held))
        yield _Ordered(batch, np.concatenate([kept, held_out]), len(kept), observed, ages, float(n_trials), number == 0)


class Passes:
    """The two passes, in this process. distributed/ has workers make them."""

    def __init__(self, progress: Progress = QUIET) -> None:
        self.progress = progress

    @contextmanager
    def spooling(self, data: Labelled) -> Iterator[Labelled]:
        """Gives the same rows, whose text is parsed once for all the passes in the block."""
        with closing(Spooled(data.table)) as table:
            yield replace(data, table=table)

    def learn(
        self,
        encoder: Encoder,
        data: Labelled,
        observers: Observers,
        settings: Settings,
        default_crosses: CrossChoice | None = None,
        forget_after: int | None = None,
    ) -> Learned:
        """Makes the first pass. An encoder with crosses reads the rows once more, to count those."""
        n_rows = 0

        def read(names: list[str]) -> Iterator[Batch]:
            nonlocal n_rows
            is_first = not n_rows
            self.progress.stage("Reading" if is_first else "Counting crosses", n_rows or None)
            for batch in data.batches([*names, *columns_observed(observers)]):
                if is_first:
                    n_rows += len(batch)
                    for observer in observers:
                        observer.observe(batch)
                self.progress.advance(len(batch))
                yield batch
            if not n_rows:
                raise no_rows(data)

        moved = encoder.learn(read, forget_after, settings.n_threads, default_crosses)
        return Learned(n_rows, moved)

    def encode(
        self, encoder: Encoder, data: Labelled, target: Target, store: Store, split: Split | None, settings: Settings
    ) -> Encoded:
        """Makes the second pass. Rows are shuffled within their batch, and those without weight are left out."""
        kept: list[Piece] = []
        held_out: list[Piece] = []
        totals, store.n_threads = Totals(), settings.n_threads
        at_once = min(settings.n_threads, _MOST_AT_ONCE)

        def encoded(own: _Ordered) -> tuple[Examples, Examples, Totals]:
            n_threads = settings.n_threads // (1 if own.is_first else at_once)  # The first batch may be the only one.
            rows = encoder.encode(own.batch, n_threads, is_training=True, order=own.order)
            examples = Examples(rows, *own.observed.take(own.order), None if own.ages is None else own.ages[own.order])
            own_totals = Totals.of(own.observed, own.n_trials, target.objective.n_outputs)
            return examples.slice(0, own.n_kept), examples.slice(own.n_kept, len(examples)), own_totals

        batches = _ordered_batches(data, encoder.training_sources, target, split, settings)
        for to_keep, to_hold_out, own_totals in map_ahead(encoded, batches, at_once):
            kept += store.write(to_keep)
            held_out += store.write(to_hold_out)
            totals += own_totals
            self.progress.advance(own_totals.n_rows)
        return Encoded(kept, held_out, totals)

    def problem(
        self,
        encoder: Encoder,
        data: Labelled,
        valid: Labelled | None,
        settings: Settings,
        store: Store,
        target: Target | None = None,
        default_crosses: CrossChoice | None = None,
    ) -> Problem:
        """Makes both passes with a new encoder. Unless the `target` is given, its labels come from the data."""
        target = target_of_trials(data, settings) or target
        needs_split = valid is None or settings.recency not in (AUTO, 0)  # which also tells the rows' ages
        survey, split = survey_of(data, settings), Split(settings, group=data.group) if needs_split else None
        observers = [observer for observer in (split, None if target else survey) if observer]
        n_rows = self.learn(encoder, data, observers, settings, default_crosses).n_rows
        target = data.naming(target or survey.target(settings.positive))
        if not target.labels and (settings.class_weight or settings.negative_sampling_rate != 1):
            raise FieldwiseError("class_weight and negative_sampling_rate are for classification. Remove them.")
        if len(target.labels) > 2 and settings.negative_sampling_rate != 1:
            raise FieldwiseError(f"negative_sampling_rate is for two labels, not {len(target.labels)}. Remove it.")
        self.progress.columns(encoder)

        self.progress.stage("Encoding", n_rows)
        kept, held_out, totals = self.encode(encoder, data, target, store, split, settings)
        store.rescale = scaling = totals.scaling(target, settings.class_weight)
        if valid is not None:
            self.progress.stage("Encoding the validation rows")
            kept, held_out = kept + held_out, self.encode(encoder, valid, target, store, None, settings).kept
            if not held_out:
                raise FieldwiseError(f"{valid.table.label} has no rows to validate on.")
        elif not (kept and held_out and settings.early_stopping):
            if split and split.columns and settings.early_stopping:
                warn(f"{listed(split.columns)} has too few values to split by, so no rows are held out for validation.")
            # Joined as a refit joins them, so that a fit for its number of epochs gives the same bits.
            kept, held_out = kept + held_out, []
        validation = Dataset(store, held_out) if held_out else None
        is_split = bool(held_out) and valid is None
        return Problem(encoder, target, Dataset(store, kept), validation, scaling, totals, is_split)
