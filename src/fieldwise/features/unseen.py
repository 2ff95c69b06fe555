"""Counts the ids that a model has no feature for. When most of a column's are such, something upstream has changed."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from fieldwise.errors import quoted, warn
from fieldwise.features.coders.categories import VocabularyCoder
from fieldwise.features.feature_space import FeatureSpace
from fieldwise.kernels import records as kernels
from fieldwise.rows import Rows

FEWEST_VALUES = 20  # Fewer may all be new by chance, or be one new user's.
Watch = Callable[[Rows], None]  # is shown the encoded rows that are scored


class UnseenCounter:
    """Counts over the fields of one encoder that have a vocabulary."""

    def __init__(self, encoder: FeatureSpace) -> None:
        starts = encoder.starts()
        self._coders = [coder for coder in encoder.coders if isinstance(coder.owner, VocabularyCoder)]
        self.names = tuple(coder.name for coder in self._coders)
        self._fields = np.array([starts[coder.name][1] for coder in self._coders], np.int64)
        self._rare = np.full(len(encoder.field_names), -1, np.int32)  # each field's feature for unseen values
        self._rare[self._fields] = [starts[coder.owner.name][0] for coder in self._coders]

    def count(self, rows: Rows) -> np.ndarray:
        """Gives two rows of counts, in the order of `names`: all entries, and those of unseen or rare values."""
        counts = np.zeros((2, len(self._rare)), np.int64)
        if self.names:
            kernels.count_unseen(rows.features, rows.fields, self._rare, counts)
        return counts[:, self._fields]

    def warn_if_most(self, rows: Rows) -> None:
        """Warns of each column whose share of unseen values is more than halfway from that in training to all."""
        for coder, (n_values, n_unseen) in zip(self._coders, self.count(rows).T.tolist(), strict=True):
            owner: VocabularyCoder = coder.owner  # type: ignore[assignment]
            if n_values >= FEWEST_VALUES and n_unseen > n_values * (1 + owner.vocabulary.unseen_share) / 2:
                example = next((f", like {quoted(text)}" for text in owner.vocabulary.texts.head(2) if text), "")
                warn(
                    f"Most values of column {quoted(coder.source)} were not seen in training, so they tell the model "
                    f"nothing. Check that they are written as they were then{example}, or update the model."
                )


_COUNTERS: WeakKeyDictionary[FeatureSpace, UnseenCounter] = WeakKeyDictionary()


def counter_for(encoder: FeatureSpace) -> UnseenCounter:
    """Built on first use, and kept as long as `encoder`, which must have finished learning."""
    if (counter := _COUNTERS.get(encoder)) is None:
        counter = _COUNTERS[encoder] = UnseenCounter(encoder)
    return counter
