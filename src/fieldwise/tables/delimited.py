"""CSV and its kin. Every cell is read as text; its column's kind decides what it means."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted, warn
from fieldwise.kernels import text as kernels
from fieldwise.limits import MAX_LINE_LENGTH
from fieldwise.rows import offsets_of
from fieldwise.tables.ahead import map_ahead
from fieldwise.tables.coded import (
    Coded,
    Column,
    Columns,
    narrowed,
    series_of_buffers,
    slot_count,
    values_of,
    written_out,
)
from fieldwise.tables.file_table import EmptyFileError, FileTable
from fieldwise.tables.table import TYPED_NAME, Batch, check_names
from fieldwise.tables.text import Chunk, encoding_error, open_text, padded, raw_chunks, read_line

_SEPARATORS = ",\t;|\x01"  # The last is Hive's.
_STAND_IN = "\x1f"  # for a separator of several characters, which neither parser takes: ASCII's unit separator
_SAMPLE_LINES = 100  # enough for a list of genres to differ in length from the first
_QUOTED_CELL = re.compile(rf'"(?<![^{_STAND_IN}\n]")((?:[^"{_STAND_IN}\n]|"")*)"(?=[{_STAND_IN}\n])')
_TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
_SAMPLE_ROWS = 2000  # enough to show a decimal mark, and few enough to cost nothing
_NUMBER_WITH_COMMA = r"^\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*$"
_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}[,.]\d{3}\s*$"


def find_separator(head: str) -> str:
    """Choose the commonest separator in the first line. "::" is chosen if only its count is the same in every line."""
    first, *lines = [line for line in head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if not _is_preamble(line)] or [""]
    first = _unquoted(first)
    commonest = max(_SEPARATORS, key=first.count)

    def is_steady(separator: str) -> bool:  # The last line of the sample may be cut short.
        return separator in first and all(_unquoted(x).count(separator) == first.count(separator) for x in lines[:-1])

    return "::" if is_steady("::") and not is_steady(commonest) else commonest


def _with_doubled_quotes(text: str, separator: str) -> str:
    """Respell quotes that are escaped by a backslash, as Spark's are, if one stands where CSV allows no quote."""
    ends = re.escape(separator) + "\n"
    if not re.search(rf'\\"[^"{ends}]', text):
        return text

    def doubled(cell: re.Match[str]) -> str:
        return re.sub(r'\\(["\\])', lambda escaped: escaped[1].replace('"', '""'), cell[0])

    return re.sub(rf'"(?<![^{ends}]")(?:[^"\\]|\\.)*+"(?=[{ends}])', doubled, text)


def _unquoted(line: str) -> str:
    return re.sub('"[^"]*"', "", line)


def _is_preamble(line: str) -> bool:
    return not line.strip(_SEPARATORS + " \n") or line.startswith("sep=")


def _is_total(first_column: pl.Series) -> bool:
    """Tell whether the last row is labelled as a spreadsheet labels its sums, and no other row is."""
    label = first_column[-1] or ""
    return bool(_TOTAL.fullmatch(label.strip())) and (first_column == label).sum() == 1


def _decimal_mark(frame: pl.DataFrame) -> str | None:
    """Return the decimal mark that the cells show beyond doubt, if any: 1,234 and 1.234 could be whole numbers."""
    for mark in ".,":
        pattern = _NUMBER_WITH_COMMA.replace(",", re.escape(mark))
        for column in frame:
            marked = column.filter(column.str.contains(mark, literal=True))
            if marked.str.contains(pattern).all() and not marked.str.contains(_THOUSANDS).all():
                return mark
    return None


def _head(column: Column) -> pl.Series:
    return column.values.gather(column.codes[:_SAMPLE_ROWS]) if isinstance(column, Coded) else column[:_SAMPLE_ROWS]


class _Parsed(NamedTuple):
    columns: Sequence[Column]
    lines: np.ndarray  # of the rows, counted from the chunk's first
    n_lines: int
    has_comma: bool = True  # in a cell, for all that is known


