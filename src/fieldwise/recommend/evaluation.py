"""How good a model's lists are: over the whole catalogue beside popularity, and over new items beside chance."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError
from fieldwise.models.model import Model
from fieldwise.recommend.candidates import places_among
from fieldwise.recommend.inputs import whole
from fieldwise.recommend.recommender import Candidates, Recommender, recommender_of
from fieldwise.rows import Rows
from fieldwise.tables.table import Batch
from fieldwise.training.data.interactions import are_in, ids_in, sets_of
from fieldwise.training.solvers.ranking.choices import Positives
from fieldwise.training.solvers.ranking.lists import QUERIES_PER_BLOCK, best_products, list_metrics

_LISTS_AT_A_TIME = 16 * QUERIES_PER_BLOCK  # so that memory does not grow with the number of users


@dataclass(frozen=True)
class ListTrial:
    """Lists to make from some items, and for each the places of those that it should hold."""

    askers: Batch
    offered: Candidates
    wanted: Rows

    @classmethod
    def of(cls, askers: Batch, list_keys: np.ndarray, offered: Candidates, places: np.ndarray) -> ListTrial:
        """Rows with equal keys share a list."""
        _, firsts, lists = np.unique(list_keys, return_index=True, return_inverse=True)
        return cls(askers.take(firsts), offered, sets_of(lists, places, len(firsts)))

    def blocks(self, recommender: Recommender, top: int, n_threads: int) -> Iterator[tuple[np.ndarray, Rows, Rows]]:
        """Yields the model's lists, what they should hold, and what they may not."""
        for start in range(0, len(self.askers), _LISTS_AT_A_TIME):
            stop = min(start + _LISTS_AT_A_TIME, len(self.askers))
            queries, numbers = recommender.described(self.askers.take(np.arange(start, stop)))
            vectors = recommender.query_vectors(queries, n_threads) if recommender.has_vectors else None
            barred = recommender.seen_by(numbers, self.offered)
            lists = recommender.ranked(queries, vectors, self.offered, barred, top, n_threads)
            yield lists, self.wanted.slice(start, stop), barred


class _Tally:
    """Each list's metrics, and which items any list holds."""

    def __init__(self, n_items: int) -> None:
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self._is_listed = np.zeros(n_items, bool)

    def add(self, lists: np.ndarray, wanted: Rows) -> None:
        self._is_listed[lists[lists >= 0]] = True
        for name, values in list_metrics(lists, wanted).items():
            self._parts[name].append(values)

    def means(self, prefix: str, lists: Any = slice(None)) -> dict[str, float]:
        return {prefix + name: float(np.concatenate(parts)[lists].mean()) for name, parts in self._parts.items()}

    def overall(self, prefix: str = "") -> dict[str, float]:
        return self.means(prefix) | {prefix + "coverage": float(self._is_listed.mean())}


def evaluate_ranker(
    model: Model, data: Any, top: int = 10, n_threads: int = 1, per_row: bool = False, y: Any = None
) -> dict[str, Any]:
    """Gives means over one list for each user of `data`, with no context; or `per_row`, one in each row's context.

    Rows whose item training never had are measured apart. Those whose item it had with that user are skipped.
    """
    check_number("top", top, 1, whole=True)
    recommender = recommender_of(model, n_threads)
    users, items = recommender.users, recommender.items
    table = Positives(model.labelled(data, y), users.name, items.name)
    described = recommender.query_columns if per_row else users.table.columns[1:]
    of_queries = [users.name, *filter(table.find, described)]
    of_items = [items.name, *filter(table.find, recommender.item_columns[1:])]
    rows = whole(table, [*of_queries, *of_items])
    user_ids, item_ids = ids_in(rows, users.name), ids_in(rows, items.name)
    list_keys = np.arange(len(rows)) if per_row else users.keys_of(user_ids)

    def part(picked: np.ndarray, names: list[str]) -> Batch:
        return replace(rows, columns={name: rows.columns[name] for name in names}).take(picked)

    chosen = items.find(item_ids)
    usable = np.flatnonzero((chosen >= 0) & ~are_in(recommender.interactions.seen, users.find(user_ids), chosen))
    new = np.flatnonzero(chosen < 0)
    if not len(usable) and not len(new):
        raise FieldwiseError(
            f"No row of {table.label} has an item of training that is new to its user. Evaluate on held-out rows."
        )
    result: dict[str, Any] = {"rows": len(usable), "skipped_rows": len(rows) - len(usable), "lists": 0, "top": top}
    if len(usable):
        trial = ListTrial.of(part(usable, of_queries), list_keys[usable], recommender.catalogue, chosen[usable])
        result |= _over_the_catalogue(recommender, trial, top, n_threads)
    if len(new):
        # In the order of a hash: ties would otherwise go to the items that come first, which are the popular ones.
        distinct = new[np.unique(items.keys_of(item_ids.gather(new)), return_index=True)[1]]
        offered = recommender.candidates_of(part(distinct, of_items), n_threads)
        places = places_among(offered, recommender, item_ids.gather(new))
        trial = ListTrial.of(part(new, of_queries), list_keys[new], offered, places)
        result |= _over_new_items(recommender, trial, top, n_threads)
    return result


def _over_the_catalogue(recommender: Recommender, trial: ListTrial, top: int, n_threads: int) -> dict[str, Any]:
    ours, popular = _Tally(len(trial.offered)), _Tally(len(trial.offered))
    popularity = recommender.interactions.popularity()[:, None].astype(np.float32)
    for lists, wanted, barred in trial.blocks(recommender, top, n_threads):
        ours.add(lists, wanted)
        popular.add(best_products(np.ones((len(lists), 1), np.float32), popularity, barred, top), wanted)
    result = {"lists": len(trial.askers)} | ours.overall() | popular.overall("popularity_")
    is_new = recommender.users.find(ids_in(trial.askers, recommender.users.name)) < 0
    for prefix, lists in (("known_users_", ~is_new), ("new_users_", is_new)) if is_new.any() else ():
        result[prefix + "lists"] = int(lists.sum())
        result |= ours.means(prefix, lists) if lists.any() else {}
    return result


def _over_new_items(recommender: Recommender, trial: ListTrial, top: int, n_threads: int) -> dict[str, Any]:
    ours, n_items = _Tally(len(trial.offered)), len(trial.offered)
    for lists, wanted, _ in trial.blocks(recommender, top, n_threads):
        ours.add(lists, wanted)
    # In a random list, each place holds a wanted item with the chance n_wanted / n_items.
    n_wanted, best_sums = np.diff(trial.wanted.offsets), np.cumsum(1 / np.log2(np.arange(min(top, n_items)) + 2))
    ndcgs = n_wanted / n_items * best_sums[-1] / best_sums[np.minimum(n_wanted, len(best_sums)) - 1]
    by_chance = {"new_items_chance_ndcg": float(ndcgs.mean()), "new_items_chance_recall": len(best_sums) / n_items}
    return {"new_items": n_items, "new_items_lists": len(trial.askers)} | ours.overall("new_items_") | by_chance
