"""CSV and its kin. Every cell is read as text; its column's kind decides what it means."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted, warn
from fieldwise.limits import MAX_LINE_LENGTH
from fieldwise.tables.file_table import EmptyFileError, FileTable
from fieldwise.tables.table import TYPED_NAME, Batch, check_names
from fieldwise.tables.text import count_byte, encoding_error, open_text, read_chunk, read_line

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


class DelimitedFile(FileTable):
    is_text = True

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
        with open_text(self.path, self.encoding) as file:
            for _ in range(self._lines_before_rows):
                file.readline()
            line, has_warned = self._lines_before_rows + 1, False
            while chunk := self._delimited(read_chunk(file, self.path)):
                frame, lines, n_lines = self._parse_regular(chunk) or self._parse_any(chunk, file, line)
                if self.decimal is None and self.separator != ";" and not self._has_comma_in_a_cell(chunk):
                    self.decimal = "."
                if self.decimal is None:
                    sample = frame.head(_SAMPLE_ROWS)
                    self.decimal = _decimal_mark(sample) or self._default_mark(sample, wanted)
                if frame.width > 2 and not has_warned and all(frame.null_count().row(0)):
                    has_warned = self._warn_of_empty_rows(frame, line + lines)
                every = frame.get_columns()
                if len(lines) > 1 and _is_total(every[0]):
                    warn(f"{self.path}, line {line + lines[-1]} looks like a row of totals. If it is, remove it.")
                columns = {name: every[i].alias(name) for name, i in wanted.items()}
                if len(lines):
                    yield Batch(columns, line + lines, f"{self.path}, line", self.decimal)
                line += n_lines

    def _has_comma_in_a_cell(self, chunk: str) -> bool:
        """Tell quickly whether a decimal comma is possible, since the search for one costs more than a small file."""
        return "," in chunk and (self.separator != "," or '"' in chunk)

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

    def _warn_of_empty_rows(self, frame: pl.DataFrame, lines: np.ndarray) -> bool:
        empty = lines[frame.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()]
        if len(empty):
            warn(f"{self.path}, line {empty[0]} has only empty cells. Such a row is predicted, but never learnt from.")
        return bool(len(empty))

    def _schema(self) -> dict[str, type[pl.String]]:
        return {str(i): pl.String for i in range(len(self._all_names))}

    def _parse_regular(self, chunk: str) -> tuple[pl.DataFrame, np.ndarray, int] | None:
        """Parse with Polars if every line is one whole row. It pads short rows silently, so separators are counted."""
        data, width = chunk.encode(), len(self._all_names)
        n_quotes = count_byte(data, '"') if self._has_quoting else 0
        if width == 1 or self.separator == " " or n_quotes % 2 or (n_quotes and self.separator + ' "' in chunk):
            return None
        try:
            frame = pl.read_csv(
                data,
                has_header=False,
                separator=self._delimiter,
                quote_char='"' if self._has_quoting else None,
                schema=self._schema(),
            )
        except pl.exceptions.PolarsError:
            return None
        n_lines, n_separators = count_byte(data, "\n"), count_byte(data, self._delimiter)
        if n_quotes:
            n_separators -= sum(frame.select(pl.all().str.count_matches(self.separator, literal=True).sum()).row(0))
        if len(frame) != n_lines or n_separators != n_lines * (width - 1):
            return None
        return frame.rechunk(), np.arange(n_lines), n_lines

    def _parse_any(self, chunk: str, file: TextIO, first_line: int) -> tuple[pl.DataFrame, np.ndarray, int]:
        """Parse with the csv module, which knows its line, and reads on when the chunk ends inside quotes."""
        reader = self._reader(chain(io.StringIO(chunk), iter(lambda: read_line(file, self.path), "")))
        rows, lines, width, n_lines = [], [], len(self._all_names), chunk.count("\n")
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
        return (pl.DataFrame(rows, schema=self._schema(), orient="row"), np.array(lines, np.int64), reader.line_num)
