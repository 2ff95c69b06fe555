"""What all tables that lie in one file have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fieldwise.errors import FieldwiseError
from fieldwise.files import version_of
from fieldwise.tables.ahead import read_ahead, reader_count
from fieldwise.tables.table import Batch, Table

_BYTES_TO_READ_AHEAD = 2**18  # A smaller file is one batch, and a thread would cost more than reading it.


class EmptyFileError(FieldwiseError):
    """A file has no line at all, as a part of a job's output has when no row fell to it."""


def check_unchanged(path: Path, version: tuple[int, ...] | None) -> None:
    if version_of(path) != version:
        raise FieldwiseError(f"{path} changed while it was being read. Wait until it is written, or use a copy of it.")


class FileTable(Table):
    """Refuses to give other rows in one pass than in another. A single pass may read a log that still grows."""

    def __init__(self, path: Path) -> None:
        self.path, self.label = path, str(path)
        self._first_version: tuple[int, ...] | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    @abstractmethod
    def _batches(self, names: Sequence[str]) -> Iterator[Batch]: ...

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        is_first_pass = self._first_version is None
        if is_first_pass:
            self._first_version = version_of(self.path)
        else:
            check_unchanged(self.path, self._first_version)
        batches = self._batches(names)
        yield from read_ahead(batches) if self._n_readers() > 1 else batches
        if not is_first_pass:
            check_unchanged(self.path, self._first_version)

    def _n_readers(self) -> int:
        return reader_count() if self.path.stat().st_size > _BYTES_TO_READ_AHEAD else 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_first_version": None}  # A worker on another machine may have its own copy.
