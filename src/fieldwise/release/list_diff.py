"""Two rankers' lists for the same users, measured against the same held-out rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.confidence import Estimate, mean_of
from fieldwise.features.vocabulary import KeyIndex, keys_of
from fieldwise.models.model import Model
from fieldwise.recommend.inputs import whole
from fieldwise.recommend.recommender import Recommender, recommender_of
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch
from fieldwise.training.data.interactions import are_in, ids_in, sets_of
from fieldwise.training.solvers.ranking.choices import Positives
from fieldwise.training.solvers.ranking.lists import QUERIES_PER_BLOCK, list_metrics

_LISTS_AT_A_TIME = 16 * QUERIES_PER_BLOCK  # so that memory does not grow with the number of users
Estimates = dict[str, Estimate]


def _estimates(
    recommender: Recommender, askers: Batch, wanted: Rows, numbering: KeyIndex, top: int, n_threads: int
) -> Estimates:
    """`numbering` numbers the items of `wanted`, which the recommender's own catalogue may lack."""
    catalogue, parts = recommender.catalogue, []
    renumbered = np.append(numbering.find(keys_of(recommender.items.ids.cast(pl.String))), -1)
    for start in range(0, len(askers), _LISTS_AT_A_TIME):
        some = askers.take(np.arange(start, min(start + _LISTS_AT_A_TIME, len(askers))))
        queries, numbers = recommender.described(some)
        vectors = recommender.query_vectors(queries, n_threads) if recommender.has_vectors else None
        blocks = recommender.lists(queries, vectors, catalogue, recommender.seen_by(numbers, catalogue), top, n_threads)
        found = renumbered[np.concatenate([places for _, places, _ in blocks])]
        found = np.pad(
            found, ((0, 0), (0, min(top, numbering.size) - min(found.shape[1], numbering.size))), constant_values=-1
        )
        parts.append(list_metrics(found, wanted.slice(start, start + len(some))))
    return {name: mean_of(np.concatenate([part[name] for part in parts]), np.ones(len(askers))) for name in parts[0]}


def list_estimates(
    old: Model, new: Model, data: Any, y: Any, top: int, n_threads: int
) -> tuple[dict[str, Any], Estimates, Estimates]:
    """Gives the counts, and each model's means over users.

    A row counts if either model could list its item and neither was trained on it. An item that only one model
    knows is a miss for the other.
    """
    both = recommender_of(old, n_threads), recommender_of(new, n_threads)
    if len(names := {(one.users.name, one.items.name) for one in both}) > 1:
        raise FieldwiseError("The two rankers have different user or item columns. Evaluate each alone.")
    user, item = names.pop()
    table = Positives(new.labelled(data, y), user, item)
    about_users = [[user, *filter(table.find, one.users.table.columns[1:])] for one in both]
    rows = whole(table, list(dict.fromkeys([*about_users[0], *about_users[1], item])))
    users, items = ids_in(rows, user), ids_in(rows, item)
    is_known = np.any([one.items.find(items) >= 0 for one in both], 0)
    is_seen = np.any([are_in(one.interactions.seen, one.users.find(users), one.items.find(items)) for one in both], 0)
    if not len(usable := np.flatnonzero(is_known & ~is_seen)):
        raise FieldwiseError(f"No row of {table.label} has a known item that is new to both models. Give later rows.")
    _, firsts, lists = np.unique(keys_of(users.gather(usable)), return_index=True, return_inverse=True)
    numbering, askers = KeyIndex(), rows.take(usable[firsts])
    wanted = sets_of(lists, numbering.add(keys_of(items.gather(usable))), len(firsts))
    before, after = (
        _estimates(
            one,
            replace(askers, columns={name: askers.columns[name] for name in names}),
            wanted,
            numbering,
            top,
            n_threads,
        )
        for one, names in zip(both, about_users, strict=True)
    )
    counts = {"rows": len(usable), "skipped_rows": len(rows) - len(usable), "lists": len(askers), "top": top}
    return counts, before, after
