"""The estimators' `recommend`, and the vectors of users and items."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from fieldwise.estimators.base import Estimator
from fieldwise.training.settings import thread_count


class Recommends(Estimator):
    def recommend(
        self,
        users: Any = None,
        top: int = 10,
        *,
        context: Mapping[str, Any] | None = None,
        candidates: Any = None,
        keep: Sequence[str] = (),
        seen: Any = None,
        include_seen: bool = False,
        user: str | None = None,
        item: str | None = None,
    ) -> pl.DataFrame:
        """Each user's `top` unseen items, best first: the user, the item, "rank" and "score", the prediction.

        Parameters
        ----------
        users : an id, several, or a table that may also hold user and context columns; by default all users.
        context : values of context columns for all of them, such as `{"device": "phone"}`.
        candidates : ids, or a table that may also describe the items; by default all items of training.
        keep : columns of the candidates' table to copy, such as a title.
        seen : rows that the model was not trained on. Their items are left out too, and an FM fits a vector
            to them for each user that it does not know.
        include_seen : leave nothing out.
        user, item : the id columns, for a model that was fitted without them. `seen` is then its training rows.
        """
        from fieldwise.recommend.lists import recommend

        return recommend(
            self._model,
            users,
            top,
            context=context,
            candidates=candidates,
            keep=keep,
            seen=seen,
            include_seen=include_seen,
            user=user,
            item=item,
            n_threads=thread_count(self.n_jobs),
        )


class HasVectors(Estimator):
    """For an FM, whose score is an inner product of the user's side and the item's."""

    def similar_items(
        self, items: Any = None, top: int = 10, *, candidates: Any = None, keep: Sequence[str] = ()
    ) -> pl.DataFrame:
        """Each item's `top` nearest others: the item, "similar", "rank" and "score", their cosine."""
        from fieldwise.recommend.vectors import similar_items

        return similar_items(self._model, items, top, candidates, keep, thread_count(self.n_jobs))

    def user_vectors(
        self, users: Any = None, *, context: Mapping[str, Any] | None = None, seen: Any = None
    ) -> pl.DataFrame:
        """Each user and its "vector", whose inner product with an item's is the raw score."""
        from fieldwise.recommend.vectors import user_vectors

        return user_vectors(self._model, users, context, seen, thread_count(self.n_jobs))

    def item_vectors(self, items: Any = None) -> pl.DataFrame:
        """Each item and its "vector", for an index that finds the largest inner products."""
        from fieldwise.recommend.vectors import item_vectors

        return item_vectors(self._model, items, thread_count(self.n_jobs))
