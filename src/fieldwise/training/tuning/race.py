"""Races another solver of the same model against the best trial, on the same rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fieldwise.errors import FieldwiseError
from fieldwise.training import registry
from fieldwise.training.settings import Resolved, Settings
from fieldwise.training.tuning.folds import n_independent
from fieldwise.training.tuning.pattern import LARGE_GAIN
from fieldwise.training.tuning.trials import Result, Tried, lowered, trial
from fieldwise.training.tuning.variants import Variant

# The best of many trials looks better than it is, and a challenger has had only the start of one. It is allowed about
# one standard error of the gap between two solvers: relative to the loss, this over the root of the validation rows.
_WINNERS_LUCK = 0.5


def winning_challenger(
    variant: Variant, best: Tried, given: Settings, allowance: float
) -> tuple[dict[str, Any], Result] | None:
    """Gives the settings and the trial of a solver that would beat `best` after as much work as `allowance`."""
    # Rows that share blocks are cheaper as they are.
    folds = variant.folds if variant.folds[0].train.whole.rows.blocks else variant.compact
    others = [other for other in registry.solver_classes(given) if other.takes(folds[0], given)]
    to_beat = lowered(best.loss, -_WINNERS_LUCK / n_independent(folds) ** 0.5)
    for challenge in (offer for other in others for offer in other.challenges(folds, given, best.settings, allowance)):
        short = replace(replace(given, **challenge.values), max_epochs=challenge.trial_epochs, early_stopping=False)
        try:  # A young chain gains unevenly, so it is dropped only if it is far behind.
            result = trial(folds, Resolved.of(short), lowered(to_beat, -LARGE_GAIN))
        except FieldwiseError:  # It cannot take these rows.
            return None
        if len(result.losses) == challenge.trial_epochs and challenge.forecast(result.losses) <= to_beat:
            return challenge.values, result
    return None
