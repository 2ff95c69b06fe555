"""Share a table's rows among workers, each row to exactly one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from fieldwise.features.labelled import Labelled
from fieldwise.features.vocabulary import keys_of
from fieldwise.tables.cells import canonical
from fieldwise.tables.chain import Chain, joined
from fieldwise.tables.table import Batch, Table

_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall evenly between 0 and 1, and follow no period of the data
_UNEVENNESS = 0.1  # of a worker's share: accepted where it spares two workers parsing one file


class Part(Table):
    """Stripes (table, low, high): the rows whose positions, spread between 0 and 1, are from low up to high.

    With a `group` column, its values are spread in place of the positions, so that a group's rows stay together.
    """

    def __init__(self, whole: Table, stripes: list[tuple[Table, float, float]], group: str | None = None) -> None:
        self.label, self.names, self.is_text = whole.label, whole.names, whole.is_text
        self.is_sparse, self.is_named, self.width = whole.is_sparse, whole.is_named, whole.width
        self.types, self.is_parsed, self.stripes, self.group = dict(whole.types), whole.is_parsed, stripes, group

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        for table, _, _ in self.stripes:
            table.match(names)
        batches = self._own_rows(names)
        yield from joined(batches, self) if len(self.stripes) > 1 else batches

    def _own_rows(self, names: Sequence[str]) -> Iterator[Batch]:
        for table, low, high in self.stripes:
            for batch in table.batches(list(dict.fromkeys([*names, self.group])) if self.group else names):
                if self.group:
                    spread = (keys_of(canonical(batch.cells(self.group).texts())) >> np.uint64(32)) * _GOLDEN % 1
                else:
                    spread = batch.positions * _GOLDEN % 1
                if len(kept := np.flatnonzero((low <= spread) & (spread < high))):
                    yield batch if len(kept) == len(batch) else batch.take(kept)


def split_table(table: Table, n_workers: int, mixed: bool = False, group: str | None = None) -> list[Part]:
    """Lay the files end to end and cut them into equal shares of bytes. If `mixed` or by `group`, cut every file."""
    tables, sizes = [table], [1]
    if isinstance(table, Chain) and not (mixed or group):
        # Dealt like cards, so that of logs in order of time, each worker has some of every period.
        tables = [file for first in range(n_workers) for file in table.tables[first::n_workers]]
        sizes = [max(Path(file.label).stat().st_size, 1) for file in tables]
    ends = np.cumsum([0, *sizes])
    cuts = np.linspace(0, ends[-1], n_workers + 1)
    nearest = ends[np.abs(ends - cuts[:, None]).argmin(1)]
    cuts = np.where(np.abs(nearest - cuts) <= _UNEVENNESS * ends[-1] / n_workers, nearest, cuts)
    shares = np.clip((cuts[:, None] - ends[:-1]) / sizes, 0, 1).tolist()
    return [
        Part(
            table, [(file, low, high) for file, low, high in zip(tables, lows, highs, strict=True) if low < high], group
        )
        for lows, highs in pairwise(shares)
    ]


def split_labelled(data: Labelled, n_workers: int, mixed: bool = False) -> list[Labelled]:
    return [replace(data, given=part, table=part) for part in split_table(data.table, n_workers, mixed, data.group)]
