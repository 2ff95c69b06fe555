"""Cells that hold dates and times."""

import numpy as np
import polars as pl

from fieldwise.tables.cells import Cells, canonical

_DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"]
_CLOCKS = [" %H:%M:%S%.f", "", " %H:%M:%S%.f%#z", " %H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M%#z"]
_DAY_OR_MONTH_FIRST = r"^(\d{1,2})[/-](\d{1,2})[/-]\d{4}"
LOOKS_LIKE_DATE = (
    r"^(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{4}"
    r"|\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{4}|[A-Za-z]{3,9} \d{1,2},? \d{4})([ T]\d{1,2}:\d\d.*)?$"
)
LATEST_SECONDS = 1e11  # the year 5138


def _seconds(times: pl.Series) -> np.ndarray:
    return times.dt.epoch("ms").cast(pl.Float64).to_numpy() / 1000


def day_comes_first(cells: Cells) -> bool | None:
    """Whether dates such as 01/02/2024 start with the day. None if the cells do not tell."""
    if cells.series.dtype != pl.String:
        return None
    parts = cells.series.str.strip_chars().str.extract_groups(_DAY_OR_MONTH_FIRST).struct.unnest()
    first, second = (bool((part.cast(pl.Int32) > 12).any()) for part in parts)
    return first if first != second else None


def seconds_of(cells: Cells, pattern: str | None = None, day_first: bool | None = None) -> np.ndarray:
    """Seconds since 1970, NaN where missing. A time with a zone is moved to UTC."""
    if cells.series.dtype in (pl.Date, pl.Datetime):
        return _seconds(cells.series)
    texts = canonical(cells.texts())
    seconds = np.full(len(cells), np.nan)
    pending = np.flatnonzero((texts != "").to_numpy())

    def read(spellings: pl.Series, pattern: str) -> np.ndarray:
        times = spellings.gather(pending).str.to_datetime(pattern, strict=False, time_unit="ms")
        seconds[pending] = _seconds(times)
        return pending[np.isnan(seconds[pending])]

    if pattern is not None:
        try:
            pending = read(texts, pattern)
        except pl.exceptions.PolarsError as error:
            raise cells.error(0, f"cannot be read with the format {pattern!r}: {error}") from None
    else:
        seconds[pending] = texts.gather(pending).cast(pl.Float64, strict=False).to_numpy()
        cells.reject(np.abs(seconds) > LATEST_SECONDS, "is too large for epoch seconds. Divide milliseconds by 1000.")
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
