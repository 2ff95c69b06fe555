"""How a setting is declared. Its check, its flag and its documentation all follow from the declaration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, Final, Literal

from fieldwise.checks import check_choice, check_number
from fieldwise.errors import FieldwiseError

Auto = Literal["auto"]
AUTO: Final = "auto"
_MOST_LAYERS, _MOST_UNITS = 64, 2**16


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == AUTO


@dataclass(frozen=True)
class Domain:
    """The values that a setting may take."""

    flag_type: Any  # what the command line parses; None where there is no flag
    check: Callable[[str, Any], object] = lambda name, value: None


def whole(low: int, high: float = inf) -> Domain:
    return Domain(int, partial(check_number, low=low, high=high, whole=True))


def number(low: float, high: float = inf) -> Domain:
    return Domain(float, partial(check_number, low=low, high=high))


def one_of(*choices: Any) -> Domain:
    return Domain(type(choices[0]), partial(check_choice, choices=choices))


def _check_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise FieldwiseError(f"{name} must be text in quotes; got {value!r}.")


def _check_metric(name: str, value: Any) -> None:
    if not (isinstance(value, str) or callable(value)):
        raise FieldwiseError(f"{name} must be one metric's name, such as 'auc', or a function; got {value!r}.")


def _check_column_names(name: str, names: Any) -> None:
    if not isinstance(names, str | list | tuple) or not all(isinstance(column, str) for column in names):
        raise FieldwiseError(f"{name} must be a list of column names; got {names!r}.")


def _check_widths(name: str, widths: Any) -> None:
    if isinstance(widths, str) or not isinstance(widths, Sequence) or not 1 <= len(widths) <= _MOST_LAYERS:
        raise FieldwiseError(f"{name} must list 1 to {_MOST_LAYERS} widths, such as [256, 128]; got {widths!r}.")
    for width in widths:
        check_number(f"Each of {name}", width, 1, _MOST_UNITS, whole=True)


def _check_class_weights(name: str, weights: Any) -> None:
    if not isinstance(weights, Mapping):
        check_choice(f"{name}, unless a dict,", weights, (None, "balanced"))
        return
    for weight in weights.values():
        check_number(f"A {name}", weight, 0)


SWITCH = one_of(True, False)
SWITCHED_OFF_BY_NONE = Domain(bool, partial(check_choice, choices=(AUTO, None, False)))  # TOML has no None.
TEXT = Domain(str, _check_text)
METRIC = Domain(str, _check_metric)
COLUMN_NAMES = Domain(list[str], _check_column_names)
WIDTHS = Domain(list[int], _check_widths)
CLASS_WEIGHTS = Domain(dict, _check_class_weights)
TEXT_OR_OBJECT = Domain(str)  # checked by whatever uses it
OBJECT = Domain(None)  # likewise


@dataclass(frozen=True)
class Declaration:
    domain: Domain
    doc: str  # for the estimators' docstrings and the commands' help alike
    flag: str | None = None  # where it is not the name with hyphens
    is_saved: bool = True  # False for what leaves the model unchanged, such as the number of threads
    is_reported: bool = False  # whether the value used is one of `best_params_`


def setting(default: Any, domain: Domain, doc: str, *, positional: bool = False, **declared: Any) -> Any:
    """Makes the dataclass field of a setting. `declared` has any further fields of its Declaration."""
    return field(default=default, kw_only=not positional, metadata={"declared": Declaration(domain, doc, **declared)})
