"""Which values have a feature of their own, and the counting that decides it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from fieldwise.checks import check_array
from fieldwise.kernels import hashing
from fieldwise.rows import offsets_of
from fieldwise.tables.coded import series_of_buffers, string_views
from fieldwise.tables.spelling import CURRENT, Spelling

MAX_CANDIDATES = 2**22  # values below their minimum count that a pass holds; each takes about 60 bytes
# A feature shared by fewer singletons (values seen once) than this would learn too little, so each keeps its feature.
_ENOUGH_SINGLETONS = 20
_FEWEST_REMEMBERED = 2**16  # sightings of rare values that a model keeps, or as many as it has values; 4 bytes each


@dataclass(frozen=True)
class VocabularyPolicy:
    """How vocabularies may change in one pass over the data."""

    update: int = 0  # 0 for the first fit, then 1, 2, … for each partial_fit
    forget_after: int | None = None  # drop values unseen in this many updates
    max_candidates: int = MAX_CANDIDATES  # values that each vocabulary may hold below their minimum count


Growth = VocabularyPolicy


def copied(texts: pl.Series) -> pl.Series:
    """The texts in new memory, so that the batch into which they point can be freed."""
    return texts + ""


def texts_state(texts: pl.Series) -> dict[str, np.ndarray]:
    joined = texts.str.join("").cast(pl.Binary).item()
    return {"text": np.frombuffer(joined, np.uint8), "lengths": texts.str.len_bytes().to_numpy()}


def texts_from(state: dict[str, Any]) -> pl.Series:
    check_array("a vocabulary's text", state["text"], np.uint8, None)
    check_array("a vocabulary's lengths", state["lengths"], np.unsignedinteger, None)
    text, offsets = state["text"].copy(), offsets_of(state["lengths"].astype(np.int64))
    if offsets[-1] != len(text) or state["lengths"].max(initial=0) > len(text):
        raise ValueError("a vocabulary's lengths do not fit its text")
    str(text.data, "utf-8")  # Polars takes the bytes on trust.
    if (text[offsets[offsets < len(text)]] >> 6 == 0b10).any():
        raise ValueError("a vocabulary's lengths cut a character")
    return series_of_buffers(len(offsets) - 1, (None, offsets, text))


def keys_of(texts: pl.Series) -> np.ndarray:
    """A stable 64-bit key for each text. There must be no nulls."""
    if texts.null_count():
        raise TypeError("keys need texts without nulls")
    keys = np.empty(len(texts), np.uint64)
    for rows, views, buffers in string_views(texts):
        hashing.hash_views(views, views.view(np.int32), buffers, keys[rows])
    return keys


def _respell(texts: pl.Series, spelling: Spelling, keys: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Corrects the keys of the marked texts that `spelling` might change, and gives their positions."""
    for rows, views, buffers in string_views(texts) if marks.any() else ():
        hashing.mark_doubtful(views, views.view(np.int32), buffers, marks[rows])
    if len(doubtful := np.flatnonzero(marks)):
        codes = KeyIndex().add(keys[doubtful])
        one_of_each = np.empty(codes.max() + 1, np.int64)
        one_of_each[codes] = doubtful
        keys[doubtful] = keys_of(spelling.of_all(texts.gather(one_of_each)))[codes]
    return doubtful


def value_keys(texts: pl.Series, spelling: Spelling = CURRENT) -> np.ndarray:
    """Gives `keys_of(spelling.of_all(texts))`, without the cost of respelling the texts that it would leave alone."""
    keys = keys_of(texts)
    _respell(texts, spelling, keys, np.ones(len(keys), bool))
    return keys


def _fingerprints(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(32)).astype(np.uint32)


