"""Which values have a feature of their own, and the counting that decides it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import nanoarrow
import numpy as np
import polars as pl

from fieldwise.kernels import hashing
from fieldwise.rows import offsets_of
from fieldwise.tables.cells import BOOLEANS, MISSING_MARKERS, canonical

MAX_CANDIDATES = 2**22  # values below their minimum count that a pass holds; each takes about 60 bytes
# A feature shared by fewer singletons (values seen once) than this would learn too little, so each keeps its feature.
_ENOUGH_SINGLETONS = 20
_VIEW_BYTES = 16  # the size of one of Arrow's string views
# For each byte, whether a missing marker or a boolean can start with it.
_STARTS_A_WORD = np.array(
    [any(word[:1] == chr(byte).lower() for word in MISSING_MARKERS + BOOLEANS) for byte in range(256)]
)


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
    text, offsets = state["text"].tobytes(), offsets_of(state["lengths"]).tolist()
    return pl.Series([text[a:b].decode() for a, b in pairwise(offsets)], dtype=pl.String)


def _hashed(texts: pl.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each text's key, and whether `canonical` might change it. The kernel reads Polars' own memory."""
    keys, is_doubtful = np.empty(len(texts), np.uint64), np.empty(len(texts), bool)
    done = 0
    for chunk in filter(len, nanoarrow.c_array_stream(texts)):
        if chunk.schema.format != "vu" or chunk.null_count:
            raise TypeError("keys need string views without nulls")
        views = np.frombuffer(chunk.view().buffer(1), np.uint8)[_VIEW_BYTES * chunk.offset :]
        # Arrow's buffers are the validity mask, the views, those that hold long texts, and their sizes.
        buffers = np.array(chunk.buffers[2:-1], np.int64) - views.ctypes.data
        part = np.s_[done : done + len(chunk)]
        hashing.hash_views(views, buffers, _STARTS_A_WORD, keys[part], is_doubtful[part])
        done += len(chunk)
    return keys, is_doubtful


def keys_of(texts: pl.Series) -> np.ndarray:
    """A stable 64-bit key for each text. There must be no nulls."""
    return _hashed(texts)[0]


def canonical_keys(texts: pl.Series, known: KeyIndex | None = None) -> tuple[np.ndarray, np.ndarray]:
    """`keys_of(canonical(texts))`, and the positions of the few texts that were respelled to get them.

    Texts whose keys are `known` are canonical already.
    """
    keys, is_doubtful = _hashed(texts)
    doubtful = np.flatnonzero(is_doubtful)
    if known and len(doubtful):
        doubtful = doubtful[known.find(keys[doubtful]) < 0]
    if len(doubtful):
        keys[doubtful] = keys_of(canonical(texts.gather(doubtful)))
    return keys, doubtful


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

    def __init__(self, min_count: int | None = None) -> None:
        self.min_count = min_count
        self.size = 0
        self.n_counted = self.n_distinct = 0  # in the last pass
        self.index = KeyIndex()
        self.texts = pl.Series(dtype=pl.String)  # stays empty where bare keys are counted
        self._last_seen = np.empty(0, np.int32)
        self._counts = np.empty(0, np.int64)

    def find_texts(self, texts: pl.Series) -> np.ndarray:
        """Each text's number, or −1."""
        return self.index.find(canonical_keys(texts, self.index)[0])

    def count_texts(self, texts: pl.Series, policy: VocabularyPolicy) -> None:
        keys, respelled = canonical_keys(texts, self.index)
        found = self.index.find(keys)
        if len(missed := np.flatnonzero(found < 0)):
            before = self.index.size
            found[missed] = self.index.add(keys[missed])
            rows = np.empty(self.index.size - before, np.int64)
            rows[found[missed] - before] = missed
            new = canonical(texts.gather(rows)) if len(respelled) else texts.gather(rows)
            self.texts.append(copied(new))
        self._tally(found, policy)

    def count_keys(self, keys: np.ndarray, policy: VocabularyPolicy) -> None:
        found = self.index.find(keys)
        missed = np.flatnonzero(found < 0)
        found[missed] = self.index.add(keys[missed])
        self._tally(found, policy)

    def merge(self, other: Vocabulary) -> np.ndarray:
        """In the first pass: add the counts of other rows. Returns the number here of each of their keys."""
        before, found = self.index.size, self.index.add(other.index.keys)
        if len(other.texts):
            self.texts = pl.concat([self.texts, other.texts.gather(np.flatnonzero(found >= before))])
        self._counts = np.pad(self._counts[:before], (0, self.index.size - before))
        self._counts[found] += other._counts[: len(found)]
        return found

    def _threshold(self, policy: VocabularyPolicy) -> int:
        return self.min_count or (1 if policy.update else 2)

    def _tally(self, found: np.ndarray, policy: VocabularyPolicy) -> None:
        if len(self._counts) < self.index.size:
            self._counts = np.pad(self._counts, (0, 2 * self.index.size - len(self._counts)))
        np.add.at(self._counts, found, 1)
        if self.index.size - self.size <= policy.max_candidates:
            return
        counts = self._counts[: self.index.size]
        candidates = self.size + np.flatnonzero(counts[self.size :] < self._threshold(policy))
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
        threshold = self._threshold(policy)
        if self.min_count is None and np.count_nonzero(counts == 1) < _ENOUGH_SINGLETONS:
            threshold = 1
        last_seen = np.where(counts > 0, policy.update, np.pad(self._last_seen, (0, total - old))).astype(np.int32)
        updates_unseen = policy.update - last_seen[:old]
        staying = np.flatnonzero(updates_unseen < (policy.forget_after or np.inf))
        new = old + np.flatnonzero(counts[old:] >= threshold)
        most_frequent_first = np.lexsort((self.index.keys[new], -counts[new]))
        kept = np.concatenate([staying, new[most_frequent_first]])
        if order is not None:
            kept = kept[np.argsort(order[kept], kind="stable")]
        self._keep(kept)
        self.size, self._last_seen, self._counts = len(kept), last_seen[kept], np.empty(0, np.int64)
        moved = np.full(total, -1)
        moved[kept] = np.arange(len(kept))
        return moved[:old]

    def state(self) -> dict[str, Any]:
        if not len(self.texts):
            return {"keys": self.index.keys, "last_seen": self._last_seen}
        return texts_state(self.texts) | {"last_seen": self._last_seen}

    def restore(self, state: dict[str, Any]) -> None:
        if "text" in state:
            self.texts = texts_from(state)
        self.index = KeyIndex(keys_of(self.texts) if "text" in state else state["keys"])
        self.size, self._last_seen = self.index.size, state["last_seen"]
