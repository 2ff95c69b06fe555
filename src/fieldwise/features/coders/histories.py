"""The coder that keeps users' past items, and looks them up for each row."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import polars as pl

from fieldwise.checks import check_array
from fieldwise.features import kinds
from fieldwise.features.coders.base import Coder, normalized
from fieldwise.features.vocabulary import Vocabulary, VocabularyPolicy, keys_of
from fieldwise.kernels import ragged
from fieldwise.rows import Rows, side_by_side
from fieldwise.tables.lists import row_offsets
from fieldwise.tables.spelling import Spelling
from fieldwise.tables.table import Batch
from fieldwise.tables.times import instants_of, units_of

# It bounds the cost of a row whose user repeats a few items without end.
EVENTS_PER_ITEM = 20  # how far back distinct items are looked for, as a multiple of max_length
_CALENDAR = (1e8, 1e10)  # seconds, from 1973 to 2286. Times within these are taken for dates, in any unit.
# Each of a user's n rows has all n items. Without a bound, one robot would make the cost of an epoch quadratic.
_MOST_ITEMS = 10_000


def _next_of_same_item(log: dict[str, np.ndarray]) -> np.ndarray:
    """Gives for each event the next one with its user and item, or the number of events."""
    pairs = log["users"].astype(np.int64) << 32 | log["items"]
    order = np.argsort(pairs, kind="stable")
    repeats = np.diff(pairs[order]) == 0
    following = np.full(len(order), len(order))
    following[order[:-1][repeats]] = order[1:][repeats]
    return following


class HistoryCoder(Coder[kinds.History]):
    """Field 0 is the item set, and field 1 the previous item. Each has its own feature for every item."""

    has_dates = False  # Its times are kept as seconds since 1970, and not as the numbers that they were.
    _most_items: int | None = _MOST_ITEMS  # in a user's whole set: the latest

    def __init__(self, name: str, kind: kinds.History) -> None:
        super().__init__(name, kind)
        self.users, self.items = Vocabulary(min_count=1), Vocabulary(min_count=1)
        self._log: dict[str, np.ndarray] = {
            "users": np.empty(0, np.int32),
            "items": np.empty(0, np.int32),
            "times": np.empty(0),
        }
        self._new: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # each batch's user keys, item keys, times

    @property
    def sources(self) -> list[str]:
        return [self.kind.user, self.kind.time] if self.kind.time else [self.kind.user]

    @property
    def observed(self) -> list[str]:
        return [*self.sources, self.kind.item, *filter(None, [self.kind.where])]

    @property
    def field_names(self) -> list[str]:
        return [self.name, f"{self.name}.previous"] if self.kind.time else [self.name]

    def _times(self, batch: Batch) -> np.ndarray:
        return instants_of(batch.cells(self.kind.time)) if self.kind.time else np.zeros(len(batch))

    def _in_seconds(self, times: np.ndarray) -> np.ndarray:
        return times / units_of(times) if self.has_dates else times

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        times = self._times(batch)
        if self.kind.time:
            batch.cells(self.kind.time).reject(np.isnan(times), "is no time. History needs one in each training row.")
        users, items = (self.spelling.of_all(batch.cells(name).ids()) for name in (self.kind.user, self.kind.item))
        counted = ((users != "") & (items != "")).to_numpy()
        if self.kind.where:
            counted = counted & (batch.cells(self.kind.where).numbers() > 0)
        users, items = users.filter(pl.Series(counted)), items.filter(pl.Series(counted))
        self.users.count_texts(users, policy)
        self.items.count_texts(items, policy)
        self._new.append((keys_of(users), keys_of(items), times[counted]))

    def merge(self, other: Self) -> None:
        self.users.merge(other.users)
        self.items.merge(other.items)
        self._new += other._new

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        user_moved, item_moved = self.users.end_pass(policy), self.items.end_pass(policy)
        new_users = [self.users.index.find(keys) for keys, _, _ in self._new]
        new_items = [self.items.index.find(keys) for _, keys, _ in self._new]
        new_times = [times for _, _, times in self._new]
        users = np.concatenate([user_moved[self._log["users"]], *new_users])
        items = np.concatenate([item_moved[self._log["items"]], *new_items])
        times = np.concatenate([np.empty(0), *new_times])
        if not policy.update:
            seconds = times / units_of(times)
            self.has_dates = bool(((seconds > _CALENDAR[0]) & (seconds < _CALENDAR[1])).all())
        times = np.concatenate([self._log["times"], self._in_seconds(times)])
        kept = np.flatnonzero((users >= 0) & (items >= 0))
        kept = kept[np.lexsort((times[kept], users[kept]))]
        self._new = []
        self._index_log(
            {"users": users[kept].astype(np.int32), "items": items[kept].astype(np.int32), "times": times[kept]}
        )
        previous_moved = np.where(item_moved < 0, -1, item_moved + self.items.size)
        return np.concatenate([item_moved, previous_moved]) if self.kind.time else item_moved

    def _index_log(self, log: dict[str, np.ndarray]) -> None:
        """Take a log that is sorted by user, then time. Users' rows end with an empty one for a new user."""
        self._log, self.size = log, self.items.size * len(self.field_names)
        self._offsets = row_offsets(log["users"], self.users.size + 1)
        self._events = log["users"] + 1j * log["times"]  # complex numbers sort by one part, then the other
        self.following = _next_of_same_item(log)
        if self.kind.mode == "all":
            latest = np.flatnonzero(self.following == len(self.following))
            users = log["users"][latest]
            n_later = np.searchsorted(users, users, "right") - np.arange(len(users)) - 1
            kept = latest[n_later < (self._most_items or len(users))]
            pairs = np.sort(log["users"][kept].astype(np.int64) << 32 | log["items"][kept])
            self._sets = self._set_rows(pairs >> 32, pairs & 0xFFFFFFFF, self.users.size + 1)

    @property
    def log(self) -> dict[str, np.ndarray]:
        """The users, items and times of its events, in order of user and then of time."""
        return self._log

    def _set_rows(self, rows: np.ndarray, items: np.ndarray, n_rows: int) -> Rows:
        return Rows.of(items, normalized(np.ones(len(rows)), rows, self.kind.normalize), row_offsets(rows, n_rows))

    def encode(self, batch: Batch) -> Rows:
        return self.encode_at(self.users.find_texts(batch.cells(self.kind.user).ids()), self._times(batch))

    def encode_at(self, users: np.ndarray, times: np.ndarray) -> Rows:
        """`users` are numbers in the vocabulary, or −1."""
        users[users < 0] = self.users.size
        now = np.nan_to_num(self._in_seconds(times), nan=np.finfo(float).max)
        starts, stops = self._offsets[users], np.searchsorted(self._events, users + 1j * now)
        if self.kind.mode == "all":
            sets = Rows.shared(self._sets, users)
        else:
            recent = np.full((len(users), min(self.kind.max_length, (stops - starts).max())), -1, np.int32)
            earliest = np.maximum(starts, stops - EVENTS_PER_ITEM * self.kind.max_length)
            ragged.recent_distinct(self._log["items"], self.following, earliest, stops, recent)
            sets = self._set_rows(np.nonzero(recent >= 0)[0], recent[recent >= 0], len(users))
        if not self.kind.time:
            return sets
        previous = np.full(len(users), -1)
        previous[stops > starts] = self._log["items"][stops[stops > starts] - 1]
        return side_by_side([(sets, 0, 0), (Rows.of(previous), self.items.size, 1)])

    def feature_names(self) -> list[str]:
        return [f"{field}={item}" for field in self.field_names for item in self.items.texts]

    def describe(self) -> str:
        seen = "all of a user's items" if self.kind.mode == "all" else f"up to {self.kind.max_length} earlier items"
        return f"{seen}; {len(self._log['items']):,} events of {self.users.size:,} users"

    def state(self) -> dict[str, Any]:
        reading = {"spelling": self.spelling.state(), "has_dates": self.has_dates, "most_items": self._most_items}
        return {"users": self.users.state(), "items": self.items.state(), "log": self._log} | reading

    def restore(self, state: dict[str, Any]) -> None:
        log, self.has_dates = state["log"], bool(state["has_dates"])
        self.spelling, self._most_items = Spelling.from_state(state["spelling"]), state["most_items"]
        check_array("a history's times", log["times"], np.float64, None)
        for name, vocabulary in ("users", self.users), ("items", self.items):
            vocabulary.restore(state[name])
            vocabulary.spelling = self.spelling
            check_array(f"a history's {name}", log[name], np.int32, len(log["times"]))
            if (log[name].view(np.uint32) >= vocabulary.size).any():
                raise ValueError(f"a history names {name} outside its vocabulary")
        next_user, next_time = np.diff(log["users"]), np.diff(log["times"])
        if not ((next_user > 0) | ((next_user == 0) & (next_time >= 0))).all():
            raise ValueError("a history's events are out of order")
        self._index_log(log)
