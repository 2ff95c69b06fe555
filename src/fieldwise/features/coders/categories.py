"""Coders for columns of ids: single, in sets, in order, or as the words of a text."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import polars as pl

from fieldwise.features import kinds
from fieldwise.features.coders.base import MISSING, RARE, Coder, K, normalized
from fieldwise.features.vocabulary import Vocabulary, VocabularyPolicy, value_keys
from fieldwise.rows import Rows, ranges
from fieldwise.tables.cells import Cells, canonical
from fieldwise.tables.lists import items_of, row_offsets
from fieldwise.tables.spelling import UNSETTLED, Spelling
from fieldwise.tables.table import Batch

# Chinese and Japanese have no spaces, so each of their characters is a word.
CJK = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = rf"[{CJK}]|[\w--{CJK}]+"
# Most of a small corpus's terms occur once, and they tell much about the rows that repeat them. So they keep their
# own features, for as long as those make a model only some megabytes larger.
_MOST_SINGLE_TERMS = 100_000


class VocabularyCoder(Coder[K]):
    """Feature 0 is for rare and unseen values; it stays zero unless training meets some."""

    goes_by_value = True

    def __init__(self, name: str, kind: K) -> None:
        super().__init__(name, kind)
        self.vocabulary = Vocabulary(getattr(kind, "min_count", None), UNSETTLED)
        self._holds_fractions = False  # by the type of its column

    def merge(self, other: Self) -> None:
        self.vocabulary.merge(other.vocabulary)
        self._holds_fractions |= other._holds_fractions

    def _settled_spelling(self) -> Spelling:
        return UNSETTLED.suited_to(self.vocabulary.texts, self._holds_fractions)

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        if not policy.update:
            self.spelling = self._settled_spelling()
            self.vocabulary.respell(self.spelling)
        before, moved = self.size, self.vocabulary.end_pass(policy)
        self.size = 1 + self.vocabulary.size
        return np.concatenate([[0], np.where(moved < 0, -1, moved + 1)])[:before]

    def features_of(self, texts: pl.Series) -> np.ndarray:
        return self.vocabulary.find_texts(texts) + 1

    def feature_names(self) -> list[str]:
        return [f"{self.name}={text or MISSING}" for text in [RARE, *self.vocabulary.texts]]

    def describe(self) -> str:
        n_rare = self.vocabulary.n_distinct - self.vocabulary.size
        return f"{self.vocabulary.size:,} values" + (f"; {n_rare:,} rare ones share a feature" if n_rare > 0 else "")

    def state(self) -> dict[str, Any]:
        vocabulary = self.vocabulary
        counts = {"n_distinct": vocabulary.n_distinct, "unseen_share": vocabulary.unseen_share}
        return vocabulary.state() | counts | {"spelling": self.spelling.state()}

    def restore(self, state: dict[str, Any]) -> None:
        vocabulary = self.vocabulary
        vocabulary.restore(state)
        self.spelling = vocabulary.spelling = Spelling.from_state(state["spelling"])
        vocabulary.n_distinct, vocabulary.unseen_share = int(state["n_distinct"]), float(state["unseen_share"])
        self.size = 1 + vocabulary.size


class CategoricalCoder(VocabularyCoder[kinds.Categorical]):
    def _ids(self, batch: Batch) -> pl.Series:
        cells = batch.cells(self.source)
        if cells.series.dtype.is_decimal() and self.spelling.version > 1:  # Its zeros come from the column's scale.
            return Spelling(trims_zeros=True).of_all(cells.texts())
        return cells.ids()

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        dtype, distinct = batch.stored[self.source].dtype, batch.distinct(self.source)
        self._holds_fractions |= dtype.is_float() or dtype.is_decimal()
        self.vocabulary.count_texts(self._ids(distinct.batch), policy, distinct.counts())

    def encode(self, batch: Batch) -> Rows:
        return Rows.of(self.features_of(self._ids(batch)))


class HashedCoder(Coder[kinds.Categorical]):
    goes_by_value = True

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        pass

    def merge(self, other: Self) -> None:
        pass

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        moved = np.arange(self.size)
        self.restore(self.state())
        return moved

    def features_of(self, texts: pl.Series) -> np.ndarray:
        return value_keys(texts, self.spelling) % np.uint64(self.size)

    def encode(self, batch: Batch) -> Rows:
        return Rows.of(self.features_of(batch.cells(self.source).ids()))

    def feature_names(self) -> list[str]:
        return [f"{self.name}#{slot}" for slot in range(self.size)]

    def describe(self) -> str:
        return f"hashed into {self.size:,} features"

    def state(self) -> dict[str, Any]:
        return {"spelling": self.spelling.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.size, self.spelling = self.kind.hash_size or 0, Spelling.from_state(state["spelling"])


def _present(cells: Cells) -> tuple[np.ndarray, pl.Series]:
    """The positions and texts of the items that are not blank."""
    texts = cells.texts()
    kept = np.flatnonzero((texts.str.strip_chars() != "").to_numpy())
    return kept, texts.gather(kept)


def bag(rows: np.ndarray, features: np.ndarray, values: np.ndarray, n_rows: int) -> Rows:
    """Items sorted within their row, and with repeats added up, so that their order cannot matter."""
    entries, entry_of_item = np.unique(rows << 32 | features, return_inverse=True)  # sorted by row, then by feature
    entry_rows, entry_features = entries >> 32, entries & 0xFFFFFFFF
    return Rows.of(entry_features, np.bincount(entry_of_item, values), row_offsets(entry_rows, n_rows))


class MultiValuedCoder(VocabularyCoder[kinds.MultiValued]):
    def __init__(self, name: str, kind: kinds.MultiValued) -> None:
        super().__init__(name, kind)
        self.goes_by_value = not kind.weights

    @property
    def sources(self) -> list[str]:
        return [self.source, self.kind.weights] if self.kind.weights else [self.source]

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        distinct = batch.distinct(self.source)
        rows, items = items_of(distinct.batch.cells(self.source), self.kind.separator)
        kept, texts = _present(items)
        self.vocabulary.count_texts(texts, policy, distinct.counts()[rows[kept]])

    def _weights(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        if not self.kind.weights:
            return np.ones(len(rows))
        cells = batch.cells(self.kind.weights)
        weighted_rows, items = items_of(cells, self.kind.separator)
        uneven = np.bincount(weighted_rows, minlength=len(batch)) != np.bincount(rows, minlength=len(batch))
        cells.reject(uneven, f"must hold one weight for each item of {self.source!r}.")
        weights = items.numbers()
        items.reject(np.isnan(weights), "is not a weight. Give every item a number.")
        return weights

    def encode(self, batch: Batch) -> Rows:
        rows, items = items_of(batch.cells(self.source), self.kind.separator)
        kept, texts = _present(items)
        values = normalized(self._weights(batch, rows)[kept], rows[kept], self.kind.normalize)
        return bag(rows[kept], self.features_of(texts), values, len(batch))


class TextCoder(VocabularyCoder[kinds.Text]):
    def __init__(self, name: str, kind: kinds.Text) -> None:
        super().__init__(name, kind)
        self.vocabulary.most_singletons_kept = _MOST_SINGLE_TERMS

    def _settled_spelling(self) -> Spelling:
        return Spelling()

    def _terms(self, batch: Batch) -> tuple[np.ndarray, pl.Series]:
        cells = batch.cells(self.source)
        texts = canonical(cells.texts()).str.normalize("NFKC").str.to_lowercase()
        longest = self.kind.char_ngrams
        rows, words = items_of(cells.holding(texts.str.extract_all(r"\w+" if longest else _WORD)))
        if self.kind.word_pairs:
            firsts = np.flatnonzero(rows[:-1] == rows[1:])
            pairs = words.series.gather(firsts) + " " + words.series.gather(firsts + 1)
            rows = np.concatenate([rows, rows[firsts]])
            order = np.argsort(rows, kind="stable")
            return rows[order], pl.concat([words.series, pairs]).gather(order)
        if not longest:
            return rows, words.series
        lengths = words.series.str.len_chars().to_numpy().astype(np.int64)
        all_rows, grams = [], []
        for n in range(1, longest + 1):
            counts = np.maximum(lengths - n + 1, 0)
            word = np.repeat(np.arange(len(lengths)), counts)
            starts = pl.Series(ranges(np.zeros_like(counts), counts))
            grams.append(pl.select(pl.lit(words.series.gather(word)).str.slice(pl.lit(starts), n)).to_series())
            all_rows.append(rows[word])
        return np.concatenate(all_rows), pl.concat(grams)

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        distinct = batch.distinct(self.source)
        rows, terms = self._terms(distinct.batch)
        self.vocabulary.count_texts(terms, policy, distinct.counts()[rows])

    def encode(self, batch: Batch) -> Rows:
        rows, terms = self._terms(batch)
        values = normalized(np.ones(len(rows)), rows, self.kind.normalize)
        return bag(rows, self.features_of(terms), values, len(batch))


class SequenceCoder(VocabularyCoder[kinds.Sequence]):
    shared: CategoricalCoder | HashedCoder | None = None

    @property
    def owner(self) -> Any:
        return self.shared or self

    def _recent(self, batch: Batch) -> tuple[np.ndarray, pl.Series]:
        rows, items = items_of(batch.cells(self.source), self.kind.separator)
        kept, texts = _present(items)
        rows = rows[kept]
        from_end = row_offsets(rows, len(batch))[rows + 1] - np.arange(len(rows))
        recent = np.flatnonzero(from_end <= self.kind.max_length)
        return rows[recent], texts.gather(recent)

    def observe(self, batch: Batch, policy: VocabularyPolicy) -> None:
        if isinstance(self.owner, VocabularyCoder):
            distinct = batch.distinct(self.source)
            rows, texts = self._recent(distinct.batch)
            self.owner.vocabulary.count_texts(texts, policy, distinct.counts()[rows])

    def end_pass(self, policy: VocabularyPolicy) -> np.ndarray:
        return np.arange(0) if self.shared else super().end_pass(policy)

    def encode(self, batch: Batch) -> Rows:
        rows, texts = self._recent(batch)
        values = normalized(np.ones(len(rows)), rows, "mean")
        return Rows.of(self.owner.features_of(texts), values, row_offsets(rows, len(batch)))

    def feature_names(self) -> list[str]:
        return [] if self.shared else super().feature_names()

    def describe(self) -> str:
        values = f"shares the values of {self.shared.name}" if self.shared else super().describe()
        return f"the last {self.kind.max_length} items; {values}"

    def restore(self, state: dict[str, Any]) -> None:
        if not self.kind.vocabulary:
            super().restore(state)
