"""Checks of the values that users give as arguments."""

from collections.abc import Collection
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any

from fieldwise.errors import FieldwiseError, listed


def check_number(name: str, value: Any, low: float, high: float = inf, whole: bool = False) -> None:
    if not (isinstance(value, Integral if whole else Real) and isfinite(value) and low <= float(value) <= high):
        reach = f"from {low:g} to {high:,.10g}" if isfinite(high) else f"of at least {low:g}"
        raise FieldwiseError(f"{name} must be a {'whole ' * whole}number {reach}; got {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise FieldwiseError(f"{name} must be one of {listed(list(choices), 30)}; got {value!r}.")
