"""Times as graph nodes: numbers read by the rules of tables/times.py, and their parts in the calendar."""

import numpy as np

from fieldwise.features.coders.timestamps import FAR_SECONDS, TimestampCoder
from fieldwise.interop.onnx_export.cells import Columns
from fieldwise.interop.onnx_export.graph import Tensor
from fieldwise.tables.times import DIGIT_FORMATS, LATEST_SECONDS, UNITS

DAY = 86_400.0
_MARCH_OF_YEAR_0 = 719_468.0  # days before 1970


def units_of(numbers: Tensor) -> Tensor:
    units = numbers.filled(1.0)
    for unit in UNITS:
        units = (numbers.apply("Abs") > LATEST_SECONDS * unit / 1000).where(unit, units)
    return units


def months_of(days: Tensor) -> Tensor:
    """Whole months since 1970. Years are counted from March, so that the leap day ends them."""
    days = days + _MARCH_OF_YEAR_0
    era, day = days // 146_097.0, days % 146_097.0  # an era is 400 years
    # Take out a leap day for each 4 years, but not for each 100, and again for each 400.
    year = (day - day // 1460.0 + day // 36_524.0 - day // 146_096.0) // 365.0
    day_of_year = day - (year * 365.0 + year // 4.0 - year // 100.0)
    month = (day_of_year * 5.0 + 2.0) // 153.0  # From March on, every 5 months have 153 days.
    return (era * 400.0 + year - 1970.0) * 12.0 + month + 2.0


def _first_days(months: Tensor) -> Tensor:
    """The inverse of `months_of`."""
    year, month = (months - 2.0) // 12.0 + 1970.0, (months - 2.0) % 12.0
    return year * 365.0 + year // 4.0 - year // 100.0 + year // 400.0 + (month * 153.0 + 2.0) // 5.0 - _MARCH_OF_YEAR_0


def _from_digits(columns: Columns, name: str, pattern: str, numbers: Tensor, otherwise: Tensor) -> Tensor:
    """Reads those of the numbers that have the format's number of digits and a year from 1900 to 2099."""
    year, parts = numbers, {"d": numbers.filled(1.0)} | dict.fromkeys("HMS", numbers.filled(0.0))
    for part in pattern.split("%")[:1:-1]:
        year, parts[part] = year // 100.0, year % 100.0
    if pattern.startswith("%y"):
        are_digits, year = year < 100.0, year + (year < 70.0).where(2000.0, 1900.0)
    else:
        are_digits = (year >= 1900.0) & (year < 2100.0)
    months = (year - 1970.0) * 12.0 + parts["m"] - 1.0
    days = _first_days(months) + parts["d"] - 1.0
    is_a_date = months_of(days).equals(months) & (parts["m"] > 0.0) & (parts["m"] < 13.0)
    is_a_time = is_a_date & (parts["H"] < 24.0) & (parts["M"] < 60.0) & (parts["S"] < 61.0)
    columns.reject(name, are_digits & ~is_a_time, f"is no time in the format {pattern}.")
    return are_digits.where(days * DAY + parts["H"] * 3600.0 + parts["M"] * 60.0 + parts["S"], otherwise)


def seconds_of(coder: TimestampCoder, columns: Columns) -> Tensor:
    """Gives seconds since 1970, with NaN where missing."""
    numbers = columns.numbers(coder.source)
    units = units_of(numbers).apply("Max", np.float64(coder.least_unit or 1))
    seconds = (units > 1.0).where((numbers / (units / 1000.0)).apply("Floor") / 1000.0, numbers)
    columns.reject(coder.source, seconds.apply("Abs") > LATEST_SECONDS, "is too large for a time.")
    if coder.may_meet_small_milliseconds:
        first, last = map(float, coder.span)
        is_far = ((numbers < first - FAR_SECONDS) | (numbers > last + FAR_SECONDS)) & numbers.equals(seconds)
        return (is_far & (numbers >= 1000 * first) & ~(numbers > 1000 * last)).where(numbers / 1000.0, seconds)
    if coder.kind.format in DIGIT_FORMATS:
        return _from_digits(columns, coder.source, str(coder.kind.format), numbers, seconds)
    return seconds
