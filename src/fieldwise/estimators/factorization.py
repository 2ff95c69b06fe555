"""The FM and FFM estimators."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from fieldwise.estimators.base import Estimator
from fieldwise.estimators.declaring import estimator
from fieldwise.estimators.parameters import FactorizationParameters
from fieldwise.estimators.recommending import HasVectors
from fieldwise.estimators.supervised import Classifier, Regressor
from fieldwise.evaluation.prediction_intervals import Intervals
from fieldwise.forks import watched_after_fork
from fieldwise.limits import thread_count
from fieldwise.models.factorization import Factorization
from fieldwise.models.multiclass import Multiclass


class WithFactors(Estimator):
    """Parameters in the units of the raw score, in the order of `feature_names_`.

    A model that keeps several draws has them on a leading axis, and so do several classes' biases and weights.
    """

    def _scaled(self, name: str, power: float) -> Any:
        scorer = self._model.scorer
        if isinstance(scorer, Multiclass):
            by_class = {"bias": scorer.head[0, : scorer.n_classes], "weights": scorer.weights.T[: scorer.n_classes]}
            return (by_class | {"factors": scorer.factors})[name].astype(np.float64)
        assert isinstance(scorer, Factorization)
        values = getattr(scorer, name).astype(np.float64) * self._model.link.scale**power
        return values[0] if len(values) == 1 else values

    @property
    def intercept_(self) -> float:
        """The bias."""
        return self._scaled("bias", 1) + self._model.link.offset

    @property
    def coef_(self) -> np.ndarray:
        """Each feature's weight, in the order of `feature_names_`."""
        # SelectFromModel and RFE take any coef_ for one value per input column, and read feature_importances_ only
        # where there is none. They have no hook for this, so coef_ hides from their lookup, and from nothing else.
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_get_feature_importances" and caller.f_locals.get("getter") == "auto":
            raise AttributeError("coef_ is by feature. Columns have feature_importances_.")
        return self._scaled("weights", 1)

    @property
    def factor_weights_(self) -> np.ndarray:
        """For more than two classes: how much each factor's pair term counts for each, of shape (classes, k)."""
        if not isinstance(scorer := self._model.scorer, Multiclass):
            raise AttributeError("Only a model of more than two classes has factor_weights_.")
        return scorer.head[1 : 1 + scorer.n_factors, : scorer.n_classes].T.astype(np.float64)

    @property
    def factors_(self) -> np.ndarray:
        """The vectors, of shape (features, k) for an FM and (features, fields, k) for an FFM."""
        factors = self._scaled("factors", 0.5)[..., : self._model.scorer.n_factors]  # type: ignore[attr-defined]
        return factors if self._model_name == "ffm" else factors[..., 0, :]


@estimator
class FMClassifier(Classifier, HasVectors, WithFactors, FactorizationParameters):
    """A factorization machine (Rendle 2010) that predicts a label.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.FMClassifier().fit(rows, [True, False, False, True] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"})
    array([ True])
    """

    _model_name = "fm"


@estimator
class FMRegressor(Regressor, HasVectors, WithFactors, FactorizationParameters):
    """A factorization machine (Rendle 2010) that predicts a number.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.FMRegressor().fit(rows, [5.0, 1.0, 2.0, 4.0] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"}).round()
    array([5.])
    """

    _model_name = "fm"

    @watched_after_fork
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Predict the bounds of each row's target. The model must have been fitted with `solver="gibbs"`.

        Parameters
        ----------
        X : frame, matrix, path, list of paths or Files
            The rows. Columns are matched by name.
        coverage : float, default=0.9
            The chance that a target lies between its bounds.

        Returns
        -------
        ndarray of shape (rows, 2)
            The lower and the upper bound.
        """
        intervals, n_threads = Intervals(self._model, coverage), thread_count(self.n_jobs)
        ends = [intervals.predict(batch, n_threads)[:, 1:] for batch in self._model.batches(X)]
        return np.concatenate([np.empty((0, 2)), *ends])


@estimator
class FFMClassifier(Classifier, WithFactors, FactorizationParameters):
    """A field-aware factorization machine (Juan et al. 2016) that predicts a label.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.FFMClassifier().fit(rows, [True, False, False, True] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"})
    array([ True])
    """

    _model_name = "ffm"


@estimator
class FFMRegressor(Regressor, WithFactors, FactorizationParameters):
    """A field-aware factorization machine (Juan et al. 2016) that predicts a number.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.FFMRegressor().fit(rows, [5.0, 1.0, 2.0, 4.0] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"}).round()
    array([5.])
    """

    _model_name = "ffm"
