"""Everything that steers a fit, under the names that the estimators and configuration files use."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from math import isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed
from fieldwise.features.kinds import kind_as_dict, kinds_from
from fieldwise.limits import MAX_FACTORS

AUTO: Any = "auto"
FACTORIZATIONS = ("linear", "fm", "ffm")
GRADIENT_SOLVERS = ("adagrad", "sgd", "ftrl")


def thread_count(n_jobs: int | None) -> int:
    """None and −1 mean every core that this process may use, −2 all but one, and so on."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise FieldwiseError(f"n_jobs (--threads) must be a number of threads, or -1 for all; got {n_jobs!r}.")
    return int(n_jobs) if n_jobs and n_jobs > 0 else max(pl.thread_pool_size() + 1 + (n_jobs or -1), 1)


def check_number(
    name: str, value: Any, low: float, high: float = np.inf, whole: bool = False, optional: bool = True
) -> None:
    """`value` must lie from `low` to `high`, or if `optional` be None or "auto"."""
    if optional and (value is None or (isinstance(value, str) and value == AUTO)):
        return
    if not (isinstance(value, Integral if whole else Real) and isfinite(value) and low <= float(value) <= high):
        reach = f"from {low:g} to {high:,.10g}" if isfinite(high) else f"of at least {low:g}"
        raise FieldwiseError(f"{name} must be a {'whole ' * whole}number {reach}; got {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise FieldwiseError(f"{name} must be one of {listed(list(choices), 30)}; got {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = "fm"
    task: str | None = None  # None lets the target decide
    n_factors: int = AUTO
    solver: str = AUTO
    learning_rate: float = AUTO
    l2: float = AUTO
    linear_l2: float = AUTO  # follows l2 unless it is searched for
    l1: float = 0.0
    dropout: float = AUTO
    class_weight: Mapping[Any, float] | str | None = None
    negative_sampling_rate: float = 1.0
    max_epochs: int = AUTO
    early_stopping: bool = True
    validation_time: str | None = None
    validation_group: str | None = None
    user: str | None = None  # with `item`: the columns that `recommend` works on
    item: str | None = None
    columns: Mapping[str, Any] | None = None
    fields: Any = None
    checkpoint: str | os.PathLike[str] | None = None
    n_jobs: int | None = None
    workers: int | None = None  # on Ray
    ray_address: str | None = None
    random_state: Any = 0
    options: Mapping[str, Any] = field(default_factory=dict)  # what only some models or solvers have

    def __post_init__(self) -> None:
        check_choice("task", self.task, (None, "classification", "regression", "ranking"))
        check_choice("early_stopping", self.early_stopping, (True, False))
        for name in ("n_factors", "solver", "learning_rate", "l2", "linear_l2", "dropout", "max_epochs"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, AUTO)
        check_number("n_factors (--factors)", self.n_factors, 0, MAX_FACTORS, whole=True)
        check_number("learning_rate", self.learning_rate, 1e-12, 1e6)
        check_number("l2", self.l2, 0, 1e12)
        check_number("linear_l2", self.linear_l2, 0, 1e12)
        check_number("l1", self.l1, 0, 1e12, optional=False)
        check_number("dropout", self.dropout, 0, 0.95)
        check_number("negative_sampling_rate", self.negative_sampling_rate, 1e-9, 1, optional=False)
        check_number("max_epochs (--epochs)", self.max_epochs, 1, whole=True)
        check_number("workers", self.workers, 1, whole=True)
        thread_count(self.n_jobs)
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            object.__setattr__(self, "random_state", int.from_bytes(self.random_state.bytes(4)))
        elif self.random_state is None:
            object.__setattr__(self, "random_state", int.from_bytes(os.urandom(4)))
        check_number("random_state (--seed)", self.random_state, 0, 2**32 - 1, whole=True, optional=False)
        if isinstance(self.class_weight, Mapping):
            for weight in self.class_weight.values():
                check_number("A class_weight", weight, 0, optional=False)
        else:
            check_choice("class_weight, unless a dict,", self.class_weight, (None, "balanced"))
        if self.validation_time and self.validation_group:
            raise FieldwiseError("Validation can be split by time or by group, not both. Remove one.")

    @property
    def n_threads(self) -> int:
        return thread_count(self.n_jobs)

    def random(self, *stream: int) -> np.random.Generator:
        """The same numbers for the same seed and `stream`."""
        return np.random.default_rng([len(stream), *stream, self.random_state])

    def plain(self) -> dict[str, Any]:
        """What a model file keeps: nothing that leaves the result unchanged, such as the number of threads."""
        values = {
            own.name: getattr(self, own.name)
            for own in fields(self)
            if own.name not in ("checkpoint", "n_jobs", "ray_address")
        }
        values["columns"] = {name: kind_as_dict(kind) for name, kind in kinds_from(self.columns).items()} or None
        values["options"] = {name: value for name, value in self.options.items() if _is_plain(value)}
        if isinstance(self.class_weight, Mapping):
            values["class_weight"] = {str(label): weight for label, weight in self.class_weight.items()}
        if isinstance(self.fields, Mapping):
            values["fields"] = {str(name): list(members) for name, members in self.fields.items()}
        elif self.fields is not None:
            values["fields"] = list(self.fields)
        return values


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | Real | np.bool_ | None)
