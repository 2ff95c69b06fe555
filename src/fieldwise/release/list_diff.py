"""Two rankers' lists for the same users, measured against the same held-out rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError
from fieldwise.evaluation.confidence import Estimate, mean_of
from fieldwise.features.vocabulary import KeyIndex
from fieldwise.models.model import Model
from fieldwise.recommend.evaluation import ListTrial
from fieldwise.recommend.inputs import whole
from fieldwise.recommend.recommender import Recommender, recommender_of
from fieldwise.tables.table import Batch
from fieldwise.training.data.interactions import are_in, ids_in
from fieldwise.training.solvers.ranking.choices import Positives
from fieldwise.training.solvers.ranking.lists import list_metrics

Estimates = dict[str, Estimate]


def _estimates(
    recommender: Recommender, askers: Batch, list_keys: np.ndarray, items: pl.Series, top: int, n_threads: int
) -> Estimates:
    """Each row wants its item. Those that the catalogue lacks are numbered after it, where no list can hold them."""
    places = recommender.items.find(items)
    places = np.where(
        places >= 0, places, len(recommender.catalogue) + KeyIndex().add(recommender.items.keys_of(items))
    )
    trial = ListTrial.of(askers, list_keys, recommender.catalogue, places)
    parts = [list_metrics(lists, wanted) for lists, wanted, _ in trial.blocks(recommender, top, n_threads)]
    weights = np.ones(len(trial.askers))
    return {name: mean_of(np.concatenate([part[name] for part in parts]), weights) for name in parts[0]}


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
    list_keys, chosen, askers = both[1].users.keys_of(users.gather(usable)), items.gather(usable), rows.take(usable)
    before, after = (
        _estimates(
            one,
            replace(askers, columns={name: askers.columns[name] for name in names}),
            list_keys,
            chosen,
            top,
            n_threads,
        )
        for one, names in zip(both, about_users, strict=True)
    )
    counts = {"rows": len(usable), "skipped_rows": len(rows) - len(usable), "lists": len(np.unique(list_keys))}
    return counts | {"top": top}, before, after
