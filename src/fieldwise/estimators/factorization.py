"""The FM and FFM estimators."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from fieldwise.estimators.base import Estimator
from fieldwise.estimators.recommending import HasVectors
from fieldwise.estimators.supervised import Classifier, Regressor
from fieldwise.evaluation.prediction_intervals import Intervals
from fieldwise.models.factorization import Factorization
from fieldwise.training.settings import thread_count

Auto = Literal["auto"]


class WithFactors(Estimator):
    """Parameters in the units of the raw score, in the order of `feature_names_`.

    A model that keeps several draws has them on a leading axis.
    """

    def _scaled(self, name: str, power: float) -> Any:
        scorer = self._model.scorer
        assert isinstance(scorer, Factorization)
        values = getattr(scorer, name).astype(np.float64) * self._model.link.scale**power
        return values[0] if len(values) == 1 else values

    @property
    def intercept_(self) -> Any:
        return self._scaled("bias", 1) + self._model.link.offset

    @property
    def coef_(self) -> np.ndarray:
        """Each feature's weight."""
        return self._scaled("weights", 1)

    @property
    def factors_(self) -> np.ndarray:
        """Shape (features, k) for an FM, and (features, fields, k) for an FFM."""
        factors = self._scaled("factors", 0.5)[..., : self._model.scorer.n_factors]  # type: ignore[attr-defined]
        return factors if self._model_name == "ffm" else factors[..., 0, :]


class FactorizationMachine(WithFactors):
    """
    Parameters
    ----------
    n_factors : the length of each feature's vector; 0 gives the linear model.
    solver : "adagrad", "sgd" or "ftrl"; for the FM also "gibbs" or "als".
    learning_rate, l2 : the step size and the strength of regularisation. docs/models.md has the objective.
    linear_l2 : the same for the weights. Where only `l2` is given, it is used for both.
    l1 : sets small weights to zero; it needs, and implies, the "ftrl" solver.
    dropout : the share of a row's entries that each step leaves out of the pair term.
    class_weight : "balanced", or a dict from labels to weights. Classification only.
    negative_sampling_rate : the share of negatives that the rows kept; probabilities are corrected for it.
    max_epochs : the most passes over the rows; without early stopping, exactly this many.
    early_stopping : keep the epoch that does best on `eval_set`, or else on rows held out.
    validation_time, validation_group : a column by which to hold out the latest rows, or whole groups.
    user, item : the columns of user and item ids. The model then keeps who saw what, for `recommend`.
    columns : a dict from field names to kinds, such as `Binned()`. Other columns are inferred.
    fields : the field of each column of a matrix or frame, or a dict from field names to lists of columns.
    checkpoint : a file in which a long fit keeps its progress, and from which the same fit goes on.
    n_jobs : the number of threads, by default all. It does not change the result.
    workers, ray_address : train from files on this many Ray workers, on that cluster or else a local one.
    random_state : the seed; None draws a new one for each fit.
    verbose : show the columns' treatment and each epoch's losses.
    """

    def __init__(
        self,
        n_factors: int | Auto = "auto",
        *,
        solver: str = "auto",
        learning_rate: float | Auto = "auto",
        l2: float | Auto = "auto",
        linear_l2: float | Auto = "auto",
        l1: float = 0.0,
        dropout: float | Auto = "auto",
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        negative_sampling_rate: float = 1.0,
        max_epochs: int | Auto = "auto",
        early_stopping: bool = True,
        validation_time: str | None = None,
        validation_group: str | None = None,
        user: str | None = None,
        item: str | None = None,
        columns: Mapping[str, Any] | None = None,
        fields: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        n_jobs: int | None = None,
        workers: int | None = None,
        ray_address: str | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.n_factors = n_factors
        self.solver = solver
        self.learning_rate = learning_rate
        self.l2 = l2
        self.linear_l2 = linear_l2
        self.l1 = l1
        self.dropout = dropout
        self.class_weight = class_weight
        self.negative_sampling_rate = negative_sampling_rate
        self.max_epochs = max_epochs
        self.early_stopping = early_stopping
        self.validation_time = validation_time
        self.validation_group = validation_group
        self.user = user
        self.item = item
        self.columns = columns
        self.fields = fields
        self.checkpoint = checkpoint
        self.n_jobs = n_jobs
        self.workers = workers
        self.ray_address = ray_address
        self.random_state = random_state
        self.verbose = verbose


class FMClassifier(Classifier, HasVectors, FactorizationMachine):
    __doc__ = f"A factorization machine for two labels.\n{FactorizationMachine.__doc__}"
    _model_name = "fm"


class FMRegressor(Regressor, HasVectors, FactorizationMachine):
    __doc__ = f"A factorization machine for numbers.\n{FactorizationMachine.__doc__}"
    _model_name = "fm"

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Shape (rows, 2): bounds between which a row's target lies with this chance. It needs `solver="gibbs"`."""
        intervals, n_threads = Intervals(self._model, coverage), thread_count(self.n_jobs)
        return np.concatenate([np.empty((0, 3)), *(intervals.predict(b, n_threads) for b in self._model.batches(X))])[
            :, 1:
        ]


class FFMClassifier(Classifier, FactorizationMachine):
    __doc__ = f"A field-aware factorization machine for two labels.\n{FactorizationMachine.__doc__}"
    _model_name = "ffm"


class FFMRegressor(Regressor, FactorizationMachine):
    __doc__ = f"A field-aware factorization machine for numbers.\n{FactorizationMachine.__doc__}"
    _model_name = "ffm"
