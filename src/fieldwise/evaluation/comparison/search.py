"""A seeded search with Optuna, around the settings that a default fit chose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

from fieldwise.errors import FieldwiseError, needing
from fieldwise.evaluation.confidence import Estimate
from fieldwise.limits import MAX_FACTORS
from fieldwise.models.model import Model
from fieldwise.training.settings import AUTO, Settings

with needing("tune"):
    import optuna
    from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

_REACH = {"learning_rate": 5, "l2": 20, "linear_l2": 20}  # times more, or less, than was chosen
_RANDOM_TRIALS = 5


def _ranges(chosen: dict[str, Any], given: Settings) -> dict[str, BaseDistribution]:
    ranges: dict[str, BaseDistribution] = {
        name: FloatDistribution(chosen[name] / reach, chosen[name] * reach, log=True)
        for name, reach in _REACH.items()
        if chosen.get(name)
    }
    if k := chosen.get("n_factors"):
        ranges["n_factors"] = IntDistribution(max(k // 4, 1), min(k * 4, MAX_FACTORS), log=True)
    if "dropout" in chosen:
        ranges["dropout"] = FloatDistribution(0, max(chosen["dropout"], 0.5))
    unused = ["dropout"] if chosen["solver"] in ("gibbs", "als") else []
    if given.model == "linear":
        unused += ["dropout", *["l2"] * ("linear_l2" in ranges)]
    if given.l2 != AUTO:  # the weights' L2 then follows it
        unused += ["linear_l2"]
    return {name: values for name, values in ranges.items() if getattr(given, name) == AUTO and name not in unused}


def search(model: Model, given: Settings, n_trials: int, loss_of: Callable[[Settings], Estimate]) -> Settings | None:
    """Better settings than those that `model` chose, or None. What is `given` stays as it is.

    The best of many trials is partly luck, so it must win by a standard error.
    """
    chosen = {name: value for name, value in model.chosen.items() if name not in ("max_epochs", "early_stopping")}
    if not (ranges := _ranges(chosen, given)):
        return None
    centre = replace(given, **chosen, columns=model.encoder.kinds() or None)
    best, least = centre, (default := loss_of(centre))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        sampler = optuna.samplers.TPESampler(seed=given.random_state, n_startup_trials=_RANDOM_TRIALS)
        study = optuna.create_study(sampler=sampler)
        start = {name: chosen[name] for name in ranges}
        study.add_trial(optuna.trial.create_trial(params=start, distributions=ranges, value=default.value))
        for _ in range(n_trials):
            trial = study.ask(ranges)
            try:
                loss = loss_of(settings := replace(centre, **_rounded(trial.params)))
            except (FieldwiseError, MemoryError):  # It diverged, or has too many factors to fit in memory.
                study.tell(trial, inf)
                continue
            study.tell(trial, loss.value)
            if loss.value < least.value:
                best, least = settings, loss
    finally:
        optuna.logging.set_verbosity(verbosity)
    gain = default - least
    return best if gain.value > (gain.margin() or 0) / 2 else None


def _rounded(values: dict[str, Any]) -> dict[str, Any]:
    """To three digits, so that the printed settings are those that were used."""
    return {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in values.items()}
