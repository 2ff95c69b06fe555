"""JSON Lines: one object a line, whose keys are the columns. A key that a line lacks is missing in that row."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.tables.file_table import EmptyFileError, FileTable
from fieldwise.tables.frames import series_of
from fieldwise.tables.paths import suffix_of
from fieldwise.tables.table import Batch, check_names
from fieldwise.tables.text import Chunk, encoding_error, raw_chunks

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_FIRST_KEY = re.compile(r'\s*\{\s*"[^"\n]*"\s*:.*\}[ \t]*(\n|$)')
_VECTOR_FIELDS: dict[str, Any] = {
    "type": pl.Int8,
    "size": pl.Int32,
    "indices": pl.List(pl.Int32),
    "values": pl.List(pl.Float64),
}
_EXACT_FLOATS = 2.0**53  # Above this, a float cannot hold every whole number.
_HOW_TO_WRITE = "Write one whole object on each line, as pandas does with to_json(orient='records', lines=True)."


def is_json_lines(path: Path, head: str) -> bool:
    return suffix_of(path) in _SUFFIXES or bool(_FIRST_KEY.match(head))


def _is_spark_vector(keys: Sequence[str]) -> bool:
    return {"type", "values"} <= set(keys) <= set(_VECTOR_FIELDS)


def _leaves(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Name the values within nested objects by their paths, as in user.country. A Spark vector stays whole."""
    for key, value in fields.items():
        if isinstance(value, dict) and not _is_spark_vector(list(value)):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _column_names(fields: Sequence[pl.Field], prefix: str = "") -> Iterator[str]:
    for field in fields:
        if isinstance(field.dtype, pl.Struct) and not _is_spark_vector([inner.name for inner in field.dtype.fields]):
            yield from _column_names(field.dtype.fields, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def _columns(parts: Sequence[pl.Series], prefix: str = "") -> Iterator[pl.Series]:
    for series in parts:
        if series.dtype != pl.Struct:
            yield series.alias(prefix + series.name)
        elif _is_spark_vector(series.struct.fields):
            yield _whole_vectors(prefix + series.name, series)
        else:
            yield from _columns(series.struct.unnest().get_columns(), f"{prefix}{series.name}.")


def _whole_vectors(name: str, vectors: pl.Series) -> pl.Series:
    """Give Spark's vectors the four fields that they have in Parquet: its JSON leaves out those that are null."""
    present, column = vectors.struct.fields, pl.first()
    fields = {key: column.struct[key] if key in present else pl.lit(None) for key in _VECTOR_FIELDS}
    whole = pl.struct([field.cast(_VECTOR_FIELDS[key]).alias(key) for key, field in fields.items()])
    return vectors.to_frame().select(pl.when(column.is_not_null()).then(whole).alias(name)).to_series()


class JsonLinesFile(FileTable):
    """The whole file is searched for keys when it is opened, since writers leave out those whose value is null."""

    is_parsed = True

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self.encoding = encoding
        self._schemas: dict[int, pl.Schema] = {}  # of the chunks that Polars can read, by their first line
        names: dict[str, None] = {}
        for line, _, data in self._chunks():
            try:
                self._schemas[line] = schema = pl.scan_ndjson(data, infer_schema_length=None).collect_schema()
                names |= dict.fromkeys(_column_names(pl.Struct(schema).fields))
            except pl.exceptions.PolarsError:
                names |= {name: None for row in self._objects(data, line) for name in row}
            self.names = check_names(list(names), self.label)
        if not names:
            raise EmptyFileError(f"{path} is empty.")

    def hint(self) -> str:
        return f" {_HOW_TO_WRITE}" if all("." in name for name in self.names) else ""

    def _chunks(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields each chunk that is not blank, after its first line and its number of lines."""
        line = 1
        for raw in raw_chunks(self.path, self.encoding):
            chunk = Chunk.of(raw, self.path)
            if not (data := chunk.data.tobytes()).isspace():
                yield line, chunk.n_lines, data
            line += chunk.n_lines

    def _batches(self, names: Sequence[str]) -> Iterator[Batch]:
        wanted = self.match(names)
        for line, n_lines, data in self._chunks():
            n_rows, found = self._parse_regular(data, line, wanted) or self._parse_any(data, line, wanted)
            lines = np.arange(n_lines)
            if n_rows != len(lines):
                lines = np.flatnonzero([bool(text.strip()) for text in data.split(b"\n")])
            absent = pl.Series(dtype=pl.Null).extend_constant(None, n_rows)
            columns = {name: found.get(column, absent).alias(name) for name, column in wanted.items()}
            yield Batch(columns, line + lines, f"{self.path}, line")

    def _parse_regular(self, data: bytes, line: int, wanted: dict[str, str]) -> tuple[int, dict[str, pl.Series]] | None:
        """Parse with Polars, if it finds a type for each key that loses nothing."""
        if not (schema := self._schemas.get(line)):
            return None
        names = set(wanted.values())
        needed = {key: dtype for key, dtype in schema.items() if key in names or dtype == pl.Struct}
        try:
            frame = pl.read_ndjson(data, schema=needed or schema).rechunk()
            found = {series.name: series for series in _columns(frame.get_columns()) if series.name in names}
        except pl.exceptions.PolarsError:
            return None
        floats = (series.to_numpy() for series in found.values() if series.dtype == pl.Float64)
        return None if any((np.abs(numbers) >= _EXACT_FLOATS).any() for numbers in floats) else (len(frame), found)

    def _parse_any(self, data: bytes, line: int, wanted: dict[str, str]) -> tuple[int, dict[str, pl.Series]]:
        """Parse with the json module, which takes NaN and any mix of types, and read the values as those of dicts."""
        rows, found = list(self._objects(data, line)), {}
        for name in wanted.values():
            values = [row.get(name) for row in rows]
            if {type(value) for value in values} - {type(None)} == {dict}:
                found[name] = pl.Series(name, values, pl.Struct(_VECTOR_FIELDS), strict=False)
            else:
                found[name] = series_of(name, values)
        return len(rows), found

    def _objects(self, data: bytes, first_line: int) -> Iterator[dict[str, Any]]:
        for line, text in enumerate(data.split(b"\n"), first_line):
            if b"\0" in text:
                raise encoding_error(self.path, self.encoding)
            if not text.strip():
                continue
            try:
                row = json.loads(text)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise FieldwiseError(f"{self.path}, line {line} is not JSON ({cause}). {_HOW_TO_WRITE}") from None
            if not isinstance(row, dict):
                raise FieldwiseError(
                    f"{self.path}, line {line}: {quoted(text.decode())} is not an object. {_HOW_TO_WRITE}"
                )
            yield {name: None if value != value else value for name, value in _leaves(row)}  # NaN is missing
