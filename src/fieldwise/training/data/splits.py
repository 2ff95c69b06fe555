"""Which rows to hold out for validation."""

import numpy as np

from fieldwise.features.coders.numbers import Sample
from fieldwise.features.vocabulary import keys_of
from fieldwise.tables.cells import canonical
from fieldwise.tables.table import Batch
from fieldwise.tables.times import instants_of
from fieldwise.training.data.problem import Problem
from fieldwise.training.settings import Settings, Stream

SHARE = 0.1  # enough to stop by, and little enough that the best epoch holds for all rows
MOST_ROWS = 50_000  # held out at random; more would hardly sharpen the loss
FEWEST_ROWS = 50  # in a table that can spare some
_MOST_ROWS_TO_REFIT = 500_000  # beyond these, the rows held out at random are too few to miss


def is_worth_refitting(problem: Problem, settings: Settings) -> bool:
    """Says whether the model should in the end learn from the held-out rows too."""
    is_not_random = settings.is_forward or bool(settings.validation_group)
    return problem.is_split and (is_not_random or problem.train.n_rows <= _MOST_ROWS_TO_REFIT)


def recency_weights(ages: np.ndarray, recency: float) -> np.ndarray:
    return np.exp2(-recency * ages.astype(float))


class Split:
    """A random tenth of the rows, the latest tenth, or a tenth of the groups. It observes all rows first."""

    def __init__(self, settings: Settings, share: float = SHARE, group: str | None = None) -> None:
        """The rows of each value of the column `group` stay together, unless the settings name another split."""
        self.share = share
        self.time, self.group = settings.validation_time, settings.validation_group
        self.is_by_row = settings.validation == "last"
        self.group = self.group or (None if settings.is_forward else group)
        self.columns = [name for name in (self.time, self.group) if name]
        self._rng, self._salt = (
            settings.random(Stream.SPLIT),
            settings.random(Stream.GROUP_ORDER).integers(2**63, dtype=np.uint64) * 2 + 1,
        )
        self._n_rows, self._sample = 0, Sample()
        self._phase = self._rng.random()
        self._n_split = 0  # the rows that `held_out` has had

    def _positions(self, batch: Batch) -> np.ndarray:
        """Each row's time, or its group's place in a random order."""
        cells = batch.cells(self.columns[0])
        if self.group:
            return (keys_of(canonical(cells.texts())) * self._salt >> np.uint64(12)).astype(np.float64)
        times = instants_of(cells)
        cells.reject(np.isnan(times), "is no time. A split by time needs one in every row.")
        return times

    def observe(self, batch: Batch) -> None:
        self._n_rows += len(batch)
        if self.columns:
            self._sample.add(self._positions(batch))

    def merge(self, other: "Split") -> None:
        self._n_rows += other._n_rows
        self._sample.merge(other._sample)

    def ages(self, batch: Batch) -> np.ndarray | None:
        """Gives for each row of the next batch to split the share of all rows that are later, if they have an order."""
        if self.is_by_row:
            return (1 - (self._n_split + np.arange(1, len(batch) + 1)) / self._n_rows).astype(np.float32)
        if not self.time:
            return None
        times = np.sort(self._sample.values)
        return (1 - np.searchsorted(times, self._positions(batch), "right") / len(times)).astype(np.float32)

    def held_out(self, batch: Batch, targets: np.ndarray) -> np.ndarray:
        first, self._n_split = self._n_split, self._n_split + len(batch)
        if self.is_by_row:
            return np.arange(first, self._n_split) >= (1 - self.share) * self._n_rows
        if self.columns:
            values = self._sample.values
            last_kept = np.quantile(values, 1 - self.share, method="lower")
            if last_kept == values.max():
                last_kept = values[values < last_kept].max(initial=values.min())
            return self._positions(batch) > last_kept
        share = min(self.share, MOST_ROWS / self._n_rows) * (self._n_rows >= FEWEST_ROWS)
        # Evenly spaced in order of the target, so that both parts have the same mix of it.
        order = self._rng.permutation(len(batch))
        order = order[np.argsort(targets[order], kind="stable")]
        marks = self._phase + share * np.arange(len(batch) + 1)
        self._phase = marks[-1] % 1
        held = np.empty(len(batch), bool)
        held[order] = np.diff(np.floor(marks)) > 0
        return held
