"""What a report says of the columns: how much each matters, how they interact, and what is new in them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np

from fieldwise.explain.columns import Columns, column_of
from fieldwise.explain.explainer import Explainer
from fieldwise.features.coders.categories import VocabularyCoder
from fieldwise.features.coders.foreign import ForeignCoder
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.encoder import Encoder
from fieldwise.models.model import Model
from fieldwise.objectives.links import mean_of_draws
from fieldwise.rows import Rows, end_to_end, side_by_side
from fieldwise.tables.table import Batch

SAMPLE_ROWS = 1000


def _unseen_in(encoder: Encoder, batch: Batch) -> Iterator[tuple[str, float, float]]:
    """For each column of ids: how many of its values have no feature of their own, and how many there are."""
    for coder in encoder.coders:
        if isinstance(coder.owner, VocabularyCoder):
            rows = coder.encode(batch)
            sizes, row = np.abs(rows.values, dtype=float), rows.row_of_entries()
            shares = sizes / np.maximum(np.bincount(row, sizes)[row], 1e-30)  # each row's list counts once
            yield column_of(coder), shares[rows.features == 0].sum(), shares.sum()
        elif isinstance(coder, SideTableCoder):
            keys = coder.rows_of(batch.cells(coder.source).texts())
            yield coder.name, (keys == coder.index.size).sum(), len(batch)
        elif isinstance(coder, HistoryCoder):
            users = coder.users.find_texts(batch.cells(coder.kind.user).texts())
            yield coder.name, (users < 0).sum(), len(batch)
        elif coder is encoder.sparse:
            rows, n_fields = coder.encode(batch), len(coder.field_names)
            is_unseen = rows.features == (coder.n_ids if isinstance(coder, ForeignCoder) else -1)
            fields = np.minimum(rows.fields, n_fields - 1)
            names = coder.field_names if n_fields > 1 else ["all features"]
            yield from zip(
                names, np.bincount(fields, is_unseen, n_fields), np.bincount(fields, None, n_fields), strict=True
            )


@dataclass(frozen=True)
class Survey:
    """What one pass over a table finds."""

    n_rows: int
    unseen: dict[str, float]  # the share of each column's values, the largest first
    sample: Rows  # in random order

    @classmethod
    def of(cls, model: Model, batches: Iterator[Batch], n_threads: int = 1) -> Survey:
        rng, n_rows = np.random.default_rng(0), 0
        counts: dict[str, np.ndarray] = {}
        samples: list[Rows] = []
        keys = np.empty(0)
        for batch in batches:
            n_rows += len(batch)
            for name, *batch_counts in _unseen_in(model.encoder, batch):
                counts[name] = np.add(counts.get(name, 0), batch_counts)
            # The rows with the least random keys are a uniform sample.
            new_keys = rng.random(len(batch))
            least = np.argsort(new_keys)[:SAMPLE_ROWS]
            keys = np.concatenate([keys, new_keys[least]])
            kept = np.argsort(keys)[:SAMPLE_ROWS]
            rows = end_to_end([*samples, model.encoder.encode(batch.take(least), n_threads)])
            samples, keys = [rows.take(kept)], keys[kept]
        shares = {name: float(unseen / total) for name, (unseen, total) in counts.items() if total}
        return cls(n_rows, dict(sorted(shares.items(), key=lambda item: -item[1])), samples[0].flat())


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
        scores = explainer.scale * model.scorer.score(mixed, n_threads)
        return (
            mean_of_draws(scores) if model.n_outputs == 1 else scores - scores.mean(0)
        )  # Only gaps between classes count.

    plain, alone = score(), [score(column) for column in chosen]
    strengths = np.zeros((len(chosen), len(chosen)))
    for a, b in combinations(range(len(chosen)), 2):
        differences = plain - alone[a] - alone[b] + score(chosen[a], chosen[b])
        strengths[a, b] = strengths[b, a] = np.sqrt(np.square(differences).mean()) / 2
    return np.where(strengths > 1e-5 * np.abs(plain).max(), strengths, 0)  # below that is float32's rounding
