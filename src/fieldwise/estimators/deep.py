"""The estimators that train on PyTorch. It is imported only to fit or to predict."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from sklearn.base import clone

from fieldwise.errors import FieldwiseError, listed
from fieldwise.estimators.base import Estimator
from fieldwise.estimators.factorization import Auto
from fieldwise.estimators.supervised import Classifier, Regressor
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer
from fieldwise.training import registry
from fieldwise.training.settings import Settings

_MODELS = {name.removeprefix("torch-"): name for name in registry.NETWORKS}


class Deep(Estimator):
    """n_factors : the length of each feature's vector.
    hidden_units : the width of each layer of the MLP; by default (256, 128).
    learning_rate : Adam's step size, of which the tables' are multiples.
    l2, linear_l2 : the penalties on every vector and on every weight. docs/deep.md has the objective.
    l1 : sets small weights of the linear term to zero.
    dropout : the share of a row's fields, and of hidden units, that each step leaves out.
    batch_norm : whether each hidden layer is normalised, as it is by default.
    pooling : how a sequence becomes one vector. By default by attention, if it has a candidate item.
    batch_size : the rows in each step; by default more for more rows.
    device : where to train: "cpu", "cuda", "cuda:1", or by default a GPU where there is one.

    The others are those of FMClassifier, except that `n_jobs` can change the result's last digits.
    """

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in given.items() if name != "self"})

    def _settings(self, **changes: Any) -> Settings:
        settings = super()._settings(**changes)
        options = dict(settings.options)
        if isinstance(options.get("init"), Estimator):
            if not options["init"].__sklearn_is_fitted__():
                raise FieldwiseError("The FM in init is not fitted. Fit it first.")
            options["init"] = options["init"]._model
        return replace(settings, options=options)

    def __sklearn_clone__(self) -> Self:
        """An FM to start from stays fitted."""
        parameters = self.get_params(deep=False).items()
        return type(self)(**{name: value if name == "init" else clone(value, safe=False) for name, value in parameters})


class WideDeep(Deep):
    _model_name = "widedeep"

    def __init__(
        self,
        n_factors: int | Auto = "auto",
        *,
        hidden_units: Sequence[int] | Auto = "auto",
        learning_rate: float | Auto = "auto",
        l2: float | Auto = "auto",
        linear_l2: float | Auto = "auto",
        l1: float = registry.WIDE_L1,
        dropout: float | Auto = "auto",
        batch_norm: bool | Auto = "auto",
        pooling: Literal["auto", "attention", "mean"] = "auto",
        batch_size: int | Auto = "auto",
        device: str = "auto",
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
        self._keep_parameters(locals())


class DeepFM(Deep):
    _model_name = "deepfm"

    def __init__(
        self,
        n_factors: int | Auto = "auto",
        *,
        hidden_units: Sequence[int] | Auto = "auto",
        learning_rate: float | Auto = "auto",
        l2: float | Auto = "auto",
        linear_l2: float | Auto = "auto",
        l1: float = 0.0,
        dropout: float | Auto = "auto",
        batch_norm: bool | Auto = "auto",
        pooling: Literal["auto", "attention", "mean"] = "auto",
        batch_size: int | Auto = "auto",
        device: str = "auto",
        init: Any = None,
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
        self._keep_parameters(locals())


class AnyNetwork(Deep):
    _model_name = "custom"
    network: Any

    def __init__(
        self,
        network: str | type = "mlp",
        *,
        n_factors: int | Auto = "auto",
        hidden_units: Sequence[int] | Auto = "auto",
        learning_rate: float | Auto = "auto",
        l2: float | Auto = "auto",
        linear_l2: float | Auto = "auto",
        l1: float = 0.0,
        dropout: float | Auto = "auto",
        batch_norm: bool | Auto = "auto",
        pooling: Literal["auto", "attention", "mean"] = "auto",
        batch_size: int | Auto = "auto",
        device: str = "auto",
        init: Any = None,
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
        self._keep_parameters(locals())

    def _settings(self, **changes: Any) -> Settings:
        if not isinstance(self.network, str):
            return super()._settings(**changes)
        if self.network not in _MODELS:
            raise FieldwiseError(
                f"network must be a torch.nn.Module class, or one of {listed(list(_MODELS))}; got {self.network!r}."
            )
        settings = super()._settings(model=_MODELS[self.network], **changes)
        return replace(settings, options={name: value for name, value in settings.options.items() if name != "network"})

    def _keep(self, model: Model) -> Self:
        return super()._keep(_with_class(model, self.network))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            _with_class(self._fitted, self.network)


def _with_class(model: Model, network: Any) -> Model:
    """A model's state holds no code, so a user's class is given back to it after each journey."""
    if isinstance(model.scorer, NetworkScorer) and model.settings["model"] == "custom" and isinstance(network, type):
        model.scorer = replace(model.scorer, module_class=network)
    return model


_WIDE = "Where `columns` has no Cross, pairs of categorical and binned fields are crossed."
_INIT = "init : a fitted FM, or the path of its file, for DeepFM to start from."
_NETWORK = f"""network : one of {listed(list(_MODELS))}; or a
        torch.nn.Module class, made as Class(n_fields, n_factors), that takes (rows, fields, factors) to (rows,).
    {_INIT}"""


def _described(summary: str, *own: str) -> str:
    return "\n    ".join([f"{summary}\n", "Parameters", "----------", *own, str(Deep.__doc__)])


class WideDeepClassifier(Classifier, WideDeep):
    __doc__ = _described(f"Wide & Deep for two labels. {_WIDE}")


class WideDeepRegressor(Regressor, WideDeep):
    __doc__ = _described(f"Wide & Deep for numbers. {_WIDE}")


class DeepFMClassifier(Classifier, DeepFM):
    __doc__ = _described("An FM and an MLP on the same vectors, for two labels.", _INIT)


class DeepFMRegressor(Regressor, DeepFM):
    __doc__ = _described("An FM and an MLP on the same vectors, for numbers.", _INIT)


class DeepClassifier(Classifier, AnyNetwork):
    __doc__ = _described("A network on the fields' vectors, for two labels.", _NETWORK)


class DeepRegressor(Regressor, AnyNetwork):
    __doc__ = _described("A network on the fields' vectors, for numbers.", _NETWORK)


def deep_estimator_of(model: Model, network: Any = None) -> Deep:
    name, is_regression = model.settings["model"], model.target.task == "regression"
    if name != "custom" and network is not None:
        raise FieldwiseError(f"This is a {name} model, which needs no class. Remove network=.")
    if name == "widedeep":
        return (WideDeepRegressor if is_regression else WideDeepClassifier)._around(model)
    if name == "deepfm":
        return (DeepFMRegressor if is_regression else DeepFMClassifier)._around(model)
    if name == "custom":
        if network is not None:
            from fieldwise.training.solvers.deep import plan

            plan.check_module_class(network)
        scorer = _with_class(model, network).scorer
        assert isinstance(scorer, NetworkScorer) and scorer.network  # refuses a missing or unfit class now
    else:
        network = name.removeprefix("torch-")
    return (DeepRegressor if is_regression else DeepClassifier)._around(model, network=network)
