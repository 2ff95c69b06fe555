"""The encoder: the coders for a table's columns, planned from the table or restored from a model file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted, warn
from fieldwise.features import kinds
from fieldwise.features.coders import categories, numbers
from fieldwise.features.coders.base import Coder
from fieldwise.features.coders.crosses import FieldCross
from fieldwise.features.coders.foreign import ForeignCoder
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.coders.sparse import SparseCoder
from fieldwise.features.coders.timestamps import TimestampCoder
from fieldwise.features.coders.training_only import TrainingOnlyCoder
from fieldwise.features.feature_space import FeatureSpace
from fieldwise.features.labelled import Labelled
from fieldwise.features.planning import Fields, plan_kinds, review_kinds, sparse_coder
from fieldwise.features.vocabulary import VocabularyPolicy
from fieldwise.tables.table import Table

_CODERS: dict[type[kinds.Kind], Any] = {
    kinds.MultiValued: categories.MultiValuedCoder,
    kinds.Text: categories.TextCoder,
    kinds.Sequence: categories.SequenceCoder,
    kinds.Numeric: numbers.NumericCoder,
    kinds.Binned: numbers.BinnedCoder,
    kinds.Vector: numbers.VectorCoder,
    kinds.Timestamp: TimestampCoder,
    kinds.History: HistoryCoder,
    kinds.SideTable: SideTableCoder,
}
_SPARSE_CODERS: dict[str, Any] = {"sparse": SparseCoder, "foreign": ForeignCoder}

CrossChoice = Callable[["Encoder"], dict[str, kinds.Cross]]


def _coder(name: str, kind: kinds.Kind) -> Coder:
    if not isinstance(kind, kinds.Categorical):
        return _CODERS[type(kind)](name, kind)
    coder = categories.HashedCoder(name, kind) if kind.hash_size else categories.CategoricalCoder(name, kind)
    return TrainingOnlyCoder(coder) if kind.training_only else coder


def _blank_coder(saved: dict[str, Any]) -> Coder:
    """A coder of the saved kind, which has yet to restore what it learnt."""
    if (tag := saved["kind"]["kind"]) in _SPARSE_CODERS:
        return _SPARSE_CODERS[tag]()
    coder = _coder(saved["name"], kinds.kind_from(saved["kind"]))
    if isinstance(coder, SideTableCoder):
        coder.encoder = Encoder.from_state(saved["state"]["encoder"])
    return coder


class Encoder(FeatureSpace):
    """A feature space that chooses its coders by the kinds of a table's columns."""

    @classmethod
    def plan(
        cls,
        table: Table,
        columns: Mapping[str, Any] | None = None,
        fields: Fields | None = None,
        exclude: Sequence[str] = (),
        n_threads: int = 1,
        data: Labelled | None = None,
    ) -> Encoder:
        """An encoder for the table's columns, other than `exclude`, that has yet to `learn`.

        Given `data`, whose table it is, the target helps to tell ids from quantities.
        """
        if table.is_sparse:
            return cls([sparse_coder(table, columns, fields)], {}, {})
        planned, inferred, tentative = plan_kinds(table, columns, fields, exclude, n_threads, data)
        encoder = cls(
            [_coder(name, kind) for name, kind in planned.items() if not isinstance(kind, kinds.Cross | kinds.Ignore)],
            {name: kind for name, kind in planned.items() if isinstance(kind, kinds.Cross)},
            {name: "as declared" for name, kind in planned.items() if isinstance(kind, kinds.Ignore)},
        )
        encoder.inferred, encoder.tentative = inferred, tentative
        encoder.expects_more = bool(data and data.starts_a_stream)
        if leaked := [name for name in encoder.training_sources if table.find(name) in exclude]:
            raise FieldwiseError(f"{listed(leaked)} is the target or a weight, so it cannot be a feature too.")
        if not encoder.sources:
            raise FieldwiseError(f"{table.label} has no column to learn from.{table.hint()}")
        return encoder

    def redeclare(self, changed: Mapping[str, kinds.Kind]) -> None:
        """Give columns other kinds, before it learns."""
        self.coders = [_coder(c.name, changed[c.name]) if c.name in changed else c for c in self.coders]

    def review(self, data: Labelled) -> None:
        """Before an update: warn of the columns that its rows show to be ids, and which the first rows did not."""
        names = [name for name in self.tentative if data.table.find(name)]
        settled, ids = review_kinds(data, names) if names else ([], [])
        self.tentative = [name for name in self.tentative if name not in settled]
        for name in ids:
            fate = "left out" if name in self.left_out else "taken for a quantity"
            warn(
                f"Column {quoted(name)} now looks like ids, but was {fate} when the model was first fitted, and an "
                "update cannot change that. Declare it Categorical, and train again."
            )

    def _end_pass(self, policy: VocabularyPolicy, n_threads: int) -> dict[Coder, np.ndarray]:
        """Side tables are read after the first pass, so that workers need neither their files nor their rows."""
        for coder in self.coders:
            if isinstance(coder, SideTableCoder) and not policy.update:
                table, key = coder.open_table()
                coder.read_table(table, key, Encoder.plan(table, coder.kind.columns, exclude=[key]))
        return super()._end_pass(policy, n_threads)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Encoder:
        coders = [_blank_coder(saved) for saved in state["coders"]]
        encoder = cls(coders, kinds.kinds_from(state["crosses"]), dict(state["left_out"]))  # type: ignore[arg-type]
        encoder.pairs = [FieldCross(saved["name"], kinds.kind_from(saved["kind"])) for saved in state["pairs"]]  # type: ignore[arg-type]
        parts: list[Coder | FieldCross] = [*coders, *encoder.pairs]
        for part, saved in zip(parts, [*state["coders"], *state["pairs"]], strict=True):
            part.restore(saved["state"])
        encoder.updates, encoder.tentative = state["updates"], list(state["tentative"])
        spans = encoder.spans()
        for pair in encoder.pairs:
            pair.check(spans)
        return encoder
