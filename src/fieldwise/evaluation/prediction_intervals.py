"""Prediction intervals of a regression that was fitted by Gibbs sampling."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.base_scores import read_base_scores
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.objectives.links import mean_of_draws
from fieldwise.tables.table import Batch


class Intervals:
    """Normal intervals around the prediction. Their variance is the noise's plus that of the kept draws."""

    def __init__(self, model: Model, coverage: float) -> None:
        if not (isinstance(coverage, float | np.floating) and 0 < coverage < 1):
            raise FieldwiseError(f"An interval's coverage must lie between 0 and 1, such as 0.9; got {coverage!r}.")
        if model.compaction:
            raise FieldwiseError("A compact model keeps no draws, so it gives no intervals. Use the full model.")
        posterior = model.extras.get("posterior")
        if posterior is None:
            raise FieldwiseError(
                'Intervals need an FM regression fitted with solver="gibbs" (--solver gibbs). Fit one.'
            )
        if posterior["updates"] != model.encoder.updates:
            raise FieldwiseError("This model was updated, so its draws no longer give intervals. Fit it again.")
        self._model: Model = model
        self._draws: Factorization = Factorization.from_state(posterior["draws"])
        self._noise_variance: float = posterior["noise_variance"]
        self._reach: float = -NormalDist().inv_cdf((1 - float(coverage)) / 2) * model.uncalibrated().link.scale

    def predict(self, batch: Batch, n_threads: int = 1) -> np.ndarray:
        """Shape (rows, 3): the prediction, the lower end and the upper end."""
        model = self._model
        scores = model.scores(batch, n_threads)
        draws = self._draws.score(model.encoder.encode(batch, n_threads), n_threads)
        draws = model.with_base_scores(draws, read_base_scores(batch, model.target))
        reach = self._reach * np.sqrt(self._noise_variance + mean_of_draws((draws - scores) ** 2))
        if not (finite := np.isfinite(reach)).all():
            raise FieldwiseError(f"{batch.place(int(finite.argmin()))} has values too large to score. Scale them down.")
        centers = model.link.decision(scores)
        return model.link.clipped(np.column_stack([centers, centers - reach, centers + reach]))
