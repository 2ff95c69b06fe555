"""The estimators' `explain`."""

from typing import Any, Literal

import polars as pl

from fieldwise.estimators.base import Estimator
from fieldwise.forks import watched_after_fork
from fieldwise.limits import require_memory, thread_count

_BYTES_PER_LINE = 150  # with room to work on it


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
