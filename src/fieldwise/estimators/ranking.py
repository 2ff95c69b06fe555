"""The FM that learns to rank items from interactions."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.estimators.declaring import estimator
from fieldwise.estimators.explaining import Explains
from fieldwise.estimators.exporting import Exports
from fieldwise.estimators.factorization import WithFactors
from fieldwise.estimators.parameters import RankerParameters
from fieldwise.estimators.recommending import HasVectors, Recommends
from fieldwise.estimators.scoring import Ranks
from fieldwise.limits import thread_count
from fieldwise.recommend.evaluation import evaluate_ranker


@estimator
class FMRanker(Explains, Exports, HasVectors, Ranks, Recommends, WithFactors, RankerParameters):
    """A factorization machine that learns, from what users chose, which items to list first.

    It needs both `user` and `item`, unless it is given a matrix. By default it tries a sampled softmax and implicit
    ALS, and tunes the better by NDCG.

    Examples
    --------
    >>> import fieldwise as fw
    >>> plays = {"listener": ["ann", "ann", "bo", "bo", "cy", "di"], "song": ["a", "b", "a", "b", "a", "c"]}
    >>> model = fw.FMRanker(4, user="listener", item="song").fit(plays)
    >>> model.recommend("cy", top=1)["song"].to_list()
    ['b']
    """

    _model_name, _task = "fm", "ranking"

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, eval_set: Any = None, callbacks: Any = None
    ) -> Self:
        """Learn from interactions.

        Parameters
        ----------
        X : frame, sparse matrix, path, list of paths or Files
            One row for each interaction; or a SciPy matrix of users by items, whose entries are weights.
        y : str or array-like of shape (rows,), default=None
            A column's name, or a value for each row. Only the rows in which it is above zero count.
        sample_weight : str or array-like of shape (rows,), default=None
            How much each row counts: a column's name, or a value for each row.
        eval_set : tuple or table, default=None
            The rows to stop on: X alone, or `(X, y)`. By default some training rows are held out.
        callbacks : list of callable, default=None
            Each gets every record of `history_` as its epoch ends, and may return True to stop the training.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, None, eval_set, callbacks)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, forget_after: int | None = None) -> Self:
        """Learn from more rows, for one epoch. New ids get features of their own.

        Parameters
        ----------
        X : frame, sparse matrix, path, list of paths or Files
            One row for each interaction; or a SciPy matrix of users by items, whose entries are weights.
        y : str or array-like of shape (rows,), default=None
            A column's name, or a value for each row. Only the rows in which it is above zero count.
        sample_weight : str or array-like of shape (rows,), default=None
            How much each row counts: a column's name, or a value for each row.
        forget_after : int, default=None
            Drop the ids that this many updates in a row, this one included, have not had.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._partial_fit(X, y, sample_weight, None, forget_after)

    def predict(self, X: Any) -> np.ndarray:
        """Score pairs of a user and an item.

        Parameters
        ----------
        X : frame, matrix, path, list of paths, Files, dict or list of dicts
            The rows. Columns are matched by name.

        Returns
        -------
        ndarray of shape (rows,)
            Scores compare items for one user and context, and mean nothing across them.
        """
        return self._predictions(X)

    def evaluate(self, X: Any, y: Any = None, *, top: int = 10, per_row: bool = False) -> dict[str, Any]:
        """Measure the model's lists on held-out interactions, beside lists of the most popular items.

        Parameters
        ----------
        X : frame, sparse matrix, path, list of paths or Files
            One row for each interaction; or a SciPy matrix of users by items, whose entries are weights.
        y : str or array-like of shape (rows,), default=None
            A column's name, or a value for each row. Only the rows in which it is above zero count.
        top : int, default=10
            The length of each list.
        per_row : bool, default=False
            Make a list in each row's context, in place of one for each user with no context.

        Returns
        -------
        dict
            NDCG, recall, MRR, hit rate and coverage by name, and the same of popularity. Users and items that
            training never had are also measured apart.
        """
        return evaluate_ranker(self._model, X, top, thread_count(self.n_jobs), per_row, y)

    def score(self, X: Any, y: Any = None) -> float:
        """Give the NDCG at 10 of `evaluate`.

        Parameters
        ----------
        X : frame, sparse matrix, path, list of paths or Files
            One row for each interaction; or a SciPy matrix of users by items, whose entries are weights.
        y : str or array-like of shape (rows,), default=None
            A column's name, or a value for each row. Only the rows in which it is above zero count.

        Returns
        -------
        float
            From 0 to 1; more is better.
        """
        if "ndcg" not in (result := self.evaluate(X, y)):
            raise FieldwiseError("No row has an item of training that is new to its user. For new items, use evaluate.")
        return result["ndcg"]
