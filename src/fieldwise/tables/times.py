"""Cells that hold dates and times."""

import re

import numpy as np
import polars as pl

from fieldwise.errors import warn
from fieldwise.tables.cells import Cells, canonical

_DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"]
_CLOCKS = [" %H:%M:%S%.f", "", " %H:%M:%S%.f%#z", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M%#z"]
_DAY_OR_MONTH_FIRST = r"^(\d{1,2})[/-](\d{1,2})[/-]\d{4}"
LOOKS_LIKE_DATE = (
    r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{4}"
    r"|\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{4}|[A-Za-z]{3,9} \d{1,2},? \d{4})([ T]\d{1,2}:\d\d.*)?$"
)
LATEST_SECONDS = 1e11  # the year 5138; as milliseconds, 1973
UNITS = (1e3, 1e6, 1e9)  # milliseconds, microseconds and nanoseconds in a second
# Times written as digits, by their number of digits. Where two formats fit, the first is the commoner.
DIGIT_FORMATS = {
    "%Y%m": 6,
    "%y%m%d": 6,
    "%Y%m%d": 8,
    "%y%m%d%H": 8,
    "%Y%m%d%H": 10,
    "%Y%m%d%H%M": 12,
    "%Y%m%d%H%M%S": 14,
}
_SAMPLE_ROWS = 2000  # enough to show a unit, and few enough to cost nothing
_CENTURIES = (-2_208_988_800, 4_102_444_800)  # the seconds of 1900 and 2100


def _seconds(times: pl.Series) -> np.ndarray:
    return times.dt.epoch("ms").cast(pl.Float64).to_numpy() / 1000


def units_of(numbers: np.ndarray) -> np.ndarray:
    """How many of each number's unit make a second: it is the largest unit that puts the time before the year 5138."""
    return np.array([1, *UNITS])[np.searchsorted(LATEST_SECONDS * np.array([1, *UNITS[:-1]]), np.abs(numbers))]


def from_epoch(numbers: np.ndarray, least_unit: float = 1) -> np.ndarray:
    """Seconds, from numbers that count seconds, milliseconds, microseconds or nanoseconds since 1970."""
    units = np.maximum(units_of(numbers), least_unit)
    return np.where(units > 1, np.floor(numbers / (units / 1000)) / 1000, numbers)  # to the millisecond, as dates are


def least_unit_of(cells: Cells) -> float | None:
    """The unit of most of a column's numbers if some are too small to show it, or else 1. None if it is empty."""
    head = cells.holding(cells.series.drop_nulls().head(_SAMPLE_ROWS))
    if head.series.dtype.is_temporal():
        return 1.0
    numbers, are_words = head.parse_numbers()
    units = np.sort(units_of(numbers[np.isfinite(numbers) & (numbers != 0)]))
    if not len(units):
        return 1.0 if are_words.any() else None
    usual = float(units[len(units) // 2])
    return usual if units[0] < usual else 1.0


def _parsed(texts: pl.Series, pattern: str) -> np.ndarray:
    """The seconds of each text, or NaN. Polars wants a day with a month, and minutes with an hour."""
    if pattern in DIGIT_FORMATS:  # A column of numbers has lost the zero of the year 09.
        texts = texts.str.zfill(DIGIT_FORMATS[pattern]) if pattern.startswith("%y") else texts
        texts = texts.set(texts.str.len_bytes() != DIGIT_FORMATS[pattern], "")
    for given, needed, added, default in (("HIkl", "MRTXr", "%M", "00"), ("mbBh", "dejDFx", "%d", "01")):
        if re.search(f"%-?[{given}]", pattern) and not re.search(f"%-?[{needed}]", pattern):
            texts, pattern = texts + f" {default}", f"{pattern} {added}"
    return _seconds(texts.str.to_datetime(pattern, strict=False, time_unit="ms"))


def digit_format(values: np.ndarray) -> str | None:
    """The format in which all of some distinct, rising numbers are times from 1900 to 2099, if there is one."""
    if not 1e5 <= values[0] <= values[-1] < 1e14 or (values % 1).any():
        return None
    for pattern, n_digits in DIGIT_FORMATS.items():
        if 10 ** (n_digits - 1) <= values[0] and values[-1] < 10**n_digits:
            seconds = _parsed(pl.Series(values.astype(np.int64)).cast(pl.String), pattern)
            if ((seconds >= _CENTURIES[0]) & (seconds < _CENTURIES[1])).all():
                return pattern
    return None


def format_of(cells: Cells) -> str | None:
    """The format of a column of times, if they are digits. Warns of other numbers that are too small for times."""
    if cells.series.dtype.is_temporal():
        return None
    numbers, are_words = cells.parse_numbers()
    values = np.unique(numbers[np.isfinite(numbers)])
    if are_words.any() or not len(values):
        return None
    pattern = digit_format(values)
    if pattern is None and 1000 <= values[0] <= values[-1] < 1e8:
        problem = "is read as seconds since 1970. If it is a date written as digits, give Timestamp a format."
        warn(str(cells.error(int(np.isfinite(numbers).argmax()), problem)))
    return pattern


def day_comes_first(cells: Cells) -> bool | None:
    """Whether dates such as 01/02/2024 start with the day. None if the cells do not tell."""
    if cells.series.dtype != pl.String:
        return None
    parts = cells.series.str.strip_chars().str.extract_groups(_DAY_OR_MONTH_FIRST).struct.unnest()
    first, second = (bool((part.cast(pl.Int32) > 12).any()) for part in parts)
    return first if first != second else None


def seconds_of(
    cells: Cells, pattern: str | None = None, day_first: bool | None = None, least_unit: float = 1
) -> np.ndarray:
    """Seconds since 1970, NaN where missing. A time with a zone is moved to UTC."""
    if cells.series.dtype in (pl.Date, pl.Datetime):
        return _seconds(cells.series)
    texts = canonical(cells.texts())
    seconds = np.full(len(cells), np.nan)
    pending = np.flatnonzero((texts != "").to_numpy())

    def read(spellings: pl.Series, pattern: str) -> np.ndarray:
        seconds[pending] = _parsed(spellings.gather(pending), pattern)
        return pending[np.isnan(seconds[pending])]

    if pattern is not None:
        try:
            pending = read(texts, pattern)
        except pl.exceptions.PolarsError as error:
            raise cells.error(0, f"cannot be read with the format {pattern!r}: {error}") from None
    else:
        seconds[pending] = from_epoch(texts.gather(pending).cast(pl.Float64, strict=False).to_numpy(), least_unit)
        cells.reject(np.abs(seconds) > LATEST_SECONDS, "is too large for a time, even in nanoseconds since 1970.")
        pending = pending[np.isnan(seconds[pending])]
    if len(pending):
        day_first = day_comes_first(cells) if day_first is None else day_first
        ordered = {True: ["%d/%m/%Y", "%d-%m-%Y"], False: ["%m/%d/%Y", "%m-%d-%Y"], None: []}[day_first]
        spellings = texts.str.replace(r"(\d)T(\d)", "${1} ${2}").str.replace(r" ?(Z|UTC)$", "")
        # chrono would read 01/02/24 as the year 1.
        spellings = spellings.set(~texts.str.contains(LOOKS_LIKE_DATE), "")
        for candidate in (date + clock for date in [*ordered, *_DATES] for clock in _CLOCKS):
            if len(pending):
                pending = read(spellings, candidate)
    if len(pending):
        if day_first is None and texts.gather(pending[:1]).str.contains(_DAY_OR_MONTH_FIRST).item():
            raise cells.error(pending[0], "may start with the day or the month. Set day_first on its Timestamp.")
        raise cells.error(pending[0], "is not a known date. Write it as 2024-12-31, or give Timestamp a format.")
    return seconds


def instants_of(cells: Cells) -> np.ndarray:
    """Numbers that put the cells in order of time: the cells themselves, or the seconds of their dates."""
    numbers, not_numbers = cells.parse_numbers()
    return seconds_of(cells) if not_numbers.any() else numbers
