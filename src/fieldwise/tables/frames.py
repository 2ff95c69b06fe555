"""Data frames, arrays and lists of rows."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.tables.table import BATCH_CELLS, Batch, Table, check_names
from fieldwise.tables.vectors import is_spark_vector, spark_vectors

PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # what Arrow calls an index that has no name
_LISTS = (list, tuple, set, frozenset, np.ndarray)


def _from_objects(name: str, values: list) -> pl.Series:
    """Python values of any mix of types. Where they differ, all become text, which loses no id."""
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, _LISTS) for kind in kinds):
        if joined := next((v for v in values if isinstance(v, str) and re.search("[|,;]", v)), None):
            raise FieldwiseError(
                f"Column {quoted(name)} has both lists and text such as {quoted(joined)}. Use one form."
            )
        lists = [list(v) if isinstance(v, _LISTS) else [] if v is None or v != v else [v] for v in values]
        items = _from_objects(name, [item for items in lists for item in items])
        rows = np.repeat(np.arange(len(lists)), [len(items) for items in lists])
        grouped = pl.DataFrame({"row": rows, "items": items}).group_by("row", maintain_order=True).agg("items")
        every = pl.DataFrame({"row": np.arange(len(lists))}).join(grouped, "row", "left", maintain_order="left")
        return every["items"].alias(name)
    if kinds == {dict} and all(value is None or is_spark_vector(value) for value in values):
        return spark_vectors(name, values)
    if len(kinds) <= 1:
        try:
            series = pl.Series(name, values)
            if not series.dtype.is_object() and not series.dtype.is_nested():
                return series
        except (TypeError, OverflowError, RuntimeError):  # the last for a decimal of over 38 digits
            pass
    return pl.Series(name, [None if value is None else _spelled(value) for value in values], pl.String)


def _spelled(value: object) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _is_wide_decimal(column: Any) -> bool:
    """Says whether a PyArrow column holds 256-bit decimals, for which Polars has no type."""
    return str(getattr(column, "type", "")).startswith("decimal256")


def _is_categorical(column: Any) -> bool:
    """Says whether a pandas or PyArrow column is declared to hold categories. Polars forgets that of numbers."""
    return str(getattr(column, "dtype", getattr(column, "type", ""))).startswith(("category", "dictionary"))


def is_one_row(data: dict) -> bool:
    """A dict with only collections in it is taken for columns."""
    for value in data.values():
        if isinstance(value, str | bytes) or not hasattr(value, "__len__") or is_spark_vector(value):
            return True
    return not data


def series_of(name: str, values: Any) -> pl.Series:
    """Any one-dimensional collection as a Polars series. pandas needs no PyArrow here."""
    if isinstance(values, pl.Series):
        return values.alias(name)
    import narwhals as nw  # slow to load, and files do without it

    if nw.dependencies.is_pandas_series(values):
        if not isinstance(values.dtype, np.dtype) or values.dtype == object:
            if getattr(values.dtype, "tz", None) is None:
                return _from_objects(name, values.to_numpy(object, na_value=None).tolist())
            values = values.dt.tz_convert(None)
        values = values.to_numpy()
    elif hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        return pl.Series(name, values.cast("string") if _is_wide_decimal(values) else values)
    elif isinstance(values, list | tuple):
        return _from_objects(name, [v.item() if isinstance(v, np.generic) else v for v in values])
    values = np.asarray(values)
    if values.dtype.kind == "c":
        raise FieldwiseError(f"Complex data not supported, in column {quoted(name)}. Give the parts as two columns.")
    if values.dtype.kind in "OS":
        return series_of(name, (values.astype(str) if values.dtype.kind == "S" else values).tolist())
    if values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]")
    return pl.Series(name, values)


class Frame(Table):
    """Columns in memory, converted only when asked for."""

    labels: list[int] | None = None  # those of a pandas frame's columns, if they are whole numbers

    def __init__(self, columns: dict[str, Any], n_rows: int, is_named: bool = True) -> None:
        self.names = check_names(list(columns), self.label)
        self.is_named, self.n_rows = is_named, n_rows
        self._columns = columns
        self.types = {name: "token" for name, column in columns.items() if _is_categorical(column)}

    def by_labels(self, labels: list[int], names: list[str]) -> "Frame":
        """Gives the columns that have `labels`, under the `names` that go with those."""
        own = dict(zip(self.labels or (), self._columns.values(), strict=True))
        return Frame({name: own[label] for label, name in zip(labels, names, strict=True) if label in own}, self.n_rows)

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        whole = {}
        for name, stored in self.match(names).items():
            self._columns[stored] = series_of(stored, self._columns[stored])
            whole[name] = self._columns[stored].alias(name)
        step = max(BATCH_CELLS // max(len(names), 8), 1)
        for start in range(0, self.n_rows, step):
            columns = {name: series.slice(start, step) for name, series in whole.items()}
            yield Batch(columns, np.arange(start, min(start + step, self.n_rows)))

    def to_numpy(self) -> np.ndarray:
        columns = [[batch.cells(name).numbers() for name in self.names] for batch in self.batches(self.names)]
        return np.concatenate([np.empty((0, len(self.names))), *map(np.column_stack, columns)])

    def hint(self) -> str:
        return "" if self.is_named else " An array's columns are named x0, x1, and so on."


def open_frame(data: Any) -> Frame:
    """A pandas, Polars or Arrow frame, a dict of columns, a list of dicts, or a two-dimensional array."""
    import narwhals as nw

    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if nw.dependencies.is_pandas_dataframe(data):
        is_named = not all(isinstance(name, int | np.integer) for name in data.columns)
        names = check_names([str(name) if is_named else f"x{i}" for i, name in enumerate(data.columns)], "the frame")
        frame = Frame({name: data.iloc[:, i] for i, name in enumerate(names)}, len(data), is_named)
        frame.labels = None if is_named else list(map(int, data.columns))
        return frame
    if nw.dependencies.is_pandas_series(data) and all(isinstance(name, str) for name in data.index):
        check_names(list(data.index), "the row")
        data = [data.to_dict()]
    if nw.dependencies.is_pyarrow_table(data):
        names = [name for name in check_names(data.column_names, "the table") if not PANDAS_INDEX.fullmatch(name)]
        return Frame({name: data[name] for name in names}, len(data))
    if isinstance(data, dict) and data and is_one_row(data):
        data = [data]
    if isinstance(data, pl.DataFrame) or hasattr(data, "__arrow_c_stream__"):
        table = pl.DataFrame(data)
        return Frame(table.to_dict(), len(table))
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        data = {name: [row.get(name) for row in data] for name in dict.fromkeys(key for row in data for key in row)}
    if isinstance(data, dict):
        lengths = {len(v) if hasattr(v, "__len__") and not isinstance(v, str) else -1 for v in data.values()}
        if len(lengths) != 1 or -1 in lengths:
            raise FieldwiseError("A dict must hold columns of one length. For a single row, pass [row].")
        return Frame({str(name): values for name, values in data.items()}, lengths.pop())
    array = np.array(data, object) if isinstance(data, list | tuple) else np.asarray(data)
    if array.ndim != 2:
        raise FieldwiseError(
            f"Expected a table, a path or a 2D array, got {array.ndim}D {type(data).__name__} instead. "
            "Reshape your data with reshape(-1, 1) for one column, or reshape(1, -1) for one row."
        )
    if array.shape[1] == 0:
        raise FieldwiseError(f"Found 0 feature(s) (shape={array.shape}) while a minimum of 1 is required.")
    return Frame({f"x{i}": array[:, i] for i in range(array.shape[1])}, len(array), is_named=False)
