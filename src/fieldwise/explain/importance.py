"""How much each column matters to a model, and which two columns matter together."""

from __future__ import annotations

from itertools import chain, combinations
from typing import Any

import numpy as np
import polars as pl

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError
from fieldwise.explain.columns import Columns, column_of
from fieldwise.explain.explainer import Explainer, score_units
from fieldwise.explain.probes import centred_scores, feature_importances
from fieldwise.explain.survey import Survey
from fieldwise.features.coders.numbers import VectorCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.coders.sparse import ID_BITS
from fieldwise.features.encoder import Encoder
from fieldwise.models.model import Model
from fieldwise.rows import Rows, side_by_side
from fieldwise.tables.frames import Frame

_MOST_PAIRED_COLUMNS = 40  # Their 780 pairs are each scored on the whole sample.


def importances(explainer: Explainer, rows: Rows, n_threads: int = 1) -> np.ndarray:
    """The mean size of each column's contribution, to any class. Crosses are shared among their columns."""
    columns = explainer.columns
    totals = np.zeros(len(columns.names) + 2)  # with places for what a sparse row lacks, and for padding
    for parts in chain.from_iterable(method.parts(rows, n_threads) for method in explainer.methods):
        amounts = parts.amounts
        if columns.crossed and amounts.shape[1] == len(columns.names):  # A deep model's are shared already.
            amounts = columns.without_crosses(amounts)
        np.add.at(totals, parts.columns[:, : amounts.shape[1]], np.abs(amounts))
    return (
        totals[: len(columns.names) - len(columns.crossed)]
        * abs(explainer.scale)
        / (len(rows) * len(explainer.methods))
    )


def _mixed(encoder: Encoder, columns: Columns, base: Rows, other: Rows, swapped: tuple[int, ...]) -> Rows:
    """Gives `base` with the entries of `other` in the `swapped` columns, and with their crosses made anew."""
    stale = [cross for cross, members in columns.crossed.items() if set(members) & set(swapped)]
    kept, taken = ~np.isin(columns.of_entries(base), [*swapped, *stale]), np.isin(columns.of_entries(other), swapped)
    rows = side_by_side([(base.where(kept), 0, 0), (other.where(taken), 0, 0)])
    if stale:
        names = {columns.names[cross] for cross in stale}
        pairs, starts = [pair for pair in encoder.pairs if pair.name in names], encoder.starts()
        needed = {name for pair in pairs for name in pair.kind.fields}
        plain = rows.where(rows.fields < len(encoder.field_names) - len(encoder.pairs))
        fields = {name: plain.where(plain.fields == i) for i, name in enumerate(encoder.field_names) if name in needed}
        rows = side_by_side([(rows, 0, 0), *((pair.encode(fields), *starts[pair.name]) for pair in pairs)])
    return rows.sorted_by(rows.fields)


def interactions(explainer: Explainer, rows: Rows, chosen: np.ndarray, n_threads: int = 1) -> np.ndarray:
    """How far each two of the `chosen` columns are from adding up, in units of the raw score.

    Each row takes column a, column b, and both, from its neighbour. The second difference of those scores is
    ⟨a − a′, b − b′⟩ in an FM, so half its root mean square is that of the pair's term without its two main effects.
    """
    model, other = explainer.model, rows.take(np.roll(np.arange(len(rows)), 1))

    def score(*swapped: int) -> np.ndarray:
        mixed = _mixed(model.encoder, explainer.columns, rows, other, swapped)
        return explainer.scale * centred_scores(model.scorer, mixed, n_threads)

    plain, alone = score(), [score(column) for column in chosen]
    strengths = np.zeros((len(chosen), len(chosen)))
    for a, b in combinations(range(len(chosen)), 2):
        differences = plain - alone[a] - alone[b] + score(chosen[a], chosen[b])
        strengths[a, b] = strengths[b, a] = np.sqrt(np.square(differences).mean()) / 2
    return np.where(strengths > 1e-5 * np.abs(plain).max(), strengths, 0)  # below that is float32's rounding