def _coded_cells(chunk: Chunk, width: int, separator: int, quote: int) -> _Parsed | None:
    """Splits a chunk into coded columns, if every row is whole and its quotes are plain. An empty cell is null."""
    most_rows = min(chunk.n_lines, len(chunk.data) // width + 1)
    n_cells = most_rows * width  # The arrays with room for so many values are mostly left untouched.
    codes, lines, sizes = (
        np.empty((width, most_rows), np.int32),
        np.empty(most_rows, np.int64),
        np.zeros(width, np.int64),
    )
    slots, waiting = (
        np.zeros((slot_count(n_cells), 2), np.int64),
        np.empty((kernels.CELLS_AHEAD, kernels.CELL_WIDTH), np.int64),
    )
    places, offsets = np.empty(n_cells, np.int64), np.empty(n_cells + 1, np.int64)
    texts, offsets[0] = np.empty(len(chunk.data), np.uint8), 0
    n_rows, n_values = kernels.split_cells(
        chunk.data, separator, quote, slots, waiting, codes, lines, sizes, places, texts, offsets
    )
    if n_rows < 0:
        return None
    places, texts = places[:n_values], texts[: offsets[n_values]].copy()
    offsets, firsts = offsets[: n_values + 1].copy(), (places >> 17).astype(np.int32)
    is_there, owners = np.packbits(places & 1, bitorder="little"), (places >> 1).astype(np.uint16)
    del places, slots
    by_column = np.argsort(owners, kind="stable")
    values, firsts = series_of_buffers(n_values, (is_there, offsets, texts)).gather(by_column), firsts[by_column]
    columns = [
        Coded(values.slice(start, stop - start), narrowed(own[:n_rows], stop - start), firsts[start:stop])
        for own, (start, stop) in zip(codes, pairwise(offsets_of(sizes).tolist()), strict=True)
    ]
    return _Parsed(columns, lines[:n_rows].copy(), chunk.n_lines, bool((texts == ord(",")).any()))


class DelimitedFile(FileTable):
    is_text = is_parsed = True

    def __init__(self, path: Path, separator: str, encoding: str, header: bool, decimal: str | None) -> None:
        super().__init__(path)
        self.encoding, self.is_named, self.decimal, self.separator = encoding, header, decimal, separator
        # MovieLens and its like, which use "::", do not escape the quotes in their titles.
        self._has_quoting = len(separator.encode()) == 1
        self._delimiter = separator if self._has_quoting else _STAND_IN
        self._lines_before_rows = 0
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        with open_text(path, encoding) as file:
            while (line := read_line(file, path)) and _is_preamble(line):
                self._lines_before_rows += 1
            if not line:
                raise EmptyFileError(f"{path} is empty.")
            if "\0" in line:
                raise encoding_error(path, encoding)
            reader = self._reader(chain([self._delimited(line)], iter(lambda: read_line(file, path), "")))
            cells = self._next_row(reader, self._lines_before_rows + 1)
        if header:
            self._lines_before_rows += reader.line_num
        # Nameless columns are pandas' index, or what a spreadsheet leaves after the last column.
        self._all_names = [cell.strip() if header else f"x{i}" for i, cell in enumerate(cells)]
        typed = [TYPED_NAME.fullmatch(name) for name in self._all_names]
        if all(typed):
            self._all_names = [found[1] for found in typed if found]
            self.types = {found[1]: found[2] for found in typed if found}
        self.names = check_names([name for name in self._all_names if name], self.label)

    def _reader(self, lines: Iterator[str]) -> "csv._reader":  # type: ignore[name-defined]
        quoting = csv.QUOTE_MINIMAL if self._has_quoting else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self._delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]

    def _delimited(self, text: str) -> str:
        """Put one character between the cells. Where there were several, also take the quotes off quoted cells."""
        if self._has_quoting:
            return _with_doubled_quotes(text, self.separator) if "\\" in text else text
        text = text.replace(self.separator, _STAND_IN)
        return _QUOTED_CELL.sub(lambda cell: cell[1].replace('""', '"'), text) if '"' in text else text

    def _next_row(self, reader: Iterator[list[str]], line: int) -> list[str]:
        try:
            return next(reader)
        except csv.Error as error:
            raise FieldwiseError(
                f"{self.path}, line {line} has a stray or unclosed quote ({error}). "
                'Put the cell in quotes, and write a quote inside it as "".'
            ) from None

    def hint(self) -> str:
        if len(self.names) == 1:
            return " Remove any title above the header, or give --separator if that is several columns."
        if self.is_named and any(re.fullmatch(r"-?[\d.]+", name) for name in self.names):
            return " If the first line is data, give --no-header."
        if "" in self._all_names[1:-1]:
            return " If the header has two lines, keep only the one that names every column."
        return ""

    def _batches(self, names: Sequence[str]) -> Iterator[Batch]:
        position = {name: i for i, name in enumerate(self._all_names)}
        wanted = {name: position[column] for name, column in self.match(names).items()}
        raws = raw_chunks(self.path, self.encoding, self._lines_before_rows)
        chunks = map_ahead(self._prepared, raws, self._n_readers())
        line, has_warned = self._lines_before_rows + 1, False
        unread: list[tuple[Chunk, _Parsed | None]] = []  # the rest of a chunk into which the row before it reached
        while prepared := unread.pop() if unread else next(chunks, None):
            chunk, parsed = prepared
            every, lines, n_lines, has_comma = parsed or self._parse_any(chunk, chunks, unread, line)
            if self.decimal is None and self.separator != ";" and not has_comma:
                self.decimal = "."
            if self.decimal is None:
                sample = pl.DataFrame({str(i): _head(column) for i, column in enumerate(every)})
                self.decimal = _decimal_mark(sample) or self._default_mark(sample, wanted)
            if len(every) > 2 and not has_warned and all(values_of(column).null_count() for column in every):
                has_warned = self._warn_of_empty_rows(every, line + lines)
            if len(lines) > 1 and _is_total(written_out(every[0])):
                warn(f"{self.path}, line {line + lines[-1]} looks like a row of totals. If it is, remove it.")
            if len(lines):
                columns = Columns({name: every[i].alias(name) for name, i in wanted.items()})
                yield Batch(columns, line + lines, f"{self.path}, line", self.decimal)
            line += n_lines

    def _default_mark(self, frame: pl.DataFrame, wanted: dict[str, int]) -> str:
        """Assume a decimal point, but not between semicolons, where points often group thousands."""
        if self.separator != ";":
            return "."
        for name, i in wanted.items():
            column = frame.to_series(i)
            dotted = column.filter(column.str.contains(".", literal=True))
            if len(dotted) and dotted.str.contains(_THOUSANDS).all():
                raise FieldwiseError(
                    f"{self.path}, column {quoted(name)}: the point in {quoted(dotted[0])} may group thousands. If it "
                    "does, save the numbers without it; if not, give --decimal . (decimal= of fieldwise.Files)."
                )
        return "."

    def _warn_of_empty_rows(self, columns: Sequence[Column], lines: np.ndarray) -> bool:
        empty = lines[np.all([written_out(column).is_null().to_numpy() for column in columns], axis=0)]
        if len(empty):
            warn(f"{self.path}, line {empty[0]} has only empty cells. Such a row is predicted, but never learnt from.")
        return bool(len(empty))

    def _prepared(self, raw: np.ndarray) -> tuple[Chunk, _Parsed | None]:
        chunk, escapes = Chunk.of(raw, self.path), kernels.HAS_BACKSLASH | kernels.HAS_QUOTE
        if not self._has_quoting or chunk.flags & escapes == escapes:
            chunk = chunk._replace(data=padded(self._delimited(chunk.text()).encode()))
        return chunk, self._parse_regular(chunk)

    def _parse_regular(self, chunk: Chunk) -> _Parsed | None:
        if self.separator == " ":  # A run of spaces is one separator.
            return None
        quote = ord('"') if self._has_quoting else kernels.NO_QUOTE
        return _coded_cells(chunk, len(self._all_names), ord(self._delimiter), quote)

    def _parse_any(
        self,
        chunk: Chunk,
        later: Iterator[tuple[Chunk, _Parsed | None]],
        unread: list[tuple[Chunk, _Parsed | None]],
        first_line: int,
    ) -> _Parsed:
        """Parse with the csv module, which knows its line. If the chunk ends inside quotes, it reads on in `later`."""
        text = io.StringIO(chunk.text())

        def all_lines() -> Iterator[str]:
            nonlocal text
            while True:
                yield from iter(text.readline, "")
                if not (following := next(later, None)):
                    return
                text = io.StringIO(following[0].text())

        reader = self._reader(all_lines())
        rows, lines, width, n_lines = [], [], len(self._all_names), chunk.n_lines
        while (line := reader.line_num) < n_lines:
            cells = self._next_row(reader, first_line + line)
            if len(cells) < width and not "".join(cells).strip():
                continue
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise FieldwiseError(
                    f"{self.path}, line {first_line + line} has {len(cells)} cells, but the first line has {width}. "
                    f"Complete or remove the line, quote cells that hold {self.separator!r}, "
                    "and remove any title above the header."
                )
            rows.append(cells[:width])
            lines.append(line)
        if rest := text.read():
            chunk = Chunk.of(padded(rest.encode()), self.path)
            unread.append((chunk, self._parse_regular(chunk)))
        frame = pl.DataFrame(rows, schema={str(i): pl.String for i in range(width)}, orient="row")
        return _Parsed(frame.get_columns(), np.array(lines, np.int64), reader.line_num)
