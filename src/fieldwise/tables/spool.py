"""Keeps the batches of a text file for the passes after the first, so that its text is parsed once."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from typing import IO

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.files import version_of
from fieldwise.tables.coded import Coded, values_of
from fieldwise.tables.file_table import check_unchanged
from fieldwise.tables.table import Batch, Table, View

MEMORY_BYTES = 2**26  # Batches beyond these go to a file.
_BYTES_PER_VALUE = 20  # for its view and its first row, beside what Polars counts


def no_room(what: str, error: OSError) -> FieldwiseError:
    return FieldwiseError(f"Cannot keep {what} in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room.")


def _n_bytes(batch: Batch) -> int:
    columns = batch.stored.values()
    arrays = [batch.positions, *(column.codes for column in columns if isinstance(column, Coded))]
    arrays += [array for array in vars(batch.sparse).values() if isinstance(array, np.ndarray)] if batch.sparse else []
    of_values = sum(values.estimated_size() + _BYTES_PER_VALUE * len(values) for values in map(values_of, columns))
    return int(of_values) + sum(array.nbytes for array in arrays)


class _Recording:
    """One pass over a table, which goes only as far as it is asked for."""

    def __init__(self, table: Table, names: list[str]) -> None:
        self.names, self._source = set(names), self._unchanged(table, names)
        self._kept: list[Batch | int] = []  # or its position in the file, which has no name
        self._file: IO[bytes] | None = None
        self._failure: BaseException | None = None
        self._n_bytes = 0

    @staticmethod
    def _unchanged(table: Table, names: list[str]) -> Iterator[Batch]:
        versions = {path: version_of(path) for path in table.paths}
        yield from table.batches(names)
        for path, version in versions.items():
            check_unchanged(path, version)

    def close(self) -> None:
        self._kept, self._source = [], iter(())
        if self._file:
            self._file.close()

    def batch(self, number: int) -> Batch | None:
        """Gives a batch that was read before, or the next one, or None at the end."""
        if number < len(self._kept):
            kept = self._kept[number]
            return kept if isinstance(kept, Batch) else self._read(kept)
        if self._failure:  # The source has ended, and must not pass for a shorter table.
            raise self._failure
        try:
            if (batch := next(self._source, None)) is not None:
                self._n_bytes += _n_bytes(batch)
                self._kept.append(batch if self._n_bytes <= MEMORY_BYTES else self._write(batch))
        except BaseException as error:
            self._failure = error
            raise
        return batch

    def _write(self, batch: Batch) -> int:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            position = self._file.seek(0, 2)
            pickle.dump(batch, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise no_room("the rows that were read", error) from None
        return position

    def _read(self, position: int) -> Batch:
        assert self._file
        self._file.seek(position)
        return pickle.load(self._file)


class Spooled(View):
    """Parses its table again only for a column that no pass has asked for yet. Other tables are quick to read again."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._recording: _Recording | None = None

    def close(self) -> None:
        if self._recording:
            self._recording.close()
        self._recording = None

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        if not self.is_parsed:
            yield from self.table.batches(names)
            return
        if not (self._recording and self._recording.names.issuperset(names)):
            self.table.match(names)
            earlier = sorted(self._recording.names) if self._recording else []
            self.close()
            self._recording = _Recording(self.table, list(dict.fromkeys([*names, *earlier])))
        for batch in map(self._recording.batch, count()):
            if batch is None:
                return
            yield batch.holding({name: batch.stored[name] for name in names})
