"""Notices when a random validation split would mislead: the rows are in order of time, or come in sessions.

The order of the rows is the evidence. A table that was shuffled, though it has times, was most likely split at random
too, and its model will meet rows of the same days. A table that is sorted by user is no log of sessions. Where the
evidence falls short, the split stays random, and a hint says what to set.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, quoted, warn
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.features.labelled import Labelled
from fieldwise.features.vocabulary import KeyIndex, keys_of
from fieldwise.tables.times import instants_of
from fieldwise.training.progress import Progress
from fieldwise.training.settings import AUTO, Settings

_FEWEST_ROWS = 2000  # In fewer, the latest tenth is too small to choose anything by.
_HEAD_ROWS, _HEAD_CELLS = 200_000, 2_000_000  # enough to see a log's items come and go, in about a second
_MOST_TIMES = 2**12  # kept from each batch
_N_PAIRS = 10_000  # of rows, which tell the share that is in order to within 0.005
_IN_ORDER = 0.95  # of those pairs. Logs from several servers, or in daily files, are not sorted exactly.
_MOST_RESTARTS = 0.005  # of the steps from row to row, as where sorted files follow each other in another order
_MOST_FILES = 100  # More restarts are those of a table that is sorted by something else first.
_SHORT_LIFE = 0.3  # A value is short-lived if its rows span less than this share of what shuffled rows would.
_FEWEST_VALUES = 30  # that repeat, for their lives to mean anything
_IN_RUNS = 0.95  # the share of a column's runs that are their value's only one, if its rows come together
# Numbers that rise could be anything that a table is sorted by, and runs could be users. There the name decides.
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "hour", "day", "week", "month", "year", "period"}
_SESSION_WORDS = {"session", "visit", "request", "impression", "pageview", "query", "search", "basket", "cart"}
_TO_OVERRIDE = 'If new rows will be like a random sample of these, set validation="random" (--validation random).'


@dataclass(frozen=True)
class Noticed:
    values: dict[str, Any] = field(default_factory=dict)  # the settings of the split
    message: str = ""  # what was done; or without `values`, a hint

    def announced(self, progress: Progress) -> dict[str, Any]:
        """Gives the values. A change of split is a warning, so that a silent fit shows it too."""
        if self.message:
            (warn if self.values else progress.note)(self.message)
        return self.values


def is_left_open(settings: Settings, data: Labelled) -> bool:
    """Says whether nothing names a split. A stream needs none, as its later updates will learn the new ids."""
    is_named = settings.validation != AUTO or settings.validation_time or settings.validation_group or data.group
    return not (is_named or data.starts_a_stream)


def _is_named(name: str, words: set[str]) -> bool:
    own = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    return any(word.removesuffix("id") in words for word in own)


def _rising_share(values: np.ndarray) -> float:
    """Gives the share of pairs of rows with different values in which the later row has the larger; NaN if none."""
    earlier, later = np.sort(np.random.default_rng(0).integers(len(values), size=(2, _N_PAIRS)), axis=0)
    steps = values[later] - values[earlier]
    n_rising, n_falling = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return n_rising / (n_rising + n_falling) if n_rising + n_falling else np.nan


def _is_sorted(values: np.ndarray) -> bool:
    steps = np.diff(values)
    n_rises, n_falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    restarts_seldom = n_falls <= min(_MOST_RESTARTS * n_rises, _MOST_FILES)
    return bool(restarts_seldom or abs(_rising_share(values) - 0.5) >= _IN_ORDER - 0.5)


def _times_if_sorted(data: Labelled, name: str) -> np.ndarray | None:
    """Gives some times from all through the table, and a NaN if any is missing. It stops once they are out of order."""
    parts = []
    try:
        for batch in data.batches([name]):
            times = instants_of(batch.cells(name))
            parts += [times[:: len(times) // _MOST_TIMES + 1], times[np.isnan(times)][:1]]
            # One batch may be one day's rows, shuffled. So only the batches together can show that there is no order.
            if len(parts) == 16 and not _is_sorted(np.concatenate(parts)):
                return None
    except FieldwiseError:  # They are no times, or need a format that a split does not have.
        return None
    times = np.concatenate(parts)
    return times if len(np.unique(times[~np.isnan(times)])) > 2 and _is_sorted(times) else None


def _head(data: Labelled, names: list[str]) -> dict[str, np.ndarray]:
    """Numbers the values of each column in the first rows, in order of their first appearance."""
    indexes, parts, n_rows = {name: KeyIndex() for name in names}, [], 0
    for batch in data.batches(names):
        parts.append([indexes[name].add(keys_of(batch.cells(name).texts())) for name in names])
        if (n_rows := n_rows + len(batch)) >= min(_HEAD_ROWS, _HEAD_CELLS // len(names)):
            break
    return {name: np.concatenate(own) for name, *own in zip(names, *parts, strict=True)} if parts else {}


def _comes_in_runs(codes: np.ndarray) -> bool:
    n_values, n_runs = codes.max() + 1, np.count_nonzero(np.diff(codes)) + 1
    return bool(_IN_RUNS * n_runs <= n_values <= len(codes) / 2)


def _drifts(codes: np.ndarray) -> bool:
    """Says whether values come and go, with their lives overlapping all along, as the items of a log do.

    In a table that is sorted by region, the towns are short-lived too. But all of them end where their region does.
    """
    counts, positions = np.bincount(codes), np.arange(len(codes))
    firsts, lasts = np.full(len(counts), len(codes)), np.zeros(len(counts), int)
    np.minimum.at(firsts, codes, positions)
    np.maximum.at(lasts, codes, positions)
    if np.count_nonzero(counts > 1) < _FEWEST_VALUES:
        return False
    if_shuffled = len(codes) * (counts - 1) / (counts + 1)
    if (counts * (lasts - firsts)).sum() > _SHORT_LIFE * (counts * if_shuffled).sum():
        return False
    n_alive = np.cumsum(np.bincount(firsts, minlength=len(codes)) - np.bincount(lasts, minlength=len(codes)))
    middle = n_alive[len(codes) // 10 : -len(codes) // 10]
    return bool(np.median(middle) >= _FEWEST_VALUES / 3 and middle.min() >= np.median(middle) / 5)


def _is_sorted_by_target(data: Labelled) -> bool:
    numbers, not_numbers = next(data.batches([])).cells(data.target).parse_numbers()
    return not not_numbers.any() and len(np.unique(numbers)) > 2 and _is_sorted(numbers)


def notice(encoder: Encoder, data: Labelled, can_split_by_row: bool = True) -> Noticed:
    """Looks at the columns that a planned encoder reads, and at any ignored one that may tell the time."""
    coders = {coder.source: coder.kind for coder in reversed(encoder.coders) if isinstance(coder.source, str)}
    single = (kinds.Categorical, kinds.Numeric, kinds.Binned)
    ids = [name for name, kind in coders.items() if isinstance(kind, kinds.Categorical)]
    times = [name for name, kind in coders.items() if isinstance(kind, kinds.Timestamp)]
    numbers = [*(name for name, kind in coders.items() if isinstance(kind, single)), *encoder.left_out]
    named = [name for name in numbers if _is_named(name, _TIME_WORDS)]
    head = _head(data, [*ids, data.target]) if ids or times or named else {}
    if len(head.pop(data.target, ())) < _FEWEST_ROWS:
        return Noticed()

    last_rows = {"validation": "last"} if can_split_by_row else {}
    for name in [*times, *named]:
        if (sample := _times_if_sorted(data, name)) is None:
            continue
        values = {"validation_time": name}
        if np.isnan(sample).any():  # A split by time needs one in every row.
            values = last_rows if _rising_share(sample) >= _IN_ORDER else {}
        if values:
            reason = f"The rows are in order of {quoted(name)}, so the model is tuned to predict later rows."
            return Noticed(values, f"{reason} {_TO_OVERRIDE}")
    drifting = next((name for name, codes in head.items() if _drifts(codes)), None)
    if drifting and last_rows and not _is_sorted_by_target(data):
        reason = (
            f"The values of {quoted(drifting)} come and go as in a log, so the model is tuned to predict later rows."
        )
        return Noticed(last_rows, f"{reason} {_TO_OVERRIDE}")
    in_runs = [name for name, codes in head.items() if codes.max() >= _FEWEST_VALUES and _comes_in_runs(codes)]
    for name in in_runs:
        if name in encoder.inferred and _is_named(name, _SESSION_WORDS):
            reason = f"The rows come in runs of {quoted(name)}, so the model is tuned to predict new ones."
            return Noticed({"validation_group": name}, f"{reason} {_TO_OVERRIDE}")
    if times:
        remedy = f"To predict later rows, set validation_time (--validation-time) to {quoted(times[0])}."
        return Noticed(message=f"The rows are not in order of time, so validation rows are drawn at random. {remedy}")
    if in_runs:
        remedy = "If new rows will have other values, set validation_group (--validation-group) to that column."
        return Noticed(message=f"The rows come in runs of {quoted(in_runs[0])}. {remedy}")
    return Noticed()
