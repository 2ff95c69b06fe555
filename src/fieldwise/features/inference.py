"""Guess a column's kind from its first values: by its type, then by its data and the target, and last by its name."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from fieldwise.errors import quoted, warn
from fieldwise.features import id_trial, kinds
from fieldwise.features.coders.categories import CJK
from fieldwise.features.id_trial import Evidence
from fieldwise.tables.cells import DURATION, Cells, canonical
from fieldwise.tables.lists import BRACKETED, items_of
from fieldwise.tables.times import LOOKS_LIKE_DATE, digit_format, from_epoch
from fieldwise.tables.vectors import holds_spark_vectors

_ID_WORDS = {"id", "uid", "uuid", "guid", "zip", "zipcode", "postcode", "code", "key", "sku", "hash", "ip", "phone"}
_LEADING_ID_WORDS = {"id", "uid", "zip", "sku", "code"}  # as in id_cliente and code_postal
_EMPTY_WORDS = {"number", "num", "no", "nr", "address"}  # They add nothing to phone_number or ip_address.
_THINGS = {"user", "item", "movie", "product", "customer", "ad", "site", "app", "store", "category", "resource"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "at"}
_PERIOD_WORDS = {"hour", "day", "month", "dt", "period"}
_FEW_VALUES = 20
_ROWS_FOR_BINS = 1000
ROWS_TO_BE_SURE = 1000  # In fewer, ids may not repeat, and so look like quantities or like row numbers.
_HEAD_ROWS = 2000  # enough to show how a column is written
_LEAST_GAIN = 0.005  # of the target's variance, for a second field. Less is lost again in the noise that it brings.
_NAMED_TIMES = (3e8, 4e9)  # seconds, from 1979 to 2096
_UNNAMED_TIMES = (7.9e8, 2.2e9)  # from 1995 to 2039
_A_WORD = rf"[{CJK}]{{2}}|[^\s{CJK}]*[\p{{L}}--{CJK}][^\s{CJK}]*"  # Words there average about two characters.


@dataclass(frozen=True)
class Guess:
    kind: kinds.Kind
    second: kinds.Kind | None = None  # another field for the same column, where it is used both ways
    otherwise: kinds.Kind | None = None  # its kind but for the target's evidence of ids, if that decided
    is_tentative: bool = False  # whole numbers, taken for quantities on too few rows


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower()) or [""]


def _is_named_like_an_id(name: str) -> bool:
    words = _words(name)
    joined, last = "".join(words), words[-2] if len(words) > 1 and words[-1] in _EMPTY_WORDS else words[-1]
    return (
        last in _ID_WORDS
        or words[0] in _LEADING_ID_WORDS
        or not _THINGS.isdisjoint([joined, joined.removesuffix("id")])
    )


def _is_jagged(values: np.ndarray, counts: np.ndarray) -> bool:
    """A quantity's common values have neighbours that are about as common. An id's do not."""
    if len(values) <= _FEW_VALUES or values[0] < 0:
        return False
    if values[counts.argmax()] == 0 and counts.max() > counts.sum() / 2:  # an amount that is mostly none
        return False
    common = np.argsort(-counts, kind="stable")[:30]
    common = common[counts[common] >= 20]
    telling = common[~_are_round(values[common])]
    if len(telling) < max(3, 0.4 * len(common)):
        return False
    if len(values) > np.ptp(values) / 2 and values[-1] <= 200:  # ages, hours and the like fill a short range
        return False
    step = np.gcd.reduce(np.diff(values).astype(np.int64))
    count_of = dict(zip(values.tolist(), counts.tolist(), strict=True))
    above = np.array([count_of.get(value + step, 0) for value in values[telling].tolist()])
    return bool(np.median(above / counts[telling]) < 0.25)


def _are_round(values: np.ndarray) -> np.ndarray:
    """Amounts gather at round values and at prices such as 199. Of ids, 3 in 10 are such."""
    return (values % 5 == 0) | (values % 10 == 9)


def _is_even(values: np.ndarray, counts: np.ndarray) -> bool:
    """Says whether each third of the range has a fair part of the rows, as with ids that were given out in turn."""
    thirds = np.histogram(values, 3, weights=counts)[0]
    return bool(thirds.min() > thirds.max() / 2)


def _counts_rows(values: np.ndarray, counts: np.ndarray) -> bool:
    return len(values) >= 50 and counts.max() == 1 and np.ptp(values) < 2 * len(values)


def _numbers_things(values: np.ndarray, counts: np.ndarray) -> bool:
    """Says whether they run from 0 or 1 without many gaps, and repeat, further than percentages go."""
    is_run = values[0] in (0, 1) and values[-1] > 100 and len(values) > 0.9 * values[-1]
    return bool(is_run and counts.mean() >= 3 and _is_even(values, counts))


def _time_kind(name: str, values: np.ndarray, counts: np.ndarray) -> kinds.Timestamp | None:
    words = set(_words(name))
    is_named, is_id = bool(words & _TIME_WORDS), _is_named_like_an_id(name)
    # Some 1 in 30 runs of digits is a date, so many that all are, over more than one month or day, are no chance.
    are_many = len(values) > _FEW_VALUES / 2 and np.ptp(values) > 100 and values[0] > 1e6
    if (are_many or is_named or (words & _PERIOD_WORDS and not is_id)) and (pattern := digit_format(values)):
        return kinds.Timestamp(format=pattern) if are_many or values[0] > 1e6 or pattern == "%Y%m" else None
    first, last = from_epoch(values[[0, -1]])
    earliest, latest = _NAMED_TIMES if is_named else _UNNAMED_TIMES
    if not (earliest < first <= last < latest and values[-1] < 100 * values[0]):
        return None
    # Ids of as many digits repeat, and times hardly do, unless they were rounded to the minute.
    look_like_times = len(values) > counts.sum() / 2 or not (from_epoch(values) % 60).any()
    are_times = len(values) > _FEW_VALUES and last - first > 3600 and look_like_times and not is_id
    return kinds.Timestamp() if is_named or (are_times and not (values % 1).any()) else None


def _quantity_kind(numbers: np.ndarray) -> kinds.Numeric | kinds.Binned:
    """Chooses between a line and bins for a column of quantities, with NaN where they are missing."""
    known = numbers[np.isfinite(numbers)]
    if len(numbers) < _ROWS_FOR_BINS or (n_distinct := len(np.unique(known))) <= 2:
        return kinds.Numeric()
    is_smooth = n_distinct > len(known) / 4 and abs(np.mean(known) - np.median(known)) < 0.2 * np.std(known)
    return kinds.Numeric() if is_smooth else kinds.Binned()


def measure_kind(cells: Cells) -> kinds.Kind:
    """Chooses the kind of a column that is declared to hold numbers: times or quantities, and never ids."""
    numbers = cells.numbers()
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    return (_time_kind(cells.series.name, values, counts) if len(values) else None) or _quantity_kind(numbers)


def _number_guess(name: str, numbers: np.ndarray, is_named: bool, outcomes: np.ndarray | None) -> Guess:
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if time := _time_kind(name, values, counts):
        return Guess(time)
    if (values % 1).any():
        return Guess(_quantity_kind(numbers))
    if np.abs(values).max() >= 1e15 or (is_named and _counts_rows(values, counts)) or _words(name)[-1] == "id":
        return Guess(kinds.Categorical())
    quantity, evidence = _quantity_kind(numbers), Evidence() if outcomes is None else id_trial.weigh(numbers, outcomes)
    is_named_so = _is_named_like_an_id(name)
    if _is_jagged(values, counts):
        return Guess(kinds.Categorical(), kinds.Binned() if evidence.has_trend and not is_named_so else None)
    if is_named_so:
        is_count = evidence.has_trend and not evidence.is_widespread and not _is_even(values, counts)
        return Guess(quantity if is_count else kinds.Categorical())
    return _tried_guess(values, counts, quantity, evidence)


def _tried_guess(values: np.ndarray, counts: np.ndarray, quantity: kinds.Kind, evidence: Evidence) -> Guess:
    """Whole numbers are ids if the target says so and they lie as ids do. In doubt they are used both ways."""
    act_as_ids = evidence.own_share > 0.5
    is_tentative = bool(counts.sum() < ROWS_TO_BE_SURE and values[0] >= 0 and values[-1] > _FEW_VALUES)
    if len(values) <= _FEW_VALUES:
        return Guess(kinds.Categorical(), None, quantity) if act_as_ids else Guess(quantity, is_tentative=is_tentative)
    is_even, is_dense = _is_even(values, counts), len(values) > np.ptp(values) / 4
    are_amounts = values[0] < 0 or _are_round(values).mean() > 0.8 or np.sum(counts == 1) > counts.sum() / 2
    if act_as_ids and (is_even or is_dense) and not are_amounts:
        return Guess(kinds.Categorical(), kinds.Binned() if evidence.has_trend or not is_even else None, quantity)
    ids_pay = evidence.gain > _LEAST_GAIN and (act_as_ids or evidence.is_widespread)
    # Ids that matter only in pairs show nothing in the trial.
    if ids_pay or (not evidence.has_trend and _numbers_things(values, counts)):
        return Guess(quantity, kinds.Categorical(), quantity)
    return Guess(quantity, is_tentative=is_tentative)


def _list_kind(cells: Cells, separator: str) -> kinds.Kind:
    rows, items = items_of(cells, separator)
    if len(items) and not items.series.dtype.is_nested():
        numbers, unreadable = items.parse_numbers()
        lengths = np.bincount(rows)
        if not unreadable.any() and len(np.unique(lengths[lengths > 0])) == 1 and (np.mod(numbers, 1) > 0).any():
            return kinds.Vector(separator=separator)
    return kinds.MultiValued(separator=separator)


def _phrase_guess(cells: Cells, head: pl.Series) -> Guess:
    """Phrases are text if many are new, as a category then says nothing. If many also repeat, they are both."""
    n_words = float(head.str.count_matches(_A_WORD).to_numpy().mean())
    if n_words < 2.5:  # names of people and places
        return Guess(kinds.Categorical())
    texts = canonical(cells.texts())
    counts = texts.filter(texts != "").unique_counts().to_numpy()
    share_new = np.count_nonzero(counts == 1) / counts.sum()  # Good and Turing's estimate for the next row
    if len(counts) <= _FEW_VALUES or (share_new < 0.2 and n_words < 8):
        return Guess(kinds.Categorical())
    return Guess(kinds.Text(word_pairs=True), kinds.Categorical() if share_new < 0.5 else None)


def _text_guess(cells: Cells, texts: pl.Series) -> Guess:
    def share(pattern: str) -> float:
        return int(texts.str.contains(pattern).sum()) / len(texts)

    if not share(r"[^0-9A-Za-z_]"):  # Each form below has some other character.
        return Guess(kinds.Categorical())
    if share(LOOKS_LIKE_DATE) > 0.9:
        return Guess(kinds.Timestamp())
    if share(DURATION) == 1:
        return Guess(_quantity_kind(cells.numbers()))
    if (share(BRACKETED) == 1 and share(r"[, '\"]|\[\]") > 0) or share(r"\|") > 0.1:
        return Guess(_list_kind(cells, "|"))
    if share(r"^[-+]?[$€£¥]\s?[\d.,\s]+$|^[-+]?[\d.,\s]+[%$€£]$") > 0.9 and texts.n_unique() > _FEW_VALUES:
        warn(
            f"Column {quoted(cells.series.name)} holds numbers with a unit, such as {quoted(texts[0])}, "
            "and is read as categories. Save them bare to use them as numbers."
        )
    return _phrase_guess(cells, texts) if share(rf"\s|[{CJK}]") else Guess(kinds.Categorical())


def _are_versions(texts: pl.Series) -> bool:
    """Says whether there are both 4.1 and 4.10, which as numbers would be one, and nothing like the amount 4.05."""
    if not texts.str.contains(r"^\d+\.[1-9]\d*0$").any() or not texts.str.contains(r"^\d+(\.[1-9]\d*)?$").all():
        return False
    distinct = texts.unique()
    return distinct.cast(pl.Float64, strict=False).n_unique() < len(distinct)


def _kind_of_type(cells: Cells) -> kinds.Kind | None:
    dtype = cells.series.dtype
    if dtype in (pl.List, pl.Array):
        return _list_kind(cells, "|")
    if dtype in (pl.Date, pl.Datetime):
        return kinds.Timestamp()
    if dtype in (pl.Categorical, pl.Enum, pl.Binary):
        return kinds.Categorical()
    if dtype == pl.Duration:
        return _quantity_kind(cells.numbers())
    return kinds.Vector() if holds_spark_vectors(cells.series) else None


def infer_kind(cells: Cells, is_named: bool, outcomes: np.ndarray | None = None) -> Guess | None:
    """Gives None if the cells are all missing. `outcomes` are those of `id_trial`, for the same rows."""
    if kind := _kind_of_type(cells):
        return Guess(kind)
    name = cells.series.name
    if not cells.series.dtype.is_numeric():
        head = canonical(cells.texts().head(_HEAD_ROWS))
        head = head.filter(head != "")
        if head.str.contains(r"^-?0\d+$").any() or _are_versions(head):
            return Guess(kinds.Categorical())
        if len(head) and head.str.contains(r"^([-+−]?[\d.,'’\s]+([eE][-+]?\d+)?|true|false)$").sum() < 0.5 * len(head):
            return _text_guess(cells, head)
    numbers, unreadable = cells.parse_numbers()
    known = numbers[np.isfinite(numbers)]
    if not unreadable.any():
        return _number_guess(name, numbers, is_named, outcomes) if len(known) else None
    texts = canonical(cells.texts())
    grouped = texts.str.contains(r"^[-+]?\d{1,3}([,.' ]\d{3})+([.,]\d+)?$|^[-+]?\d+[.,]\d+$").to_numpy() & unreadable
    n_words = np.count_nonzero(unreadable & ~grouped)
    if _is_named_like_an_id(name) or n_words > max(0.2 * len(known), len(known) > 1):
        return _text_guess(cells, texts.filter(texts != ""))
    if len(np.unique(known)) > _FEW_VALUES or n_words <= 1:
        cells.numbers()  # raises, with the place of the stray word
    warn(str(cells.error(int(unreadable.argmax()), "is not a number, so the column is read as categories.")))
    return Guess(kinds.Categorical())
