"""How good a model's lists are, over the whole catalogue, beside lists of the most popular items."""

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.checks import check_number
from fieldwise.errors import FieldwiseError
from fieldwise.models.model import Model
from fieldwise.recommend.inputs import whole
from fieldwise.recommend.recommender import recommender_of
from fieldwise.training.data.interactions import are_in, ids_in, sets_of
from fieldwise.training.solvers.ranking.choices import Positives
from fieldwise.training.solvers.ranking.lists import QUERIES_PER_BLOCK, best_products, list_metrics

_LISTS_AT_A_TIME = 16 * QUERIES_PER_BLOCK  # so that memory does not grow with the number of users


def evaluate_ranker(
    model: Model, data: Any, top: int = 10, n_threads: int = 1, per_row: bool = False, y: Any = None
) -> dict[str, Any]:
    """Gives means over one list for each user of `data`, with no context; or `per_row`, one in each row's context.

    Rows that no list can hold are skipped: those whose item training never had, or had with that user.
    """
    check_number("top", top, 1, whole=True)
    recommender = recommender_of(model, n_threads)
    users, items, catalogue = recommender.users, recommender.items, recommender.catalogue
    table = Positives(model.labelled(data, y), users.name, items.name)
    described = recommender.query_columns if per_row else users.table.columns[1:]
    names = [users.name, *filter(table.find, described)]
    rows = whole(table, [*names, items.name])
    ids, chosen = ids_in(rows, users.name), items.find(ids_in(rows, items.name))
    is_usable = (chosen >= 0) & ~are_in(recommender.interactions.seen, users.find(ids), chosen)
    if not is_usable.any():
        raise FieldwiseError(
            f"No row of {table.label} has an item of training that is new to its user. Evaluate on held-out rows."
        )
    usable = np.flatnonzero(is_usable)
    keys = usable if per_row else ids.gather(usable).rank("dense").to_numpy()
    _, firsts, lists = np.unique(keys, return_index=True, return_inverse=True)
    wanted, askers = sets_of(lists, chosen[usable], len(firsts)), rows.take(usable[firsts])
    popularity, totals = recommender.interactions.popularity()[:, None].astype(np.float32), dict[str, float]()
    for start in range(0, len(askers), _LISTS_AT_A_TIME):
        some = askers.take(np.arange(start, min(start + _LISTS_AT_A_TIME, len(askers))))
        queries, numbers = recommender.described(replace(some, columns={name: some.columns[name] for name in names}))
        vectors = recommender.query_vectors(queries, n_threads) if recommender.has_vectors else None
        barred = recommender.seen_by(numbers, catalogue)
        blocks = recommender.lists(queries, vectors, catalogue, barred, top, n_threads)
        for prefix, found in (
            ("", np.concatenate([places for _, places, _ in blocks])),
            ("popularity_", best_products(np.ones((len(some), 1), np.float32), popularity, barred, top)),
        ):
            for name, values in list_metrics(found, wanted.slice(start, start + len(some))).items():
                totals[prefix + name] = totals.get(prefix + name, 0.0) + float(values.sum())
    counts = {"rows": len(usable), "skipped_rows": len(rows) - len(usable), "lists": len(askers), "top": top}
    return counts | {name: total / len(askers) for name, total in totals.items()}
