"""The estimators' `rank`."""

from typing import Any

import polars as pl

from fieldwise.estimators.base import Estimator
from fieldwise.serving.ranking import rank


class Ranks(Estimator):
    def rank(self, context: dict[Any, Any], candidates: Any) -> pl.DataFrame:
        """Score one context, such as a user on a page, with each of several candidates.

        Parameters
        ----------
        context : dict
            The columns that all candidates share.
        candidates : list of dicts or table
            The model's other columns.

        Returns
        -------
        polars.DataFrame
            The best first: "candidate", its position in `candidates`, and "prediction", which for a classifier is the
            positive label's probability.
        """
        order, predictions = rank(self._model, context, candidates)
        return pl.DataFrame({"candidate": order, "prediction": predictions[order]})
