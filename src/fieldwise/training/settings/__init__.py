"""Everything that steers a fit: as the user gave it, and with every "auto" resolved."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from numbers import Real
from typing import Any, Literal

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.features.kinds import kind_as_dict, kinds_from
from fieldwise.limits import thread_count
from fieldwise.objectives import REGRESSION_LOSSES, Objective, objective_named
from fieldwise.training.settings.declaring import (
    AUTO,
    OBJECT,
    TEXT,
    TEXT_OR_OBJECT,
    Declaration,
    is_auto,
    one_of,
    setting,
)
from fieldwise.training.settings.groups import (
    InitSetting,
    NetworkSettings,
    RankingSettings,
    RegressionSettings,
    SolverSetting,
    SupervisedSettings,
)


class Stream(IntEnum):
    """What random numbers are drawn for. Each use has a stream of its own, so that none shifts another's draws."""

    SPLIT, GROUP_ORDER, SHUFFLE, EPOCH, BACKGROUND, FOLDS, TRIAL_ROWS = range(1, 8)
    LAYERS, TABLES, BATCHES = range(40, 43)
    GIBBS = 50


@dataclass(eq=False)
class Settings(InitSetting, NetworkSettings, RankingSettings, RegressionSettings, SolverSetting, SupervisedSettings):
    """All settings as they were given. Never change one in place: use `dataclasses.replace`."""

    model: str = setting("fm", TEXT, "The kind of model; by default fm.")
    task: str | None = setting(
        None,
        one_of("classification", "regression", "ranking"),
        "classification, regression or ranking. By default a target of two values or of several words is "
        "classification, and other numbers are regression.",
    )
    positive: Any = setting(
        None, TEXT_OR_OBJECT, "The label whose probability is predicted; by default the later in order."
    )
    network: Any = setting(None, OBJECT, "The class of a user's own network.")

    def __post_init__(self) -> None:
        if self.random_state is None:
            self.random_state = int.from_bytes(os.urandom(4))
        elif isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            self.random_state = int.from_bytes(self.random_state.bytes(4))
        if self.crosses is None:  # Elsewhere None stands for "auto".
            self.crosses = False
        for name, default in DEFAULTS.items():
            if getattr(self, name) is None and is_auto(default):
                setattr(self, name, AUTO)
        for name in self.given():
            flag = DECLARED[name].flag
            DECLARED[name].domain.check(f"{name} ({flag})" if flag else name, getattr(self, name))
        thread_count(self.n_jobs)
        if self.validation_time and self.validation_group:
            raise FieldwiseError("Validation can be split by time or by group, not both. Remove one.")
        if self.validation != AUTO and (self.validation_time or self.validation_group):
            raise FieldwiseError(
                f"validation={self.validation!r} and a column to split by exclude each other. Remove one."
            )
        if self.validation == "last" and self.workers:
            raise FieldwiseError("Workers each read a part of the rows, and cannot tell the last. Use validation_time.")

    def given(self) -> list[str]:
        """Names the settings that are not at their defaults."""
        return [name for name, default in DEFAULTS.items() if not _is_same(getattr(self, name), default)]

    def filled(self, values: Mapping[str, Any]) -> Settings:
        """Gives the settings with `values` in place of those that are "auto"."""
        return replace(self, **{name: value for name, value in values.items() if is_auto(getattr(self, name))})

    @property
    def n_threads(self) -> int:
        return thread_count(self.n_jobs)

    @property
    def is_forward(self) -> bool:
        """Whether the rows have an order in time, of which the latest are held out."""
        return bool(self.validation_time) or self.validation == "last"

    @property
    def implied_target(self) -> str | None:
        """The column that stands for a target where there is none: a ranker needs only its items."""
        return self.item if self.task == "ranking" else None

    @property
    def regression(self) -> Objective:
        """The objective if the task is regression."""
        return objective_named(self.loss or REGRESSION_LOSSES[0], vars(self))

    def random(self, stream: Stream, *steps: int) -> np.random.Generator:
        """Gives the same numbers for the same seed, stream and `steps`, such as the number of an epoch."""
        return np.random.default_rng([1 + len(steps), stream, *steps, self.random_state])

    def plain(self) -> dict[str, Any]:
        """Gives what a model file keeps of the settings."""
        values = {name: getattr(self, name) for name, declared in DECLARED.items() if declared.is_saved}
        values = {name: value for name, value in values.items() if _is_plain(value)}
        values["columns"] = {name: kind_as_dict(kind) for name, kind in kinds_from(self.columns).items()} or None
        if isinstance(self.class_weight, Mapping):
            values["class_weight"] = {str(label): weight for label, weight in self.class_weight.items()}
        if isinstance(self.fields, Mapping):
            values["fields"] = {str(name): list(members) for name, members in self.fields.items()}
        elif self.fields is not None:
            values["fields"] = list(self.fields)
        return values


@dataclass(eq=False, kw_only=True)
class Resolved(Settings):
    """Settings as a solver gets them, with no "auto". Those that it has no use for keep the blank values here."""

    solver: str = ""
    n_factors: int = 0
    max_epochs: int = 0
    learning_rate: float = 0.0
    l2: float = 0.0
    linear_l2: float = 0.0
    l2_exponent: float = 0.0
    confidence: float = 0.0
    dropout: float = 0.0
    recency: float = 0.0
    hidden_units: Sequence[int] = ()
    batch_norm: bool = False
    pooling: Literal["attention", "mean"] = "mean"
    batch_size: int = 0
    device: str = ""
    blank: frozenset[str] = frozenset()  # their names

    @classmethod
    def of(cls, settings: Settings) -> Resolved:
        values = {name: getattr(settings, name) for name in DECLARED}
        blank = frozenset(name for name, value in values.items() if is_auto(value) and is_auto(DEFAULTS[name]))
        return cls(**{name: value for name, value in values.items() if name not in blank}, blank=blank)

    def __post_init__(self) -> None:
        """The values were checked as they were given."""

    def reported(self) -> dict[str, Any]:
        """Gives the values that users see as chosen."""
        names = [name for name, declared in DECLARED.items() if declared.is_reported and name not in self.blank]
        return {name: getattr(self, name) for name in sorted(names, key=lambda name: name != "solver")}


DECLARED: dict[str, Declaration] = {field.name: field.metadata["declared"] for field in fields(Settings)}
DEFAULTS: dict[str, Any] = {field.name: field.default for field in fields(Settings)}


def names_in(*groups: type) -> set[str]:
    return {field.name for group in groups for field in fields(group)}


def _is_same(value: Any, default: Any) -> bool:
    return isinstance(value, str | Real | None) and bool(value == default)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | Real | np.bool_ | None)
