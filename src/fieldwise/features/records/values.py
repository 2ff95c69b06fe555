"""Common Python values, read as `tables.cells` would read them in a column. Any other is left to it."""

import re
from datetime import UTC, date, datetime, timedelta
from math import nan
from typing import Any

import numpy as np

from fieldwise.limits import MAX_LIST_LENGTH
from fieldwise.tables.spelling import FIRST, SPACES

_DECIMAL = re.compile(r"-?\d{1,30}(\.\d{1,30})?", re.ASCII)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T][012]\d:\d\d:\d\d(\.\d{1,6})?(Z|[-+][01]\d:[0-5]\d)?)?", re.ASCII)
_INTEGERS = {int, np.int64, np.int32}
_NUMBERS = {*_INTEGERS, float, np.float64, np.float32, bool, type(None)}
_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)


class NeedsBatchEncoder(Exception):
    """A value that only the batch encoder may read, or refuse."""


Unusual = NeedsBatchEncoder


def text_of(value: Any) -> str:
    """As `Cells.texts`, up to a `Spelling`."""
    kind = type(value)
    if kind in (str, np.str_, bool) or (kind in _INTEGERS and -(10**30) < value < 10**30):
        return str(value)
    if value is None:
        return ""
    # Polars and Python agree on the digits of a float, but not on when and how to write an exponent.
    if kind in (float, np.float64) and (1e-4 <= abs(value) < 1e15 or value == 0 or value != value):
        return str(int(value) if value.is_integer() else value)
    raise NeedsBatchEncoder


tidy = FIRST.of  # as `cells.canonical`


def _number_of(value: Any) -> Any:
    if type(value) in _NUMBERS:
        return value
    if type(value) is str and _DECIMAL.fullmatch(value):
        return float(value)
    if type(value) is str and not tidy(value):
        return nan
    raise NeedsBatchEncoder


def numbers_of(cells: Any) -> np.ndarray:
    """As `Cells.parse_numbers`."""
    try:
        return np.array(cells if _NUMBERS.issuperset(map(type, cells)) else list(map(_number_of, cells)), np.float64)
    except OverflowError:
        raise NeedsBatchEncoder from None


def seconds_of(value: Any) -> float:
    """As `times.seconds_of` without a format: epoch seconds, ISO 8601 text, a date, or a time without a zone."""
    if type(value) is date or (type(value) is datetime and value.tzinfo is None):
        value = value.isoformat()
    if type(value) is str and _ISO_TIME.fullmatch(value):
        try:
            time = datetime.fromisoformat(value)
        except ValueError:
            raise NeedsBatchEncoder from None
        if time.year <= 1970:  # Before the epoch, Polars rounds text and times differently.
            raise NeedsBatchEncoder
        return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MILLISECOND / 1000
    seconds = _number_of(value)
    if seconds is None:
        return nan
    if type(seconds) in (bool, np.float32) or abs(seconds) > 1e11:
        raise NeedsBatchEncoder
    return seconds


def lists_of(cells: list, separator: str) -> list[Any]:
    """As `lists.items_of`: each cell's items, from a column of lists or a column of separated text."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {list, tuple, np.ndarray} and all(getattr(cell, "ndim", 1) == 1 for cell in cells):
        lists = [() if cell is None else cell for cell in cells]
    elif kinds == {str} and separator != " ":
        texts = [tidy(cell or "") for cell in cells]
        if any(text.startswith("[") for text in texts):
            raise NeedsBatchEncoder
        lists = [text.split(separator) if text else () for text in texts]
    else:
        raise NeedsBatchEncoder
    if max(map(len, lists)) > MAX_LIST_LENGTH:
        raise NeedsBatchEncoder
    return lists


def ids_of(items: Any) -> list[str]:
    """The texts of the items that are not blank."""
    return [text for text in map(text_of, items) if text.strip(SPACES)]
