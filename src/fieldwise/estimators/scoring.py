"""The estimators' `rank`."""

from typing import Any

import polars as pl

from fieldwise.estimators.base import Estimator
from fieldwise.serving.ranking import rank


class Ranks(Estimator):
    def rank(self, context: dict[Any, Any], candidates: Any) -> pl.DataFrame:
        """Score one context, such as a user on a page, with each candidate. The best comes first.

        `context` is a dict. `candidates` is a list of dicts or a table, with the model's other columns. The result
        has each one's position in `candidates`, and its prediction: the positive label's probability, or the value.
        """
        order, predictions = rank(self._model, context, candidates)
        return pl.DataFrame({"candidate": order, "prediction": predictions[order]})
