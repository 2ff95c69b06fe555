"""One module for each loss, with its link, its best constant and its metrics."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fieldwise.objectives.base import Objective
from fieldwise.objectives.item_ranking import ItemRanking
from fieldwise.objectives.lambdarank import LambdaRank
from fieldwise.objectives.log_loss import Binary, Shares
from fieldwise.objectives.quantile import Quantile
from fieldwise.objectives.softmax import Softmax
from fieldwise.objectives.squared_error import SquaredError
from fieldwise.objectives.tweedie import Poisson, Tweedie

OBJECTIVES: dict[str, type[Objective]] = {
    objective.name: objective
    for objective in (Binary, Softmax, SquaredError, Poisson, Tweedie, Quantile, Shares, LambdaRank, ItemRanking)
}
REGRESSION_LOSSES = tuple(name for name, objective in OBJECTIVES.items() if objective.task == "regression")
# The settings that are parameters of a loss, each with the name of that loss.
LOSS_PARAMETERS = {field.name: name for name in REGRESSION_LOSSES for field in fields(OBJECTIVES[name])}


def objective_named(name: str, settings: Mapping[str, Any]) -> Objective:
    """Makes the objective with those of `settings` that are its parameters."""
    objective = OBJECTIVES[name]
    return objective(**{field.name: settings[field.name] for field in fields(objective)})
