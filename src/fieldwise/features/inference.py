"""Guess a column's kind from its name and its first values."""

import re

import numpy as np
import polars as pl

from fieldwise.errors import quoted, warn
from fieldwise.features import kinds
from fieldwise.tables.cells import Cells, canonical
from fieldwise.tables.lists import BRACKETED, items_of
from fieldwise.tables.times import LOOKS_LIKE_DATE

_ID_WORDS = {"id", "uid", "uuid", "guid", "zip", "zipcode", "postcode", "code", "key", "sku", "hash", "ip", "phone"}
_THINGS = {"user", "item", "movie", "product", "customer", "ad", "site", "app", "store", "category", "resource"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "at"}
_FEW_VALUES = 20
_ROWS_FOR_BINS = 1000


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower()) or [""]


def _is_named_like_an_id(name: str) -> bool:
    words = _words(name)
    joined = "".join(words)
    return bool({words[0], words[-1]} & _ID_WORDS) or joined in _THINGS or joined.removesuffix("id") in _THINGS


def _is_jagged(numbers: np.ndarray) -> bool:
    """A quantity's common values have neighbours that are about as common. An id's do not."""
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) <= _FEW_VALUES or values[0] < 0:
        return False
    if values[counts.argmax()] == 0 and counts.max() > len(numbers) / 2:  # an amount that is mostly none
        return False
    # Amounts gather at round values and at prices such as 199, so those prove nothing.
    common = np.argsort(-counts, kind="stable")[:30]
    common = common[counts[common] >= 20]
    telling = common[(values[common] % 5 != 0) & (values[common] % 10 != 9)]
    if len(telling) < max(3, 0.4 * len(common)):
        return False
    if len(values) > np.ptp(values) / 2 and values[-1] <= 200:  # ages, hours and the like fill a short range
        return False
    step = np.gcd.reduce(np.diff(values).astype(np.int64))
    count_of = dict(zip(values.tolist(), counts.tolist(), strict=True))
    above = np.array([count_of.get(value + step, 0) for value in values[telling].tolist()])
    return bool(np.median(above / counts[telling]) < 0.25)


def _counts_rows(numbers: np.ndarray) -> bool:
    return len(numbers) >= 50 and len(np.unique(numbers)) == len(numbers) and np.ptp(numbers) < 2 * len(numbers)


def _number_kind(name: str, numbers: np.ndarray, n_rows: int, is_named: bool) -> kinds.Kind:
    if _TIME_WORDS & set(_words(name)) and numbers.min() > 3e8 and numbers.max() < 4e9:
        return kinds.Timestamp()
    if (numbers == np.round(numbers)).all() and (
        _is_named_like_an_id(name)
        or np.abs(numbers).max() >= 1e15
        or _is_jagged(numbers)
        or (is_named and _counts_rows(numbers))
    ):
        return kinds.Categorical()
    n_distinct = len(np.unique(numbers))
    if n_rows < _ROWS_FOR_BINS or n_distinct <= 2:
        return kinds.Numeric()
    is_smooth = n_distinct > len(numbers) / 4 and abs(np.mean(numbers) - np.median(numbers)) < 0.2 * np.std(numbers)
    return kinds.Numeric() if is_smooth else kinds.Binned()


def _list_kind(cells: Cells, separator: str) -> kinds.Kind:
    rows, items = items_of(cells, separator)
    if len(items) and not items.series.dtype.is_nested():
        numbers, unreadable = items.parse_numbers()
        lengths = np.bincount(rows)
        if not unreadable.any() and len(np.unique(lengths[lengths > 0])) == 1 and (np.mod(numbers, 1) > 0).any():
            return kinds.Vector(separator=separator)
    return kinds.MultiValued(separator=separator)


def _text_kind(cells: Cells, texts: pl.Series) -> kinds.Kind:
    def share(pattern: str) -> float:
        return int(texts.str.contains(pattern).sum()) / len(texts)

    if share(LOOKS_LIKE_DATE) > 0.9:
        return kinds.Timestamp()
    if share(BRACKETED) == 1 and share(r"[, ]|\[\]") > 0:
        return _list_kind(cells, "|")
    if share(r"\|") > 0.1:
        return _list_kind(cells, "|")
    if share(r"^[-+]?[$€£¥] ?[\d.,]+$|^[-+]?[\d.,]+ ?[%$€£]$") > 0.9 and texts.n_unique() > _FEW_VALUES:
        warn(
            f"Column {quoted(cells.series.name)} holds numbers with a unit, such as {quoted(texts[0])}, "
            "and is read as categories. Save them bare to use them as numbers."
        )
    return kinds.Categorical()


def infer_kind(cells: Cells, is_named: bool) -> kinds.Kind | None:
    """None if the cells are all missing."""
    name, dtype = cells.series.name, cells.series.dtype
    if dtype in (pl.List, pl.Array):
        return _list_kind(cells, "|")
    if dtype in (pl.Date, pl.Datetime):
        return kinds.Timestamp()
    if dtype in (pl.Categorical, pl.Enum):
        return kinds.Categorical()
    if not dtype.is_numeric():
        head = canonical(cells.texts().head(2000))
        if head.str.contains(r"^-?0\d+$").any():
            return kinds.Categorical()
        head = head.filter(head != "")
        if len(head) and head.str.contains(r"^([-+−]?[\d.,' ]+([eE][-+]?\d+)?|true|false)$").sum() < 0.5 * len(head):
            return _text_kind(cells, head)
    numbers, unreadable = cells.parse_numbers()
    numbers = numbers[np.isfinite(numbers)]
    if not unreadable.any():
        return _number_kind(name, numbers, len(cells), is_named) if len(numbers) else None
    texts = canonical(cells.texts())
    grouped = texts.str.contains(r"^[-+]?\d{1,3}([,.' ]\d{3})+([.,]\d+)?$|^[-+]?\d+[.,]\d+$").to_numpy() & unreadable
    n_words = np.count_nonzero(unreadable & ~grouped)
    if _is_named_like_an_id(name) or n_words > max(0.2 * len(numbers), len(numbers) > 1):
        return _text_kind(cells, texts.filter(texts != ""))
    if len(np.unique(numbers)) > _FEW_VALUES or n_words <= 1:
        cells.numbers()  # raises, with the place of the stray word
    warn(str(cells.error(int(unreadable.argmax()), "is not a number, so the column is read as categories.")))
    return kinds.Categorical()
