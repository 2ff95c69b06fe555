"""Brings the state of a model from an older file, or an older pickle, up to the current format."""

from collections.abc import Callable
from typing import Any

from fieldwise.models.archive import FORMAT_VERSION

State = dict[str, Any]


def _from_version_1(state: State) -> State:
    """Version 1 named a task where there is now an objective, and kept some settings apart as "options"."""
    target, settings = dict(state["target"]), dict(state["settings"])
    objectives = {"classification": "binary", "regression": "squared_error", "ranking": "item_ranking"}
    target["objective"] = {"name": objectives[target.pop("task")]}
    settings |= settings.pop("options")
    return state | {"target": target, "settings": settings}


_MIGRATIONS: dict[int, Callable[[State], State]] = {1: _from_version_1}


def migrated(state: State) -> State:
    """Gives the state in the current format, without its "format_version". Version 1 had no such key."""
    state = dict(state)
    for version in range(state.pop("format_version", 1), FORMAT_VERSION):
        state = _MIGRATIONS[version](state)
    return state
