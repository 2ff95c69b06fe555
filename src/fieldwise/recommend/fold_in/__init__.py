"""Fits users' vectors to their fresh events, with all else held still and no change to the model."""

import numpy as np

from fieldwise.recommend.fold_in import gaussian, least_squares
from fieldwise.recommend.fold_in.events import fresh_events
from fieldwise.recommend.recommender import Recommender
from fieldwise.tables.table import Batch, Table


def fold_in(recommender: Recommender, queries: Batch, vectors: np.ndarray, seen: Table) -> None:
    """Changes in place the `vectors` of the queries whose users have rows in `seen` that training did not have."""
    events = fresh_events(recommender, queries, seen)
    if len(events.rows):
        method = least_squares if recommender.model.chosen.get("solver") == "ials" else gaussian
        method.fold_in(recommender, events, vectors)
