"""The FM that learns to rank items from interactions."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from fieldwise.estimators.explaining import Explains
from fieldwise.estimators.exporting import Exports
from fieldwise.estimators.factorization import Auto, WithFactors
from fieldwise.estimators.recommending import HasVectors, Recommends
from fieldwise.estimators.scoring import Ranks
from fieldwise.recommend.evaluation import evaluate_ranker
from fieldwise.training.settings import thread_count
from fieldwise.training.solvers.ranking.steps import fit_ranker, labelled_like, update_ranker


class FMRanker(Explains, Exports, HasVectors, Ranks, Recommends, WithFactors):
    """A factorization machine that learns, from what users chose, which items to list first.

    Parameters
    ----------
    n_factors : the length of each feature's vector; 0 ranks by the items' weights alone.
    user, item : the columns of user and item ids. Both are needed.
    loss : "softmax" (sampled, with the logQ correction), "warp" or "bpr".
    learning_rate, l2 : the step size and the strength of regularisation. docs/recommending.md has the objective.
    max_epochs : the most passes over the rows; without early stopping, exactly this many.
    early_stopping : keep the epoch with the best NDCG on `eval_set`, or else on rows held out.
    validation_time, validation_group : a column by which to hold out the latest rows, or whole groups.
    columns : a dict from field names to kinds, such as a `SideTable` of items. Other columns are inferred.
    checkpoint : a file in which a long fit keeps its progress, and from which the same fit goes on.
    n_jobs : the number of threads, by default all. It does not change the result.
    random_state : the seed; None draws a new one for each fit.
    verbose : show the columns' treatment and each epoch's losses.
    """

    _model_name, _task = "fm", "ranking"

    def __init__(
        self,
        n_factors: int | Auto = "auto",
        *,
        user: str | None = None,
        item: str | None = None,
        loss: Literal["softmax", "warp", "bpr"] = "softmax",
        learning_rate: float | Auto = "auto",
        l2: float | Auto = "auto",
        max_epochs: int | Auto = "auto",
        early_stopping: bool = True,
        validation_time: str | None = None,
        validation_group: str | None = None,
        columns: Mapping[str, Any] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.n_factors = n_factors
        self.user = user
        self.item = item
        self.loss = loss
        self.learning_rate = learning_rate
        self.l2 = l2
        self.max_epochs = max_epochs
        self.early_stopping = early_stopping
        self.validation_time = validation_time
        self.validation_group = validation_group
        self.columns = columns
        self.checkpoint = checkpoint
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, eval_set: Any = None) -> Self:
        """Learn from interactions: each row of X, or given `y`, each in which that is above zero.

        X is a frame or one or more paths. `y` and `sample_weight` are each a column's name or a value for each
        row. `eval_set` is the rows to stop on: X alone, or `(X, y)`.
        """
        with self._progress() as progress:
            return self._keep(fit_ranker(X, self._settings(), eval_set, progress, sample_weight, y))

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, forget_after: int | None = None) -> Self:
        """One more epoch, on these rows. New ids get features, and with `forget_after`, ids that this many
        updates in a row have not had lose theirs."""
        with self._progress() as progress:
            if not self.__sklearn_is_fitted__():
                settings = self._settings(max_epochs=1, early_stopping=False, checkpoint=None)
                self._fitted = fit_ranker(X, settings, None, progress, sample_weight, y)
                return self
            model = self._model
            data = labelled_like(model.layout, model.target, model.settings["item"], X, y, sample_weight)
            changes = {"learning_rate": self.learning_rate, "l2": self.l2, "n_jobs": self.n_jobs}
            self._fitted = update_ranker(model, data, forget_after, progress, **changes)
            return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's score. Scores compare items for one user and context, and mean nothing across them."""
        return self._predictions(X)

    def evaluate(self, X: Any, y: Any = None, *, top: int = 10, per_row: bool = False) -> dict[str, Any]:
        """NDCG, recall and MRR of lists of `top` items, on held-out interactions, beside those of popularity.

        There is one list for each user, with no context; or `per_row`, one in each row's context.
        """
        return evaluate_ranker(self._model, X, top, thread_count(self.n_jobs), per_row, y)

    def score(self, X: Any, y: Any = None) -> float:
        """The NDCG at 10 of `evaluate`."""
        return self.evaluate(X, y)["ndcg"]
