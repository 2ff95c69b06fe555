"""All of an encoder's vocabularies end to end, so that one kernel call looks up a whole row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fieldwise.features.coders.base import Coder
from fieldwise.features.coders.categories import HashedCoder, VocabularyCoder
from fieldwise.features.coders.crosses import FieldCross
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.records.values import NeedsBatchEncoder, text_of
from fieldwise.features.vocabulary import KeyIndex
from fieldwise.kernels import records
from fieldwise.kernels.records import FIRST, HASH_SIZE, KNOWN, ORDER, PLACE, SPELLING, START, STOP, UNSURE
from fieldwise.tables.spelling import CURRENT


def blank_plan(n_lines: int) -> np.ndarray:
    return np.zeros((n_lines, ORDER + 1), np.int64)


def _index_of(part: Coder | FieldCross) -> KeyIndex:
    if isinstance(part, VocabularyCoder | FieldCross):
        return part.vocabulary.index
    if isinstance(part, HistoryCoder):
        return part.users.index
    return part.index if isinstance(part, SideTableCoder) else KeyIndex()


class Lexicon:
    def __init__(self, parts: Sequence[Coder | FieldCross]) -> None:
        indexes = [_index_of(part) for part in parts]
        self.slots = np.concatenate([index.slots for index in indexes])
        self.known = np.concatenate([index.keys for index in indexes])
        self._lines: dict[str, np.ndarray] = {}
        self._spellings = [getattr(part, "spelling", CURRENT) for part in parts]
        start = known = 0
        for number, (part, index) in enumerate(zip(parts, indexes, strict=True)):
            line = self._lines[part.name] = blank_plan(1)
            line[0, [START, STOP, KNOWN, SPELLING]] = start, start + len(index.slots), known, number
            line[0, FIRST] = isinstance(part, VocabularyCoder)  # after its feature for rare values
            line[0, HASH_SIZE] = part.size if isinstance(part, HashedCoder) else 0
            start, known = start + len(index.slots), known + index.size

    def plan(self, names: list[str], places: list[int], first_features: list[int]) -> np.ndarray:
        plan = np.concatenate([blank_plan(0), *(self._lines[name] for name in names)])
        plan[:, PLACE] = places
        plan[:, FIRST] += np.array(first_features, np.int64)
        return plan

    def fill(self, plan: np.ndarray, cells: Any, n_rows: int, features: np.ndarray, values: np.ndarray) -> None:
        """Write the entries of `cells`, which are `n_rows` rows of the plan's columns."""
        try:
            text = "\0".join(cells)
        except TypeError:
            text = "\0".join(cells := [cell if type(cell) is str else text_of(cell) for cell in cells])
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise NeedsBatchEncoder from None
        n_unsure = records.find_texts(data, False, plan, self.slots, self.known, n_rows, features, values)
        if n_unsure < 0:
            raise NeedsBatchEncoder
        if n_unsure:
            cells = list(cells)
            found = features.reshape(n_rows, -1).take(plan[:, PLACE], 1).ravel()
            for i in (found == UNSURE).nonzero()[0].tolist():
                cells[i] = self._spellings[plan[i % len(plan), SPELLING]].of(cells[i])
            data = "\0".join(cells).encode()
            if records.find_texts(data, True, plan, self.slots, self.known, n_rows, features, values) < 0:
                raise NeedsBatchEncoder

    def find(self, name: str, cells: list) -> np.ndarray:
        """A column's features, counted from 0; or its numbers of users or keys, with −1 for those that it lacks."""
        features = np.empty(len(cells), np.int32)
        if cells:
            self.fill(self._lines[name], cells, len(cells), features, np.empty(len(cells), np.float32))
        return features
