"""libsvm and libffm text."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.kernels import sparse_text
from fieldwise.limits import thread_count
from fieldwise.tables.file_table import FileTable
from fieldwise.tables.paths import suffix_of
from fieldwise.tables.table import LABEL, QUERY, Batch, SparseEntries
from fieldwise.tables.text import count_byte, open_text, read_chunk

_FIRST_ENTRY = re.compile(r"^[ \t]*(?:[-+.\deE]+[ \t]+)?(?:qid:\d+[ \t]+)?-?\d+:(-?\d+:)?[-+.\w]*(?:\s|$)")
_NO_ENTRY = re.compile(r"^[ \t]*([-+.\deE]+[ \t]*)?(qid:\d+[ \t]*)?(#.*)?$")
_MOST_THREADS = 4  # More would only wait for the one thread that reads and decodes.


def open_if_sparse(path: Path, encoding: str, head: str) -> "SparseTextFile | None":
    """Open the file as libsvm or libffm text, if the first line with more than a label looks like either."""
    lines, suffix = head.split("\n"), suffix_of(path)
    line = next((line for line in lines if not _NO_ENTRY.match(line)), None)
    if line is None:
        only_labels = any(line.strip() for line in lines) and suffix in (".svm", ".libsvm", ".ffm", ".libffm")
        return SparseTextFile(path, encoding, with_fields="ffm" in suffix) if only_labels else None
    entry = _FIRST_ENTRY.match(line)
    return entry and SparseTextFile(path, encoding, with_fields=entry[1] is not None, has_queries="qid:" in entry[0])


class SparseTextFile(FileTable):
    is_sparse = is_text = True

    def __init__(self, path: Path, encoding: str, with_fields: bool, has_queries: bool = False) -> None:
        super().__init__(path)
        self.encoding, self.with_fields = encoding, with_fields
        self.names = [LABEL, QUERY] if has_queries else [LABEL]

    def hint(self) -> str:
        return " It is libsvm or libffm text, whose only named columns are its label and any qid."

    def _batches(self, names: Sequence[str]) -> Iterator[Batch]:
        columns = self.match(names)
        parsing: deque[Future[Batch]] = deque()
        n_threads = min(thread_count(None), _MOST_THREADS)
        with open_text(self.path, self.encoding) as file, ThreadPoolExecutor(n_threads) as pool:
            line = 1
            while (data := read_chunk(file, self.path).encode()) or parsing:
                if data:
                    n_lines = count_byte(data, "\n")
                    parsing.append(pool.submit(self._parse, data, line, n_lines, columns))
                    line += n_lines
                if not data or len(parsing) > n_threads:
                    batch = parsing.popleft().result()
                    if len(batch):
                        yield batch

    def _parse(self, data: bytes, first_line: int, n_lines: int, columns: dict[str, str]) -> Batch:
        most_entries = count_byte(data, ":") // (2 if self.with_fields else 1)
        (offsets, lines, queries), labels = np.empty((3, n_lines + 1), np.int64), np.empty(n_lines)
        ids, fields, values = (np.empty(most_entries, dtype) for dtype in (np.int64, np.uint16, np.float32))
        n_rows, bad = sparse_text.parse(
            np.frombuffer(data, np.uint8), self.with_fields, offsets, labels, lines, queries, ids, fields, values
        )
        if bad >= 0:
            line = first_line + data.count(b"\n", 0, bad)
            token = data[bad : bad + 200].split()[0].decode(errors="replace")
            form = (
                f"field:id:value with a field from 0 to {sparse_text.MAX_FIELD},"
                if self.with_fields
                else "id:value with"
            )
            raise FieldwiseError(
                f"{self.path}, line {line}: cannot read {quoted(token)}. After the label, write each entry as "
                f"{form} an id from 0 to {sparse_text.MAX_ID} and a finite value."
            )
        end = offsets[n_rows]
        cells = {LABEL: pl.Series(labels[:n_rows], nan_to_null=True)}
        if QUERY in columns.values():
            cells[QUERY] = pl.Series(queries[:n_rows]).replace(-1, None)
        return Batch(
            {name: cells[column].alias(name) for name, column in columns.items()},
            first_line + lines[:n_rows],
            f"{self.path}, line",
            sparse=SparseEntries(offsets[: n_rows + 1], ids[:end], fields[:end], values[:end], self.with_fields),
        )
