"""Every setting, declared once. An estimator inherits the groups that it has as its parameters."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fieldwise.limits import MAX_FACTORS
from fieldwise.objectives import REGRESSION_LOSSES
from fieldwise.objectives.item_ranking import RANKING_LOSSES
from fieldwise.training.settings.declaring import (
    AUTO,
    CLASS_WEIGHTS,
    COLUMN_NAMES,
    METRIC,
    OBJECT,
    SWITCH,
    SWITCHED_OFF_BY_NONE,
    TEXT,
    TEXT_OR_OBJECT,
    WIDTHS,
    Auto,
    Domain,
    number,
    one_of,
    setting,
    whole,
)

MOST_WORKERS = 256  # each round has a message for every pair of them
_STRENGTH = number(0, 1e12)


@dataclass(eq=False, repr=False)
class CommonSettings:
    """Those of every model."""

    n_factors: int | Auto = setting(
        AUTO,
        whole(0, MAX_FACTORS),
        "The length of each feature's vector. An FM with 0 is the linear model.",
        flag="--factors",
        is_reported=True,
        positional=True,
    )
    learning_rate: float | Auto = setting(AUTO, number(1e-12, 1e6), "The step size.", is_reported=True)
    l2: float | Auto = setting(AUTO, _STRENGTH, "The strength of the L2 penalty on the vectors.", is_reported=True)
    max_epochs: int | Auto = setting(
        AUTO, whole(1), "The most passes over the rows; without early stopping, exactly this many.", flag="--epochs"
    )
    early_stopping: bool = setting(
        True,
        SWITCH,
        "Keep the epoch that does best on the validation rows, which are held out unless given.",
        flag="--no-early-stopping",
    )
    eval_metric: str | Callable | None = setting(
        None,
        METRIC,
        'What early stopping and the search go by, in place of the loss: a metric of evaluate, such as "auc" or '
        '"ndcg@5"; or in Python a function of the targets and the predictions.',
    )
    patience: int | None = setting(
        None, whole(1), "The epochs without a gain after which a fit stops. By default each solver has its own."
    )
    effort: Literal["low", "normal", "high"] = setting(
        "normal",
        one_of("low", "normal", "high"),
        'How much work goes into choosing what is left open: "low", "normal" or "high".',
    )
    validation_time: str | None = setting(None, TEXT, "A column by which to hold out the latest rows.")
    validation_group: str | None = setting(None, TEXT, "A column by which to hold out whole groups of rows.")
    user: str | None = setting(
        None, TEXT, "The column of user ids. With the items' too, the model keeps who saw what, for recommend."
    )
    item: str | None = setting(None, TEXT, "The column of item ids.")
    user_columns: Sequence[str] | None = setting(
        None, COLUMN_NAMES, "All the columns that describe the user. By default they are inferred."
    )
    item_columns: Sequence[str] | None = setting(
        None, COLUMN_NAMES, "All the columns that describe the item. By default they are inferred. The rest is context."
    )
    columns: Mapping[str, Any] | None = setting(
        None, OBJECT, "The kinds of some fields by name, such as `{'age': Binned()}`. Other columns are inferred."
    )
    checkpoint: str | os.PathLike[str] | None = setting(
        None,
        TEXT_OR_OBJECT,
        "A file in which a long fit keeps its progress, and from which the same fit goes on.",
        is_saved=False,
    )
    n_jobs: int | None = setting(
        None,
        Domain(int),
        "The number of threads; by default all. Only a deep model's last digits depend on it.",
        flag="--threads",
        is_saved=False,
    )
    random_state: Any = setting(0, whole(0, 2**32 - 1), "The seed.", flag="--seed")


@dataclass(eq=False, repr=False)
class SupervisedSettings(CommonSettings):
    """Those of every classifier and regressor."""

    linear_l2: float | Auto = setting(
        AUTO,
        _STRENGTH,
        "The strength of the L2 penalty on the weights. Where only l2 is given, it is used for both.",
        is_reported=True,
    )
    l1: float = setting(
        0.0, _STRENGTH, "The strength of the L1 penalty, which sets small weights to zero. It implies FTRL."
    )
    dropout: float | Auto = setting(
        AUTO,
        number(0, 0.95),
        "The share of a row's vectors, and of hidden units, that each step leaves out.",
        is_reported=True,
    )
    crosses: Auto | Literal[False] | None = setting(
        AUTO,
        SWITCHED_OFF_BY_NONE,
        "Add the crosses, and the bins beside numbers, that validate. None are added where a Cross is declared.",
        flag="--no-crosses",
    )
    validation: Literal["auto", "random", "last"] = setting(
        AUTO,
        one_of("random", "last"),
        'Which rows to hold out: "random" ones or the "last". By default the latest of rows that are in order of time, '
        "whole sessions of rows that come in sessions, and otherwise random ones.",
    )
    recency: float | Auto = setting(
        AUTO,
        number(0, 50),
        "For rows in order of time: how many times their weight halves from the newest to the oldest.",
        is_reported=True,
    )
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = setting(
        None, CLASS_WEIGHTS, 'For classification: "balanced", or a weight for each label.'
    )
    negative_sampling_rate: float = setting(
        1.0, number(1e-9, 1), "The share of the negatives that the rows kept. Probabilities are corrected for it."
    )
    fields: Any = setting(
        None, OBJECT, "The field of each column of a matrix or frame, or a dict from field names to lists of columns."
    )
    workers: int | None = setting(None, whole(1, MOST_WORKERS), "Train from files on this many Ray workers.")
    ray_address: str | None = setting(
        None, TEXT, "The Ray cluster for the workers. By default a local one is started.", is_saved=False
    )


@dataclass(eq=False, repr=False)
class SolverSetting:
    solver: str = setting(
        AUTO,
        TEXT,
        '"adagrad", "sgd" or "ftrl"; for the linear model and the FM also "gibbs" or "als". '
        'For ranking: "adagrad", which samples negatives, or "ials".',
        is_reported=True,
    )


@dataclass(eq=False, repr=False)
class LossSettings:
    """Those of regressors and rankers."""

    loss: str | None = setting(
        None,
        one_of(*REGRESSION_LOSSES, *RANKING_LOSSES),
        f"For regression: {', '.join(REGRESSION_LOSSES)}. For ranking: {', '.join(RANKING_LOSSES)}. "
        "By default the first.",
    )


@dataclass(eq=False, repr=False)
class RankingSettings:
    """Those of rankers."""

    confidence: float | Auto = setting(
        AUTO,
        number(0, 1e6),
        "For iALS: how much more a typical pair that was seen weighs than one that was not, which weighs 1.",
        is_reported=True,
    )
    l2_exponent: float | Auto = setting(
        AUTO,
        number(0, 1),
        "For ranking: a vector's penalty grows with this power of how often it is used.",
        is_reported=True,
    )


@dataclass(eq=False, repr=False)
class RegressionSettings(LossSettings):
    """The parameters of regressors' losses."""

    power: float = setting(
        1.5, number(1, 2), "For the tweedie loss: the variance grows with this power of the mean, from 1 to 2."
    )
    quantile: float = setting(
        0.5, number(1e-6, 1 - 1e-6), "For the quantile loss: the share of targets that are to lie below the prediction."
    )


@dataclass(eq=False, repr=False)
class NetworkSettings:
    """Those of the deep models."""

    hidden_units: Sequence[int] | Auto = setting(
        AUTO, WIDTHS, "The width of each layer of a deep model's MLP; by default 256 and 128."
    )
    batch_norm: bool | Auto = setting(
        AUTO, SWITCH, "Normalise each hidden layer, as is the default.", flag="--no-batch-norm"
    )
    pooling: Literal["auto", "attention", "mean"] = setting(
        AUTO,
        one_of("attention", "mean"),
        'How a deep model makes a sequence one vector: "mean", or by default "attention" if it has a candidate item.',
    )
    batch_size: int | Auto = setting(
        AUTO, whole(1), "The rows in each step of a deep model; by default more for more rows."
    )
    device: str = setting(
        AUTO, TEXT_OR_OBJECT, 'Where a deep model trains: "cpu", "cuda", "cuda:1", or by default a GPU if one works.'
    )


@dataclass(eq=False, repr=False)
class InitSetting:
    init: Any = setting(None, TEXT_OR_OBJECT, "A fitted FM, or the path of its file, for DeepFM to start from.")
