"""The trials' folds with fields left out or added, or with recent rows weighing more.

A variant changes rows that are already encoded, so trying one needs no pass over the table. It also records the
declarations that give the same change when the table is read again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from fieldwise.features import kinds
from fieldwise.features.coders.crosses import FieldCross
from fieldwise.features.coders.numbers import BinnedCoder, Sample, bins_of
from fieldwise.features.encoder import Encoder
from fieldwise.features.vocabulary import VocabularyPolicy
from fieldwise.rows import Rows, side_by_side
from fieldwise.training.data.dataset import Dataset, Examples
from fieldwise.training.data.problem import Problem
from fieldwise.training.data.splits import recency_weights
from fieldwise.training.tuning.folds import compacted


def parts_of(fold: Problem) -> tuple[Examples, Examples]:
    assert fold.valid is not None
    return fold.train.whole, fold.valid.whole


def _changed(fold: Problem, change: Callable[[Rows], Rows]) -> Problem:
    train, valid = (Dataset.of(replace(part, rows=change(part.rows))) for part in parts_of(fold))
    return replace(fold, train=train, valid=valid)


def entries_of(rows: Rows, field_number: int) -> Rows:
    return replace(rows.where(rows.fields == field_number), blocks=())


def _with_bins(fold: Problem, binned: Mapping[str, tuple[str, kinds.Binned]]) -> Problem:
    encoder, added = copy(fold.encoder), []
    starts = encoder.starts()

    def numbers(rows: Rows, name: str) -> np.ndarray:
        """Scaling keeps the order of numbers, so their quantile bins are those of the raw column."""
        entries = entries_of(rows, starts[name][1])
        return np.where(entries.features == starts[name][0], entries.values, np.nan)

    for name, (number, kind) in binned.items():
        sample, coder = Sample(), BinnedCoder(name, kind)
        sample.add(numbers(fold.train.whole.rows, number))
        coder.restore(coder.summarize(sample))
        added.append((number, coder.edges, encoder.n_features, len(encoder.field_names)))
        encoder.coders = [*encoder.coders, coder]

    def extended(rows: Rows) -> Rows:
        bins = [(Rows.of(bins_of(numbers(rows, number), edges)), *first) for number, edges, *first in added]
        return side_by_side([(rows, 0, 0), *bins])  # type: ignore[list-item]

    return replace(_changed(fold, extended), encoder=encoder)


def _with_crosses(fold: Problem, declared: Collection[kinds.Cross]) -> Problem:
    encoder, policy = copy(fold.encoder), VocabularyPolicy()
    crossed = {name for cross in declared for name in cross.fields}
    numbers = {name: number for number, name in enumerate(encoder.field_names) if name in crossed}

    def fields(rows: Rows) -> dict[str, Rows]:
        return {name: entries_of(rows, number) for name, number in numbers.items()}

    trained, spans = fields(fold.train.whole.rows), encoder.spans()
    sets = [members for cross in declared for members in combinations(cross.fields, cross.order)]
    encoder.pairs = [FieldCross("×".join(members), kinds.Cross(*members, order=len(members))) for members in sets]
    for cross in encoder.pairs:
        cross.follow(np.arange(0), spans)
        cross.observe(trained, policy)
        cross.vocabulary.end_pass(policy)
    firsts = list(encoder.starts().values())[len(encoder.coders) :]

    def extended(rows: Rows) -> Rows:
        members = fields(rows)
        added = [(cross.encode(members), *first) for cross, first in zip(encoder.pairs, firsts, strict=True)]
        return side_by_side([(rows, 0, 0), *added])

    return replace(_changed(fold, extended), encoder=encoder)


@dataclass(frozen=True, eq=False)
class Variant:
    folds: list[Problem]
    added: Mapping[str, kinds.Kind] = field(default_factory=dict)  # fields by name
    left_out: frozenset[str] = frozenset()  # fields, which keep their numbers here but have no entries
    recency: float = 0.0

    @cached_property
    def compact(self) -> list[Problem]:
        return [compacted(fold) for fold in self.folds]

    @property
    def encoder(self) -> Encoder:
        return self.folds[0].encoder

    @property
    def n_rows(self) -> int:
        """Counts the rows of one epoch over all folds."""
        return sum(fold.train.n_rows for fold in self.folds)

    def free_name(self, wanted: str) -> str:
        """Gives a name that no field has, and that could not be taken for a column's."""
        encoder = self.encoder
        taken = {name.strip().casefold() for name in (*encoder.sources, *encoder.field_names, *encoder.kinds())}
        while wanted.strip().casefold() in taken:
            wanted += "_"
        return wanted

    def without(self, names: Collection[str]) -> Variant:
        """Takes out these fields, and any cross of them."""
        gone = {*names, *(cross.name for cross in self.encoder.pairs if set(cross.kind.fields) & set(names))}
        is_kept = np.array([name not in gone for name in self.encoder.field_names])
        folds = [_changed(fold, lambda rows: rows.where(is_kept[rows.fields])) for fold in self.folds]
        return replace(self, folds=folds, left_out=self.left_out | set(names))

    def with_bins(self, binned: Mapping[str, tuple[str, kinds.Binned]]) -> Variant:
        """Adds fields by name, each with the Numeric field that it bins. There must be no cross yet."""
        added = {name: kind for name, (_, kind) in binned.items()}
        return replace(self, folds=[_with_bins(fold, binned) for fold in self.folds], added={**self.added, **added})

    def with_crosses(self, crosses: Mapping[str, kinds.Cross]) -> Variant:
        """Adds crosses, whose combinations are counted in each fold's training rows. There must be none yet."""
        folds = [_with_crosses(fold, crosses.values()) for fold in self.folds]
        return replace(self, folds=folds, added={**self.added, **crosses})

    def with_recency(self, recency: float) -> Variant:
        def weighted(fold: Problem) -> Problem:
            train = fold.train.whole
            assert train.ages is not None
            weights = train.weights * recency_weights(train.ages, recency)
            weights *= train.weights.sum(dtype=float) / weights.sum(dtype=float)
            return replace(fold, train=Dataset.of(replace(train, weights=weights.astype(np.float32))))

        return replace(self, folds=[weighted(fold) for fold in self.folds], recency=recency)