class KeyIndex:
    """Numbers 64-bit keys in the order in which they were added."""

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self.size = 0
        self._known, self._slots = np.empty(0, np.uint64), np.full(1, -1, np.int32)
        if keys is not None:
            self.add(keys)

    @property
    def keys(self) -> np.ndarray:
        return self._known[: self.size]

    @property
    def slots(self) -> np.ndarray:
        """The open-addressing table of positions in `keys`."""
        return self._slots

    def _look_up(self, keys: np.ndarray, add: bool) -> np.ndarray:
        found = np.empty(len(keys), np.int32)
        self.size = hashing.look_up(
            np.require(keys, np.uint64, ("C", "W")), self._slots, self._known, self.size, add, found
        )
        return found

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or −1."""
        return self._look_up(keys, add=False)

    def add(self, keys: np.ndarray) -> np.ndarray:
        if self.size + len(keys) > len(self._known):
            held, room = self.keys, 1 << (self.size + len(keys)).bit_length()
            self.size, self._known = 0, np.empty(room, np.uint64)
            self._slots = np.full(2 * room, -1, np.int32)  # At most half full, so that probes stay short.
            self._look_up(held, add=True)
        return self._look_up(keys, add=True)


class Vocabulary:
    """Counts keys, or texts by their keys, over a pass; `end_pass` then numbers those that stay.

    Between the first count and `end_pass`, the index also holds candidates: new values that may prove too rare to keep.
    """

    def __init__(self, min_count: int | None = None, spelling: Spelling = CURRENT) -> None:
        self.min_count, self.spelling = min_count, spelling
        self.most_singletons_kept = _ENOUGH_SINGLETONS  # unless min_count is given
        self.size = 0
        self.n_counted = self.n_distinct = 0  # in the last pass
        self.unseen_share = 0.0  # that which more rows like the last pass's would have (Good and Turing's estimate)
        self.index = KeyIndex()
        self.texts = pl.Series(dtype=pl.String)  # stays empty where bare keys are counted
        self._last_seen = np.empty(0, np.int32)
        self._counts = np.empty(0, np.int64)
        self._remembered = np.empty(0, np.uint32)  # a fingerprint for each sighting of a rare text, oldest first

    def _look_up(self, texts: pl.Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each text's key and number, and the positions of those that were respelled. One that is known needs none."""
        keys = keys_of(texts)
        found = self.index.find(keys)
        if len(respelled := _respell(texts, self.spelling, keys, found < 0)):
            found[respelled] = self.index.find(keys[respelled])
        return keys, found, respelled

    def find_texts(self, texts: pl.Series) -> np.ndarray:
        """Each text's number, or −1."""
        return self._look_up(texts)[1]

    def count_texts(self, texts: pl.Series, policy: VocabularyPolicy, times: np.ndarray | int = 1) -> None:
        keys, found, respelled = self._look_up(texts)
        if len(missed := np.flatnonzero(found < 0)):
            before = self.index.size
            found[missed] = self.index.add(keys[missed])
            rows = np.empty(self.index.size - before, np.int64)
            rows[found[missed] - before] = missed
            new = texts.gather(rows)
            if len(respelled) and len(changed := np.flatnonzero(keys_of(new) != keys[rows])):
                new = new.scatter(changed, self.spelling.of_all(new.gather(changed)))
            self.texts.append(copied(new))
        self._tally(found, times, policy)

    def respell(self, spelling: Spelling) -> None:
        """In the first pass: take another spelling, and add up the counts of the texts that it makes one."""
        self.spelling = spelling
        keys = value_keys(self.texts, spelling)
        if len(changed := np.flatnonzero(keys != self.index.keys)):
            texts = self.texts.clone().scatter(changed, spelling.of_all(self.texts.gather(changed)))
            self.index = KeyIndex()
            found = self.index.add(keys)
            self._counts = np.bincount(found, self._counts[: len(found)]).astype(np.int64)
            self.texts = texts.gather(np.unique(found, return_index=True)[1])

    def count_keys(self, keys: np.ndarray, policy: VocabularyPolicy, times: np.ndarray | int = 1) -> None:
        found = self.index.find(keys)
        missed = np.flatnonzero(found < 0)
        found[missed] = self.index.add(keys[missed])
        self._tally(found, times, policy)

    def merge(self, other: Vocabulary) -> np.ndarray:
        """In the first pass: add the counts of other rows. Returns the number here of each of their keys."""
        before, found = self.index.size, self.index.add(other.index.keys)
        if len(other.texts):
            self.texts = pl.concat([self.texts, other.texts.gather(np.flatnonzero(found >= before))])
        self._counts = np.pad(self._counts[:before], (0, self.index.size - before))
        self._counts[found] += other._counts[: len(found)]
        return found

    @property
    def _threshold(self) -> int:
        return self.min_count or 2

    def _tally(self, found: np.ndarray, times: np.ndarray | int, policy: VocabularyPolicy) -> None:
        if len(self._counts) < self.index.size:
            self._counts = np.pad(self._counts, (0, 2 * self.index.size - len(self._counts)))
        np.add.at(self._counts, found, times)
        if self.index.size - self.size <= policy.max_candidates:
            return
        counts = self._counts[: self.index.size]
        candidates = self.size + np.flatnonzero(counts[self.size :] < self._threshold)
        if len(candidates) > policy.max_candidates:  # Forget the half that was seen least, oldest first.
            forgotten = candidates[np.argsort(counts[candidates], kind="stable")[: len(candidates) // 2]]
            self._keep(np.delete(np.arange(self.index.size), forgotten))

    def _keep(self, kept: np.ndarray) -> None:
        self.index, self._counts = KeyIndex(self.index.keys[kept]), self._counts[kept]
        if len(self.texts):
            self.texts = self.texts.gather(kept).rechunk()

    def end_pass(self, policy: VocabularyPolicy, order: np.ndarray | None = None) -> np.ndarray:
        """Keep what was counted often enough, and return each old value's new number, or −1.

        Old values keep their order and new ones follow, the most frequent first, unless `order` gives a
        sort key for each of `index.keys`.
        """
        old, total = self.size, self.index.size
        self._counts = counts = np.pad(self._counts[:total], (0, max(total - len(self._counts), 0)))
        self.n_counted, self.n_distinct = int(counts.sum()), int(np.count_nonzero(counts))
        sightings, threshold = counts[old:] + self._earlier_sightings(self.index.keys[old:]), self._threshold
        self.unseen_share = float(counts[old:][sightings < max(threshold, 2)].sum() / max(self.n_counted, 1))
        if self.min_count is None and np.count_nonzero(sightings == 1) < self.most_singletons_kept:
            threshold = 1
        if len(self.texts):
            self._remember(old + np.flatnonzero(sightings < threshold), policy)
        last_seen = np.where(counts > 0, policy.update, np.pad(self._last_seen, (0, total - old))).astype(np.int32)
        updates_unseen = policy.update - last_seen[:old]
        staying = np.flatnonzero(updates_unseen < (policy.forget_after or np.inf))
        new = old + np.flatnonzero(sightings >= threshold)
        most_frequent_first = np.lexsort((self.index.keys[new], -counts[new]))
        kept = np.concatenate([staying, new[most_frequent_first]])
        if order is not None:
            kept = kept[np.argsort(order[kept], kind="stable")]
        self._keep(kept)
        self.size, self._last_seen, self._counts = len(kept), last_seen[kept], np.empty(0, np.int64)
        moved = np.full(total, -1)
        moved[kept] = np.arange(len(kept))
        return moved[:old]

    def _earlier_sightings(self, keys: np.ndarray) -> np.ndarray | int:
        if not len(self._remembered):
            return 0
        remembered, wanted = np.sort(self._remembered), _fingerprints(keys)
        return np.searchsorted(remembered, wanted, "right") - np.searchsorted(remembered, wanted)

    def _remember(self, rare: np.ndarray, policy: VocabularyPolicy) -> None:
        """Note the sightings of values that stay rare, so that later updates count on from them."""
        room = max(_FEWEST_REMEMBERED, self.index.size - len(rare))
        sightings = np.sort(np.repeat(_fingerprints(self.index.keys[rare]), self._counts[rare]))
        earlier = self._remembered[:0] if policy.forget_after else self._remembered
        self._remembered = np.concatenate([earlier, sightings])[-room:].copy()

    def state(self) -> dict[str, Any]:
        held = texts_state(self.texts) if len(self.texts) else {"keys": self.index.keys}
        remembered = {"remembered": self._remembered} if len(self._remembered) else {}
        return held | {"last_seen": self._last_seen} | remembered

    def restore(self, state: dict[str, Any]) -> None:
        if "text" in state:
            self.texts = texts_from(state)
        keys = keys_of(self.texts) if "text" in state else state["keys"]
        self._remembered = state.get("remembered", self._remembered[:0])
        check_array("a vocabulary's keys", keys, np.uint64, None)
        check_array("a vocabulary's last_seen", state["last_seen"], np.int32, len(keys))
        check_array("a vocabulary's rare values", self._remembered, np.uint32, None)
        self.index = KeyIndex(keys)
        self.size, self._last_seen = self.index.size, state["last_seen"]
        if self.size != len(keys):
            raise ValueError("a vocabulary holds a value twice")
