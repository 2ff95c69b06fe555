"""The estimators that train on PyTorch. It is imported only to fit or to predict."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

from fieldwise.errors import FieldwiseError, listed, needing
from fieldwise.estimators.base import Estimator
from fieldwise.estimators.declaring import estimator
from fieldwise.estimators.parameters import NETWORKS, AnyNetworkParameters, DeepFMParameters, WideDeepParameters
from fieldwise.estimators.supervised import Classifier, Regressor
from fieldwise.models.model import Model
from fieldwise.models.network import NetworkScorer
from fieldwise.training.settings import AUTO


class Deep(Estimator):
    def _setting_values(self) -> dict[str, Any]:
        values = super()._setting_values()
        if isinstance(init := values.get("init"), Estimator):
            if not init.__sklearn_is_fitted__():
                raise FieldwiseError("The FM in init is not fitted. Fit it first.")
            values["init"] = init._model
        return values

    def _for_batches(self, model: Model) -> Model:
        if (device := str(vars(self).get("device"))) in (AUTO, "cpu") or not isinstance(model.scorer, NetworkScorer):
            return model
        with needing("deep"):
            from fieldwise.training.solvers.deep.devices import predicting_on
        return predicting_on(model, device, or_any=True)

    def __sklearn_clone__(self) -> Self:
        """An FM to start from stays fitted."""
        cloned = super().__sklearn_clone__()
        if "init" in vars(self):
            cloned.init = vars(self)["init"]
        return cloned


class AnyNetwork(Deep, AnyNetworkParameters):
    _model_name = "custom"

    def _setting_values(self) -> dict[str, Any]:
        if not isinstance(self.network, str):
            return super()._setting_values()
        if self.network not in NETWORKS:
            raise FieldwiseError(
                f"network must be a torch.nn.Module class, or one of {listed(list(NETWORKS))}; got {self.network!r}."
            )
        return super()._setting_values() | {"model": NETWORKS[self.network], "network": None}

    @classmethod
    def _around(cls, model: Model, network: Any = None, **parameters: Any) -> Self:
        if model.settings["model"] != "custom":
            return super()._around(model, network=model.settings["model"].removeprefix("torch-"))
        if network is not None:
            with needing("deep"):
                from fieldwise.training.solvers.deep.plan import check_module_class
            check_module_class(network)
        scorer = _with_class(model, network).scorer
        assert isinstance(scorer, NetworkScorer) and scorer.network  # refuses a missing or unfit class now
        return super()._around(model, network=network)

    def _keep(self, model: Model) -> Self:
        return super()._keep(_with_class(model, self.network))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            _with_class(self._fitted, self.network)


def _with_class(model: Model, network: Any) -> Model:
    """A model's state holds no code, so a user's class is given back to it whenever it has been loaded."""
    if isinstance(model.scorer, NetworkScorer) and model.settings["model"] == "custom" and isinstance(network, type):
        model.scorer = replace(model.scorer, module_class=network)
    return model


@estimator
class WideDeepClassifier(Classifier, Deep, WideDeepParameters):
    """Wide & Deep (Cheng et al. 2016), a linear model beside an MLP, that predicts a label.

    Where `columns` has no Cross, pairs of categorical and binned fields are crossed.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.WideDeepClassifier(hidden_units=[16]).fit(rows, [True, False, False, True] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"})
    array([ True])
    """

    _model_name = "widedeep"


@estimator
class WideDeepRegressor(Regressor, Deep, WideDeepParameters):
    """Wide & Deep (Cheng et al. 2016), a linear model beside an MLP, that predicts a number.

    Where `columns` has no Cross, pairs of categorical and binned fields are crossed.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.WideDeepRegressor(hidden_units=[16]).fit(rows, [5.0, 1.0, 2.0, 4.0] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"}).round()
    array([5.])
    """

    _model_name = "widedeep"


@estimator
class DeepFMClassifier(Classifier, Deep, DeepFMParameters):
    """DeepFM (Guo et al. 2017), an FM and an MLP on the same vectors, that predicts a label.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.DeepFMClassifier(hidden_units=[16]).fit(rows, [True, False, False, True] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"})
    array([ True])
    """

    _model_name = "deepfm"


@estimator
class DeepFMRegressor(Regressor, Deep, DeepFMParameters):
    """DeepFM (Guo et al. 2017), an FM and an MLP on the same vectors, that predicts a number.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.DeepFMRegressor(hidden_units=[16]).fit(rows, [5.0, 1.0, 2.0, 4.0] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"}).round()
    array([5.])
    """

    _model_name = "deepfm"


@estimator
class DeepClassifier(Classifier, AnyNetwork):
    """A network on the fields' vectors, ours or your own, that predicts a label.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.DeepClassifier("dcnv2", hidden_units=[16]).fit(rows, [True, False, False, True] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"})
    array([ True])
    """


@estimator
class DeepRegressor(Regressor, AnyNetwork):
    """A network on the fields' vectors, ours or your own, that predicts a number.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["ann", "ann", "bo", "bo"] * 50, "ad": ["shoes", "hats"] * 100}
    >>> model = fw.DeepRegressor("dcnv2", hidden_units=[16]).fit(rows, [5.0, 1.0, 2.0, 4.0] * 50)
    >>> model.predict({"user": "ann", "ad": "shoes"}).round()
    array([5.])
    """
