"""Checks of the values that users give as arguments."""

from collections.abc import Collection
from math import inf, isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed


def check_number(name: str, value: Any, low: float, high: float = inf, whole: bool = False) -> None:
    if not (isinstance(value, Integral if whole else Real) and isfinite(value) and low <= float(value) <= high):
        reach = f"from {low:g} to {high:,.10g}" if isfinite(high) else f"of at least {low:g}"
        raise FieldwiseError(f"{name} must be a {'whole ' * whole}number {reach}; got {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise FieldwiseError(f"{name} must be one of {listed(list(choices), 30)}; got {value!r}.")


def check_array(name: str, array: object, dtype: type, *shape: int | None) -> None:
    """Raise a ValueError unless a saved array has this type and shape, in which None stands for any length."""
    if not isinstance(array, np.ndarray) or not np.issubdtype(array.dtype, dtype):
        raise ValueError(f"{name} should be an array of {dtype.__name__}")
    if array.ndim != len(shape) or any(n not in (None, found) for n, found in zip(shape, array.shape, strict=True)):
        raise ValueError(f"{name} should have the shape {shape}, not {array.shape}")
