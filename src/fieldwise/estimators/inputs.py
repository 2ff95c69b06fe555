"""The forms in which scikit-learn's users pass targets and further rows."""

from typing import Any

import numpy as np
from sklearn.utils.validation import column_or_1d

from fieldwise.errors import FieldwiseError
from fieldwise.features.labelled import Labelled
from fieldwise.models.layout import Layout
from fieldwise.training.progress import Callback


def flat_targets(y: Any) -> Any:
    """Makes a column vector flat, with scikit-learn's warning. A column's name or a flat list stays as it is."""
    if y is None or isinstance(y, str):
        return y
    is_array = any(hasattr(y, mark) for mark in ("shape", "__arrow_c_stream__", "__arrow_c_array__"))
    is_flat_list = isinstance(y, list | tuple) and not any(isinstance(value, list | tuple) for value in y[:1])
    if not (is_array or is_flat_list):
        y = np.asarray(y)
    return column_or_1d(y, warn=True) if len(getattr(y, "shape", ())) > 1 else y


def functions_in(callbacks: Any) -> list[Callback]:
    """Takes a list of callbacks, one alone, or None."""
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]
    if not all(map(callable, listed)):
        raise FieldwiseError(f"callbacks must be a list of functions, each of one epoch's record; got {callbacks!r}.")
    return listed


def other_rows(given: Any, argument: str, train: Labelled) -> Labelled:
    """Opens X, `(X, y)` or `(X, y, weights)`, perhaps alone in a list, as rows like those of `train`.

    The tuple may end in a dict with the rows' exposure, offset or group.
    """
    if isinstance(given, list) and given and isinstance(given[0], tuple):
        if len(given) > 1:
            raise FieldwiseError(f"{argument} takes one (X, y) pair. Pass only the one to measure on.")
        given = given[0]
    roles = None
    if isinstance(given, tuple) and len(given) > 2 and isinstance(given[-1], dict):
        given, roles = given[:-1], given[-1]
    X, y, weights = (*given, None, None)[:3] if isinstance(given, tuple) else (given, None, None)
    if y is None and train.target not in train.given.names and not train.implied_target:
        raise FieldwiseError(f"{argument} needs its own targets. Pass (X, y).")
    return train.companion(Layout.of(train).open(X), flat_targets(y), weights, roles)
