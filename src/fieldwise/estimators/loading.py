"""From a model file to the estimator of its kind."""

import os
from typing import Any

import fieldwise
from fieldwise.errors import FieldwiseError
from fieldwise.models.model import Model
from fieldwise.models.origin import Origin
from fieldwise.training import registry

_NAME_ENDINGS = {"classification": "Classifier", "regression": "Regressor", "ranking": "Ranker"}


def estimator_of(model: Model, network: Any = None) -> Any:
    name, task = model.settings["model"], model.target.task
    estimator_class = getattr(fieldwise, registry.spec_of(name, task).estimator + _NAME_ENDINGS[task])
    if network is None:
        return estimator_class._around(model)
    if name != "custom":
        raise FieldwiseError(f"This is a {name} model, which needs no class. Remove network=.")
    return estimator_class._around(model, network)


def load(path: str | os.PathLike[str], *, network: Any = None) -> Any:
    """Open a file that `save` or `fieldwise train` wrote.

    Parameters
    ----------
    path : str or path
        The model file.
    network : torch.nn.Module class, default=None
        The class of a model of your own network. It is not in the file, as loading runs no code from there.

    Returns
    -------
    estimator
        The fitted estimator of the model's kind.

    Examples
    --------
    >>> import fieldwise as fw
    >>> fw.FMRegressor(4).fit({"city": ["Oslo", "Lima"] * 10}, [1.0, 3.0] * 10).save("cities.fw")
    >>> fw.load("cities.fw")
    FMRegressor(n_factors=4)
    """
    origin, estimator = Origin.of(path), estimator_of(Model.load(path), network)
    estimator._origin = origin
    return estimator
