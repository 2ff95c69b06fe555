"""Which groups of settings each family of estimators has as its parameters, and where their defaults differ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fieldwise.objectives import REGRESSION_LOSSES
from fieldwise.training.registry import MODELS
from fieldwise.training.settings.declaring import AUTO, OBJECT, SWITCH, Auto, setting
from fieldwise.training.settings.groups import (
    CommonSettings,
    InitSetting,
    LossSettings,
    NetworkSettings,
    RankingSettings,
    RegressionSettings,
    SolverSetting,
    SupervisedSettings,
)

# DeepClassifier and DeepRegressor name the PyTorch FM and FFM without the prefix that the command line needs.
NETWORKS = {name.removeprefix("torch-"): name for name, spec in MODELS.items() if spec.is_deep and name != "custom"}


@dataclass(eq=False, repr=False)
class Verbosity:
    verbose: bool = setting(False, SWITCH, "Show what is decided for each column, and each epoch's losses.")


@dataclass(eq=False, repr=False, kw_only=True)
class RegressionParameters(RegressionSettings):
    loss: str = REGRESSION_LOSSES[0]


@dataclass(eq=False, repr=False)
class FactorizationParameters(Verbosity, SolverSetting, SupervisedSettings):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class RankerParameters(Verbosity, RankingSettings, LossSettings, SolverSetting, CommonSettings):
    loss: Literal["softmax", "warp", "bpr"] = "softmax"


@dataclass(eq=False, repr=False, kw_only=True)
class WideDeepParameters(Verbosity, NetworkSettings, SupervisedSettings):
    l1: float = MODELS["widedeep"].defaults["l1"]


@dataclass(eq=False, repr=False)
class DeepFMParameters(Verbosity, InitSetting, NetworkSettings, SupervisedSettings):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class AnyNetworkParameters(DeepFMParameters):
    network: str | type = setting(
        "mlp",
        OBJECT,
        f"One of {', '.join(NETWORKS)}; or a torch.nn.Module class, made as `Class(n_fields, n_factors)`, that takes "
        "a tensor of shape (rows, fields, factors) to one of shape (rows,).",
        positional=True,
    )
    n_factors: int | Auto = AUTO  # by keyword only, as the network comes first
