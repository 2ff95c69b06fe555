"""The estimators' `recommend`, and the vectors of users and items."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from fieldwise.estimators.base import Estimator
from fieldwise.forks import watched_after_fork
from fieldwise.limits import thread_count
from fieldwise.training.data.interactions import KEY, Interactions


class Recommends(Estimator):
    @property
    def roles_(self) -> dict[str, list[str]]:
        """The columns of the "user", the "item" and the "context", for a model fitted with `user` and `item`."""
        if KEY not in self._model.extras:
            raise AttributeError("The model was fitted without user and item, so its columns have no roles.")
        return Interactions.from_state(self._model.extras[KEY]).roles(self._model.encoder)

    @watched_after_fork
    def recommend(
        self,
        users: Any = None,
        top: int = 10,
        *,
        context: Mapping[str, Any] | None = None,
        candidates: Any = None,
        exclude: Any = None,
        keep: Sequence[str] = (),
        seen: Any = None,
        include_seen: bool = False,
        user: str | None = None,
        item: str | None = None,
    ) -> pl.DataFrame:
        """List each user's best items, leaving out those that they have seen.

        Parameters
        ----------
        users : id, list of ids or table, default=None
            A table may also hold user and context columns. By default all users of training.
        top : int, default=10
            The length of each list.
        context : dict, default=None
            Values of context columns for all users, such as `{"device": "phone"}`.
        candidates : list of ids or table, default=None
            The items to choose from. A table may also describe them. By default all items of training.
            A table with the user column too gives each user their own, and by default names the users.
        exclude : list of ids, list of tuples or table, default=None
            Items to leave out of all lists; or pairs of a user and an item, as tuples or as a table with both columns.
        keep : list of str, default=()
            Columns of the candidates' table to copy, such as a title.
        seen : table, default=None
            Rows that the model was not trained on. An FM moves each user's vector to fit them, with no refit.
        include_seen : bool, default=False
            Leave out neither the items of training nor those in `seen`.
        user, item : str, default=None
            The id columns, for a model that was fitted without them. `seen` is then its training rows.

        Returns
        -------
        polars.DataFrame
            The user, the item, "rank" and "score", which is the prediction. The best comes first.
        """
        from fieldwise.recommend.lists import recommend

        return recommend(
            self._model,
            users,
            top,
            context=context,
            candidates=candidates,
            exclude=exclude,
            keep=keep,
            seen=seen,
            include_seen=include_seen,
            user=user,
            item=item,
            n_threads=thread_count(self.n_jobs),
        )


class HasVectors(Estimator):
    """For an FM, whose score is an inner product of the user's side and the item's."""

    @watched_after_fork
    def similar_items(
        self, items: Any = None, top: int = 10, *, candidates: Any = None, exclude: Any = None, keep: Sequence[str] = ()
    ) -> pl.DataFrame:
        """List the items nearest to each item.

        Parameters
        ----------
        items : id, list of ids or table, default=None
            By default all items of training.
        top : int, default=10
            The length of each list.
        candidates : list of ids or table, default=None
            The items to choose from. A table may also describe them. By default all items of training.
        exclude : list of ids or table, default=None
            Items to leave out of all lists.
        keep : list of str, default=()
            Columns of the candidates' table to copy, such as a title.

        Returns
        -------
        polars.DataFrame
            The item, "similar", "rank" and "score", which is the cosine of their vectors.
        """
        from fieldwise.recommend.vectors import similar_items

        return similar_items(self._model, items, top, candidates, keep, thread_count(self.n_jobs), exclude)

    @watched_after_fork
    def user_vectors(
        self, users: Any = None, *, context: Mapping[str, Any] | None = None, seen: Any = None
    ) -> pl.DataFrame:
        """Give users' vectors, whose inner product with an item's is the raw score.

        Parameters
        ----------
        users : id, list of ids or table, default=None
            A table may also hold user and context columns. By default all users of training.
        context : dict, default=None
            Values of context columns for all users, such as `{"device": "phone"}`.
        seen : table, default=None
            Rows that the model was not trained on. Each user's vector is moved to fit them.

        Returns
        -------
        polars.DataFrame
            Each user and its "vector".
        """
        from fieldwise.recommend.vectors import user_vectors

        return user_vectors(self._model, users, context, seen, thread_count(self.n_jobs))

    @watched_after_fork
    def item_vectors(self, items: Any = None) -> pl.DataFrame:
        """Give items' vectors, for an index that finds the largest inner products.

        Parameters
        ----------
        items : id, list of ids or table, default=None
            By default all items of training.

        Returns
        -------
        polars.DataFrame
            Each item and its "vector".
        """
        from fieldwise.recommend.vectors import item_vectors

        return item_vectors(self._model, items, thread_count(self.n_jobs))
