"""From a model file to the estimator of its kind."""

import os
from typing import Any

from fieldwise.estimators import factorization
from fieldwise.models.model import Model
from fieldwise.training.settings import FACTORIZATIONS


def estimator_of(model: Model, network: Any = None) -> Any:
    name, is_regression = model.settings["model"], model.target.task == "regression"
    if model.target.task == "ranking":
        from fieldwise.estimators.ranking import FMRanker

        return FMRanker._around(model)
    if name not in FACTORIZATIONS:
        from fieldwise.estimators.deep import deep_estimator_of

        return deep_estimator_of(model, network)
    if name == "ffm":
        return (factorization.FFMRegressor if is_regression else factorization.FFMClassifier)._around(model)
    return (factorization.FMRegressor if is_regression else factorization.FMClassifier)._around(model)


def load(path: str | os.PathLike[str], *, network: Any = None) -> Any:
    """The fitted estimator in a file that `save` or `fieldwise train` wrote.

    Loading runs no code from the file, so a model of your own network needs its class as `network`.
    """
    return estimator_of(Model.load(path), network)
