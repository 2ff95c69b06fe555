"""libsvm and libffm text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.kernels import sparse_text
from fieldwise.tables.ahead import map_ahead
from fieldwise.tables.coded import codes_of
from fieldwise.tables.file_table import FileTable
from fieldwise.tables.paths import suffix_of
from fieldwise.tables.table import LABEL, QUERY, Batch, SparseEntries
from fieldwise.tables.text import Chunk, raw_chunks

_FIRST_ENTRY = re.compile(r"^[ \t]*(?:[-+.\deE]+[ \t]+)?(?:qid:\d+[ \t]+)?-?\d+:(-?\d+:)?[-+.\w]*(?:\s|$)")
_NO_ENTRY = re.compile(r"^[ \t]*([-+.\deE]+[ \t]*)?(qid:\d+[ \t]*)?(#.*)?$")
_SHORTEST_ENTRY = len("1:1 ")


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
    is_sparse = is_text = is_parsed = True

    def __init__(self, path: Path, encoding: str, with_fields: bool, has_queries: bool = False) -> None:
        super().__init__(path)
        self.encoding, self.with_fields = encoding, with_fields
        self.names = [LABEL, QUERY] if has_queries else [LABEL]

    def hint(self) -> str:
        return " It is libsvm or libffm text, whose only named columns are its label and any qid."

    def _batches(self, names: Sequence[str]) -> Iterator[Batch]:
        parse, line = partial(self._parse, self.match(names)), 1
        for found, n_lines in map_ahead(parse, raw_chunks(self.path, self.encoding), self._n_readers()):
            if isinstance(found, str):
                raise self._error(found, line + n_lines)
            if len(found):
                yield replace(found, positions=line + found.positions)
            line += n_lines

    def _error(self, token: str, line: int) -> FieldwiseError:
        form = (
            f"field:id:value with a field from 0 to {sparse_text.MAX_FIELD}," if self.with_fields else "id:value with"
        )
        return FieldwiseError(
            f"{self.path}, line {line}: cannot read {quoted(token)}. After the label, write each entry as "
            f"{form} an id from 0 to {sparse_text.MAX_ID} and a finite value."
        )

    def _parse(self, columns: dict[str, str], raw: np.ndarray) -> tuple[Batch | str, int]:
        """Gives the rows of a chunk and its number of lines; or else a bad token, and the number of lines before it."""
        data, n_lines, _ = Chunk.of(raw, self.path)
        (offsets, lines, queries), labels = np.empty((3, n_lines + 1), np.int64), np.empty(n_lines)
        entries = np.empty((len(data) // _SHORTEST_ENTRY + 1, 2), np.int64)
        keys, values = entries[:, 0], entries[:, 1].view(np.float64)
        n_rows, bad = sparse_text.parse(data, self.with_fields, offsets, labels, lines, queries, keys, values)
        if bad >= 0:
            token = data[bad : bad + 200].tobytes().split()[0].decode(errors="replace")
            return token, data[:bad].tobytes().count(b"\n")
        codes, firsts = codes_of(entries[: offsets[n_rows]])
        keys, values = keys[firsts], values[firsts].astype(np.float32)
        ids, fields = keys & sparse_text.MAX_ID, (keys >> sparse_text.ID_BITS).astype(np.uint16)
        cells = {LABEL: pl.Series(labels[:n_rows], nan_to_null=True)}
        if QUERY in columns.values():
            cells[QUERY] = pl.Series(queries[:n_rows]).replace(-1, None)
        sparse = SparseEntries(offsets[: n_rows + 1].copy(), ids, fields, values, self.with_fields, codes)
        _ = sparse.counts  # here, where threads share the work
        named = {name: cells[column].alias(name) for name, column in columns.items()}
        return Batch(named, lines[:n_rows], f"{self.path}, line", sparse=sparse), n_lines
