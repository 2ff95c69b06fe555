"""One column of a batch, read as ids or numbers, with errors that say where."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from uuid import UUID

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted, warn

MISSING_MARKERS = ["", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n"]
BOOLEANS = ["true", "false"]
_LARGEST = float(np.finfo(np.float32).max)
_EXACT_BITS: dict[object, int] = {pl.Float32: 24, pl.Float64: 53}  # of the whole numbers that a float holds
DURATION = r"^(-?\d+) days \+?(\d\d):(\d\d):(\d\d(?:\.\d+)?)$"  # as pandas writes one
_GROUP_MARK = r"[ \u00a0\u2009\u202f'’]"  # Unlike a point or a comma, these can only group thousands.
_GROUPED = rf"^[-+]?[1-9]\d{{0,2}}({_GROUP_MARK}\d{{3}})+([.,]\d+)?$"
_DECIMAL_COMMA = r"^[-+]?(\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+)$"  # any but 1,234, where it may group thousands


_STRIPPED = pl.first().str.strip_chars()
_LOWER = _STRIPPED.str.to_lowercase()
_CANONICAL = (
    pl.when(_LOWER.is_in(MISSING_MARKERS))
    .then(pl.lit(""))
    .when(_LOWER.is_in(BOOLEANS))
    .then(_LOWER)
    .otherwise(_STRIPPED.str.replace(r"^(-?\d+)\.0+$", "${1}"))
    .fill_null("")
)


def canonical(texts: pl.Series) -> pl.Series:
    """Tidy texts: no outer spaces, 7 for 7.0, lower-case booleans, and "" for what is missing.

    Ids are compared by a `Spelling`, which starts from this.
    """
    return texts.to_frame().select_seq(_CANONICAL).to_series()


def text_of_bytes(value: bytes) -> str:
    """Bytes are their UTF-8 text. Any others are written in hexadecimal, and 16 of them as a UUID is."""
    is_a_counter = len(value) == 16 and b"\0" in value.rstrip(b"\0") + value[:1]  # Text has zeros only as padding.
    with suppress(UnicodeDecodeError):
        if not is_a_counter:
            return value.decode()
    return str(UUID(bytes=value)) if len(value) == 16 else value.hex()


def _duration_seconds(texts: pl.Series) -> np.ndarray:
    parts = texts.str.extract_groups(DURATION).struct.unnest().cast(pl.Float64, strict=False).to_numpy()
    return parts @ np.array([86_400, 3600, 60, 1])


@dataclass(frozen=True)
class Cells:
    series: pl.Series
    place: Callable[[int], str]  # where the i-th cell is, such as "ads.csv, line 7"
    decimal: str = "."

    def __post_init__(self) -> None:
        if self.series.dtype.is_extension():  # such as a pandas period, which Arrow stores as a number
            object.__setattr__(self, "series", self.series.ext.storage())

    def __len__(self) -> int:
        return len(self.series)

    def holding(self, series: pl.Series) -> Cells:
        return replace(self, series=series.alias(self.series.name))

    def error(self, position: int, problem: str) -> FieldwiseError:
        value = self.series[int(position)]
        shown = "an empty cell" if value is None else quoted(value.to_list() if isinstance(value, pl.Series) else value)
        return FieldwiseError(f"{self.place(position)}, column {quoted(self.series.name)}: {shown} {problem}")

    def reject(self, bad: np.ndarray, problem: str) -> None:
        if bad.any():
            raise self.error(int(bad.argmax()), problem)

    def texts(self) -> pl.Series:
        """The cells as text, with "" for null. `canonical` or a `Spelling` finishes the job."""
        series = self.series
        if series.dtype.is_nested():
            raise self.error(
                series.is_null().arg_min() or 0,
                "is not a single value. Declare the column MultiValued, Sequence or Vector.",
            )
        if series.dtype.is_float():
            whole = series.cast(pl.Int128, strict=False)
            spelled = pl.when(whole.cast(series.dtype) == series).then(whole.cast(pl.String))
            series = pl.select(spelled.otherwise(series.cast(pl.String))).to_series()
        elif series.dtype == pl.Binary:
            distinct = series.drop_nulls().unique()
            texts = pl.Series([text_of_bytes(value) for value in distinct], dtype=pl.String)
            series = series.replace_strict(distinct, texts, default=None, return_dtype=pl.String)
        elif series.dtype == pl.Duration:
            series = series.dt.total_microseconds()
        series = series if series.dtype == pl.String else series.cast(pl.String)
        return series.fill_null("") if series.null_count() else series

    def ids(self) -> pl.Series:
        """As `texts`, with a warning if they are floats too large to have kept the ids that they were made from."""
        if bits := _EXACT_BITS.get(self.series.dtype.base_type()):
            sizes = self.series.abs()
            if ((sizes > 2.0**bits) & (sizes <= 2.0**64)).any():
                warn(
                    f"Column {quoted(self.series.name)} holds ids above 2**{bits} as floats, which lose their last "
                    "digits. One missing value does that in pandas: read the column as text, or with the dtype 'Int64'."
                )
        return self.texts()

    def parse_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """Float64 numbers, NaN where there is none, and a mask of the cells that hold something else."""
        dtype = self.series.dtype
        unreadable = np.zeros(len(self), bool)
        if dtype == pl.Duration:
            return self.series.dt.total_microseconds().cast(pl.Float64).to_numpy() / 1e6, unreadable
        if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
            return self.series.cast(pl.Float64).to_numpy(writable=True), unreadable
        texts = self.texts()
        if self.decimal == ",":  # Swapped, so that a point, which may group thousands, is not read.
            texts = texts.str.replace_many([",", "."], [".", ","])
        numbers = texts.cast(pl.Float64, strict=False).to_numpy(writable=True)
        retry = np.flatnonzero(np.isnan(numbers) & (texts != "").to_numpy())
        if len(retry):
            cleaned = canonical(texts.gather(retry)).replace({"true": "1", "false": "0"})
            cleaned = cleaned.str.replace("−", "-")
            is_clear = cleaned.str.contains(f"{_GROUPED}|{_DECIMAL_COMMA}")
            bare = cleaned.str.replace_all(_GROUP_MARK, "").str.replace(",", ".", literal=True)
            numbers[retry] = bare.zip_with(is_clear, cleaned).cast(pl.Float64, strict=False).to_numpy()
            if cleaned.str.contains(" days ", literal=True).any():
                numbers[retry] = np.fmin(numbers[retry], _duration_seconds(cleaned))
            unreadable[retry] = np.isnan(numbers[retry]) & (cleaned != "").to_numpy()
        return numbers, unreadable

    def numbers(self) -> np.ndarray:
        """Float64 numbers, NaN where missing."""
        numbers, unreadable = self.parse_numbers()
        if unreadable.any():
            position = int(unreadable.argmax())
            remedy = "Correct or empty the cell, or declare the column Categorical."
            if self.texts().slice(position, 1).str.contains(r"^[-+\s\d]*\d[.,' ][\d.,' ]+$").item():
                remedy = (
                    f"The decimal mark is taken to be {self.decimal!r}: set another with --decimal "
                    "(decimal= of fieldwise.Files), and save numbers without thousands separators."
                )
            raise self.error(position, f"is not a number. {remedy}")
        self.reject(np.abs(numbers) > _LARGEST, "is infinite or too large. Replace it, or empty the cell.")
        return numbers
