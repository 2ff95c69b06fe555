"""Coders side by side: the numbering of features and fields across them, and the passes in which they learn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from operator import methodcaller
from typing import Any, NamedTuple, Self

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.features import kinds
from fieldwise.features.coders import categories
from fieldwise.features.coders.base import Coder
from fieldwise.features.coders.crosses import FieldCross, Spans
from fieldwise.features.coders.sparse import SparseCoder
from fieldwise.features.coders.training_only import TrainingOnlyCoder
from fieldwise.features.inference import ROWS_TO_BE_SURE
from fieldwise.features.vocabulary import MAX_CANDIDATES, VocabularyPolicy
from fieldwise.kernels.team import run_each
from fieldwise.limits import MAX_FEATURES, MAX_FIELDS
from fieldwise.rows import Rows, side_by_side
from fieldwise.tables.table import Batch

_MAX_PAIR_CANDIDATES = 4 * MAX_CANDIDATES  # A pair is a bare key, with no text to keep.
_ROWS_TO_SHOW_AN_ID = 20  # In fewer rows, any column may have no repeats by chance.

Reader = Callable[[list[str]], Iterator[Batch]]


def _with_shared_vocabularies(coders: list[Coder]) -> list[Coder]:
    """Point each sequence at the coder whose vocabulary it shares, and sort it right after that coder."""
    by_name = {coder.name: coder for coder in coders}
    for coder in coders:
        if isinstance(coder, categories.SequenceCoder) and coder.kind.vocabulary:
            owner = by_name.get(coder.kind.vocabulary)
            if not isinstance(owner, categories.CategoricalCoder | categories.HashedCoder):
                raise FieldwiseError(
                    f"{quoted(coder.name)} cannot share the vocabulary of {quoted(coder.kind.vocabulary)}. "
                    "Declare that field Categorical."
                )
            coder.shared = owner
    position = {coder.name: i for i, coder in enumerate(coders)}
    return sorted(coders, key=lambda coder: (position[coder.owner.name], coder.owner is not coder))


def _observe(batch: Batch, policy: VocabularyPolicy, family: list[Coder]) -> None:
    for coder in family:
        coder.observe(batch, policy)


class _Part(NamedTuple):
    """One coder's entries for a batch: `rows`, or if there are `picks`, those of them."""

    rows: Rows
    picks: np.ndarray | None


def _encode(batch: Batch, order: np.ndarray | None, coder: Coder) -> _Part:
    values, codes = batch.distinct(coder.source) if coder.goes_by_value else (batch, None)
    picks = codes if order is None else order if codes is None else codes.take(order)
    rows = coder.encode(values)
    if coder.goes_by_value and picks is not None and 2 * len(rows) > len(picks):
        return _Part(rows.take(picks), None)  # now, while so many are in the cache
    return _Part(rows, None if picks is None else picks.astype(np.int32, copy=False))