class Importance:
    """A model's columns, measured on a sample of encoded rows."""

    def __init__(self, model: Model, rows: Rows, n_threads: int = 1) -> None:
        self.model, self.rows, self.n_threads = model, rows, n_threads
        self.explainer = Explainer(model, background=rows if model.background is None else None)
        self.sizes = importances(self.explainer, rows, n_threads)
        self.order = np.argsort(-self.sizes, kind="stable")

    @classmethod
    def of(cls, model: Model, data: Any = None, n_threads: int = 1) -> Importance:
        """Measures on a sample of `data`, or without it on the training rows that the model keeps."""
        if data is None:
            return cls(model, _background_of(model), n_threads)
        return cls(model, Survey.of(model, model.batches(data), n_threads).sample, n_threads)

    @property
    def units(self) -> str:
        return score_units(self.model)

    def ranked(self) -> dict[str, float]:
        """Gives each column's importance, the largest first."""
        return {self.explainer.columns.names[column]: float(self.sizes[column]) for column in self.order}

    def strengths(self, n_columns: int) -> tuple[list[str], np.ndarray]:
        """Gives the names of the most important columns, and the matrix of their interactions."""
        chosen = self.order[:n_columns]
        names = [self.explainer.columns.names[column] for column in chosen]
        return names, interactions(self.explainer, self.rows, chosen, self.n_threads)

    def strongest_pairs(self, top: int | None) -> pl.DataFrame:
        if top is not None:
            check_number("top", top, 1, whole=True)
        names, strengths = self.strengths(_MOST_PAIRED_COLUMNS)
        pairs = [(names[a], names[b], strengths[a, b]) for a, b in zip(*np.nonzero(np.triu(strengths)), strict=True)]
        table = pl.DataFrame(pairs, {"first": pl.String, "second": pl.String, "strength": pl.Float64}, orient="row")
        return table.sort("strength", descending=True, maintain_order=True)[:top]


def _background_of(model: Model) -> Rows:
    if model.background is None:
        raise FieldwiseError(
            "A compact or imported model keeps no training rows to measure its columns on. "
            "Use the full model, or give some rows to strongest_pairs, a plot or the report."
        )
    return model.background


def _of_matrix_columns(model: Model, n_threads: int) -> np.ndarray:
    """Gives a value for each column of a sparse matrix, or for each feature of libsvm or libffm text."""
    sparse, rows = model.encoder.sparse, _background_of(model)
    assert sparse is not None
    keys = sparse.vocabulary.index.keys
    sizes = feature_importances(model, rows, np.arange(len(keys)), sparse.feature_fields(), n_threads)
    if model.layout.width is None:
        return sizes
    ids = (keys % (np.uint64(1) << ID_BITS)).astype(np.int64)
    return np.bincount(ids, sizes, model.layout.width)[: model.layout.width]


def _of_table_columns(model: Model, n_threads: int) -> np.ndarray:
    """Hands the importance of each column of an explanation on to the input columns that it is made from."""
    rows, encoder = _background_of(model), model.encoder
    sizes, starts = Importance(model, rows, n_threads).ranked(), encoder.starts()
    inputs = Frame({name: np.empty(0) for name in model.layout.inputs}, 0)
    totals = dict.fromkeys(inputs.names, 0.0)
    for coder in encoder.coders:
        if isinstance(coder, SideTableCoder):
            size = sum(sizes.pop(f"{coder.name}.{name}", 0.0) for name in Columns.of(coder.encoder).names)
        else:
            size = sizes.pop(column_of(coder), 0.0)
        shares = np.ones(len(coder.sources))
        if isinstance(coder, VectorCoder) and len(shares) > 1:
            first, field = starts[coder.name]
            features, fields = first + np.arange(coder.size), np.full(coder.size, field)
            shares = feature_importances(model, rows, features, fields, n_threads)
        for source, share in zip(coder.sources, shares / (shares.sum() or 1), strict=True):
            if name := inputs.find(source):
                totals[name] += size * share
    return np.array(list(totals.values()))


def input_importances(model: Model, n_threads: int = 1) -> np.ndarray:
    """Gives each input column's share of the importance, in the order of the training table."""
    sizes = _of_matrix_columns(model, n_threads) if model.layout.is_sparse else _of_table_columns(model, n_threads)
    return sizes / (sizes.sum() or 1)
