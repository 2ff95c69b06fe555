"""Which rows to hold out for validation."""

import numpy as np

from fieldwise.features.coders.numbers import Sample
from fieldwise.features.vocabulary import keys_of
from fieldwise.tables.cells import canonical
from fieldwise.tables.table import Batch
from fieldwise.tables.times import instants_of
from fieldwise.training.settings import Settings, Stream

SHARE = 0.1
MOST_ROWS = 50_000  # held out at random
FEWEST_ROWS = 50  # in a table that can spare some


class Split:
    """A random tenth of the rows, the latest tenth, or a tenth of the groups. It observes all rows first."""

    def __init__(self, settings: Settings, share: float = SHARE, group: str | None = None) -> None:
        """The rows of each value of the column `group` stay together, unless the settings name another split."""
        self.share = share
        self.time, self.group = settings.validation_time, settings.validation_group
        self.group = self.group or (None if self.time else group)
        self.columns = [name for name in (self.time, self.group) if name]
        self._rng, self._salt = (
            settings.random(Stream.SPLIT),
            settings.random(Stream.GROUP_ORDER).integers(2**63, dtype=np.uint64) * 2 + 1,
        )
        self._n_rows, self._sample = 0, Sample()
        self._phase = self._rng.random()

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

    def held_out(self, batch: Batch, targets: np.ndarray) -> np.ndarray:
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
