"""One module for each loss, with its link, its best constant and its metrics."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fieldwise.objectives.base import Objective
from fieldwise.objectives.item_ranking import ItemRanking
from fieldwise.objectives.log_loss import Binary
from fieldwise.objectives.squared_error import SquaredError

OBJECTIVES: dict[str, type[Objective]] = {
    objective.name: objective for objective in (Binary, SquaredError, ItemRanking)
}
REGRESSION_LOSSES = tuple(name for name, objective in OBJECTIVES.items() if objective.task == "regression")


def objective_named(name: str, settings: Mapping[str, Any]) -> Objective:
    """Makes the objective with those of `settings` that are its parameters."""
    objective = OBJECTIVES[name]
    return objective(**{field.name: settings[field.name] for field in fields(objective)})
