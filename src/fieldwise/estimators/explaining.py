"""What the estimators tell of themselves: explanations, importances, and the view in a notebook."""

from __future__ import annotations

from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from sklearn import get_config

from fieldwise.errors import FieldwiseError
from fieldwise.estimators.base import Estimator
from fieldwise.features.encoder import Encoder
from fieldwise.forks import watched_after_fork
from fieldwise.limits import require_memory, thread_count

_BYTES_PER_LINE = 150  # with room to work on it
# Kept, since scikit-learn reads every attribute for each `dir`. A fit or an update makes a new encoder.
_IMPORTANCES: WeakKeyDictionary[Encoder, np.ndarray] = WeakKeyDictionary()


class Explains(Estimator):
    @watched_after_fork
    def explain(
        self,
        X: Any,
        *,
        method: Literal["auto", "shapley", "terms", "gradients"] = "auto",
        top: int | None = None,
    ) -> pl.DataFrame:
        """Split each row's raw score into named parts that add up to it.

        The raw score is `decision_function` of a classifier, and `predict` of a regressor before its link.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            The rows. Columns are matched by name.
        method : {"auto", "shapley", "terms", "gradients"}, default="auto"
            "shapley" gives each column's exact Shapley value against a sample of the training rows, and
            "terms" the model's own terms for columns and pairs of columns. Deep models have "gradients":
            integrated gradients by column, and a residual. "auto" is the first of these that the model has.
        top : int, default=None
            Keep only this many of a row's parts, the largest, and add up the others as "<rest>".

        Returns
        -------
        polars.DataFrame
            One line for each part: "row", "part", "value" and "contribution"; with several classes, also "class".
        """
        from fieldwise.explain.explainer import Explainer

        frames, n_lines = [], 0
        for frame in Explainer(self._model, method).frames(X, top, (), thread_count(self.n_jobs)):
            frames.append(frame)
            n_lines += len(frame)
            remedy = "Give top, or fewer rows, or use the explain command, which writes as it goes."
            require_memory(n_lines * _BYTES_PER_LINE, f"An explanation of over {n_lines:,} lines", remedy)
        return pl.concat(frames)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input column's share of what moves the score, in the order of the training table. They add up to 1."""
        from fieldwise.explain.importance import input_importances

        model = self._model
        if model.encoder not in _IMPORTANCES:
            try:
                _IMPORTANCES[model.encoder] = input_importances(model, thread_count(self.n_jobs))
            except FieldwiseError as error:
                raise AttributeError(str(error)) from None
        return _IMPORTANCES[model.encoder].copy()

    @watched_after_fork
    def strongest_pairs(self, X: Any = None, *, top: int | None = 10) -> pl.DataFrame:
        """List the pairs of columns that do most together, beyond what each does alone.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files, default=None
            Rows, of which up to 1,000 are used. By default those are the training rows that the model keeps.
        top : int or None, default=10
            The most pairs to list. All are among the 40 most important columns.

        Returns
        -------
        polars.DataFrame
            The strongest first: the columns "first" and "second", and their "strength" in units of the raw score.
        """
        from fieldwise.explain.importance import Importance

        return Importance.of(self._model, X, thread_count(self.n_jobs)).strongest_pairs(top)

    def _repr_html_inner(self) -> str:
        """scikit-learn's `_repr_html_` calls this, unless its `display` option is "text"."""
        from fieldwise.explain.summary import summary_html

        return summary_html(self._model, repr(self)) if self.__sklearn_is_fitted__() else super()._repr_html_inner()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        has_html = get_config()["display"] == "diagram"
        return {"text/plain": repr(self)} | ({"text/html": self._repr_html_inner()} if has_html else {})