class FeatureSpace:
    """Features and fields are numbered coder by coder; those of crosses come last."""

    def __init__(self, coders: list[Coder], crosses: dict[str, kinds.Cross], left_out: dict[str, str]) -> None:
        self.coders = _with_shared_vocabularies(coders)
        self.crosses = crosses  # as declared
        self.pairs: list[FieldCross] = []  # one for each set of fields that they cross
        self.left_out = left_out  # the reason for each column that is not used
        self.inferred: set[str] = set()  # the columns whose kind was not declared
        self.tentative: list[str] = []  # those of them that more rows could show to be ids
        self.expects_more = False  # Its first rows are the start of a stream.
        self.updates = -1  # 0 once it has learnt, and then one more with each partial_fit

    @property
    def sparse(self) -> SparseCoder | None:
        return self.coders[0] if isinstance(self.coders[0], SparseCoder) else None

    @property
    def sources(self) -> list[str]:
        """The columns that `encode` reads."""
        return list(dict.fromkeys(source for coder in self.coders for source in coder.sources))

    @property
    def training_only(self) -> list[TrainingOnlyCoder]:
        return [coder for coder in self.coders if isinstance(coder, TrainingOnlyCoder)]

    @property
    def training_sources(self) -> list[str]:
        """The columns that `encode` reads in training."""
        return list(dict.fromkeys([*self.sources, *(coder.source for coder in self.training_only)]))

    def training_only_features(self) -> np.ndarray:
        starts = self.starts()
        runs = [starts[coder.name][0] + np.arange(coder.size) for coder in self.training_only]
        return np.concatenate([np.arange(0), *runs])

    @property
    def field_names(self) -> list[str]:
        return [name for coder in self.coders for name in coder.field_names] + [pair.name for pair in self.pairs]

    @property
    def n_features(self) -> int:
        return sum(coder.size for coder in self.coders) + sum(pair.size for pair in self.pairs)

    def starts(self) -> dict[str, tuple[int, int]]:
        """The first feature and the first field of each coder, and then of each pair."""
        starts, feature, field = {}, 0, 0
        for coder in self.coders:
            starts[coder.name] = (feature, field)
            feature, field = feature + coder.size, field + len(coder.field_names)
        for pair in self.pairs:
            starts[pair.name] = (feature, field)
            feature, field = feature + pair.size, field + 1
        return starts

    def spans(self) -> Spans:
        """For each field of a coder, the first of the features that it can have, and their number."""
        starts = self.starts()
        return {name: (starts[c.owner.name][0], c.owner.size) for c in self.coders for name in c.field_names}

    def tied_fields(self) -> np.ndarray:
        """Whether each field has the features of the field before it."""
        tied = [coder.owner is not coder for coder in self.coders for _ in coder.field_names]
        return np.array(tied + [False] * len(self.pairs))

    def learn(
        self,
        read: Reader,
        forget_after: int | None = None,
        n_threads: int = 1,
        default_crosses: Callable[[Self], dict[str, kinds.Cross]] | None = None,
    ) -> np.ndarray:
        """Learn from all rows, which `read` yields given column names. Vocabularies grow with each call.

        Returns the new number of each feature that there was before, or −1. Where no cross was declared,
        `default_crosses` is asked for some once the other columns are known.
        """
        return self.learn_by(partial(self.observe, read, n_threads), forget_after, n_threads, default_crosses)

    def observe(self, read: Reader, n_threads: int, policy: VocabularyPolicy, of_pairs: bool) -> None:
        """One pass over the rows: for the coders, or once their features are numbered, for the pairs."""
        if of_pairs:
            crossed = self._crossed_coders()
            for batch in read(self.sources):
                parts = run_each(partial(_encode, batch, None), crossed, n_threads)
                fields = self._crossed_fields(dict(zip(crossed, parts, strict=True)), n_threads)
                run_each(methodcaller("observe", fields, policy), self.pairs, n_threads)
            return
        families: dict[str, list[Coder]] = {}  # One thread takes all the coders that share a vocabulary.
        for coder in self.coders:
            families.setdefault(coder.owner.name, []).append(coder)
        observed = dict.fromkeys(name for coder in self.coders for name in coder.observed)
        for batch in read(list(observed)):
            run_each(partial(_observe, batch, policy), families.values(), n_threads)

    def learn_by(
        self,
        observe: Callable[[VocabularyPolicy, bool], None],
        forget_after: int | None,
        n_threads: int,
        default_crosses: Callable[[Self], dict[str, kinds.Cross]] | None,
    ) -> np.ndarray:
        """As `learn`, with something else in the place of `self.observe`, such as a merge of workers' passes."""
        self.updates += 1
        policy = VocabularyPolicy(self.updates, forget_after, MAX_CANDIDATES // len(self.coders))
        observe(policy, False)
        moves = self._end_pass(policy, n_threads)
        if not self.updates:
            self._leave_out_row_ids()
            if default_crosses and not self.crosses and not self.sparse:
                self.crosses = default_crosses(self)
                self.inferred |= self.crosses.keys()
            self._pair_fields()
        self._check_size()
        moved = self._renumbered({coder.name: moves[coder] for coder in self.coders})
        if not self.pairs:
            return moved
        policy = replace(policy, max_candidates=_MAX_PAIR_CANDIDATES // len(self.pairs))
        spans = self.spans()
        followed = [pair.follow(moved, spans) for pair in self.pairs]
        observe(policy, True)
        pair_moves = {
            pair.name: np.append(pair.vocabulary.end_pass(policy), -1)[first]
            for pair, first in zip(self.pairs, followed, strict=True)
        }
        self._check_size()
        return np.concatenate([moved, self._renumbered(pair_moves)])

    def _end_pass(self, policy: VocabularyPolicy, n_threads: int) -> dict[Coder, np.ndarray]:
        moves = run_each(methodcaller("end_pass", policy), self.coders, n_threads)
        return dict(zip(self.coders, moves, strict=True))

    def _renumbered(self, moves: dict[str, np.ndarray]) -> np.ndarray:
        """Join the coders' renumberings, each of which counts from 0, into one of all features."""
        starts = self.starts()
        return np.concatenate([np.where(move < 0, -1, move + starts[name][0]) for name, move in moves.items()])

    def leave_out(self, column: str, why: str) -> None:
        """Before it learns: do without a column, unless it was declared, is crossed, or is all that there is."""
        crossed = {name for cross in self.crosses.values() for name in cross.fields}
        own = [coder for coder in self.coders if coder.source == column]
        is_free = all(coder.name in self.inferred and crossed.isdisjoint(coder.field_names) for coder in own)
        if is_free and 0 < len(own) < len(self.coders):
            self.coders = [coder for coder in self.coders if coder not in own]
            self.left_out[column] = why

    def _leave_out_row_ids(self) -> None:
        needed = {coder.owner.name for coder in self.coders if coder.owner is not coder}
        needed |= {name for cross in self.crosses.values() for name in cross.fields}
        fewest_rows = ROWS_TO_BE_SURE if self.expects_more else _ROWS_TO_SHOW_AN_ID
        for coder in list(self.coders):
            if isinstance(coder, categories.CategoricalCoder) and coder.name in self.inferred - needed:
                is_unique = coder.vocabulary.size == 0 and coder.vocabulary.n_counted >= fewest_rows
                if is_unique and len(self.coders) > 1:
                    self.coders.remove(coder)
                    if coder.source == coder.name:  # A column's second field goes without a word.
                        self.left_out[coder.name] = "unique to each row"
                        self.tentative.append(coder.name)

    def _pair_fields(self) -> None:
        training_only = [coder.name for coder in self.training_only]
        plain = [name for name in self.field_names if name not in training_only]
        for name, cross in self.crosses.items():
            if absent := [field for field in cross.fields if field not in plain]:
                raise FieldwiseError(f"{quoted(name)} crosses {listed(absent)}, but the fields are {listed(plain)}.")
            for members in combinations(cross.fields or plain, cross.order):
                own_name = name if len(cross.fields) == cross.order else f"{name}.{'×'.join(members)}"
                kind = kinds.Cross(*members, min_count=cross.min_count, order=cross.order)
                self.pairs.append(FieldCross(own_name, kind))
                if len(self.pairs) > MAX_FIELDS:
                    self._check_size()

    def _check_size(self) -> None:
        for count, limit, what in (
            (len(self.field_names), MAX_FIELDS, "fields"),
            (self.n_features, MAX_FEATURES, "features"),
        ):
            if count > limit:
                raise FieldwiseError(f"The columns make more than the limit of {limit:,} {what}. Use fewer.")

    def _crossed_coders(self) -> list[Coder]:
        crossed = {name for pair in self.pairs for name in pair.kind.fields}
        return [coder for coder in self.coders if crossed.intersection(coder.field_names)]

    def _crossed_fields(self, parts: dict[Coder, _Part], n_threads: int) -> dict[str, Rows]:
        """The entries of each field that is crossed, under their final feature numbers."""
        starts = self.starts()

        def fields_of(coder: Coder) -> dict[str, Rows]:
            rows = side_by_side([(parts[coder].rows, starts[coder.owner.name][0], 0)], [parts[coder].picks]).flat()
            names = coder.field_names
            return {name: rows.where(rows.fields == i) if len(names) > 1 else rows for i, name in enumerate(names)}

        return {
            name: rows for own in run_each(fields_of, self._crossed_coders(), n_threads) for name, rows in own.items()
        }

    def encode(
        self, batch: Batch, n_threads: int = 1, is_training: bool = False, order: np.ndarray | None = None
    ) -> Rows:
        """Encodes all rows of the batch, and gives them as they come, or else those in `order`."""
        coders = [c.in_training if is_training and isinstance(c, TrainingOnlyCoder) else c for c in self.coders]
        parts = dict(zip(self.coders, run_each(partial(_encode, batch, order), coders, n_threads), strict=True))
        starts, picks = self.starts(), [part.picks for part in parts.values()]
        placed = [(part.rows, starts[coder.owner.name][0], starts[coder.name][1]) for coder, part in parts.items()]
        if self.pairs:
            fields = self._crossed_fields(parts, n_threads)
            crossed = run_each(lambda pair: pair.encode(fields), self.pairs, n_threads)
            placed += [(part, *starts[pair.name]) for pair, part in zip(self.pairs, crossed, strict=True)]
        return side_by_side(placed, picks + [None] * len(self.pairs), n_threads)

    def feature_names(self) -> list[str]:
        plain = [name for coder in self.coders for name in coder.feature_names()]
        return plain + [name for pair in self.pairs for name in pair.feature_names(plain)]

    def kinds(self) -> dict[str, kinds.Kind]:
        """Declarations that would give these decisions without inference."""
        used = {coder.name: coder.kind for coder in self.coders if coder is not self.sparse}
        return used | self.crosses | dict.fromkeys(self.left_out, kinds.Ignore())

    def describe(self) -> list[tuple[str, str, int, str]]:
        """For each column: its name, its kind, its number of features, and what was decided."""
        lines = [(coder.name, coder.kind.tag, coder.size, coder.describe()) for coder in self.coders]
        for name, cross in self.crosses.items():
            pairs = [pair for pair in self.pairs if pair.name == name or pair.name.startswith(f"{name}.")]
            sets = "pairs of" if cross.order == 2 else f"sets of {cross.order}"
            what = " × ".join(pairs[0].kind.fields) if len(pairs) == 1 else f"{len(pairs):,} {sets} fields"
            lines.append((name, cross.tag, sum(pair.size for pair in pairs), what))
        return lines + [(name, "ignore", 0, f"left out: {why}") for name, why in self.left_out.items()]

    def state(self) -> dict[str, Any]:
        def saved(part: Coder | FieldCross) -> dict[str, Any]:
            return {"name": part.name, "kind": kinds.kind_as_dict(part.kind), "state": part.state()}

        return {
            "coders": [saved(coder) for coder in self.coders],
            "pairs": [saved(pair) for pair in self.pairs],
            "crosses": {name: kinds.kind_as_dict(cross) for name, cross in self.crosses.items()},
            "left_out": self.left_out,
            "tentative": self.tentative,
            "updates": self.updates,
        }
