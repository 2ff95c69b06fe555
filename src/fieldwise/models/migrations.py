"""Brings the state of a model from an older file, or an older pickle, up to the current format."""

from collections.abc import Callable
from typing import Any

from fieldwise.models.archive import FORMAT_VERSION

State = dict[str, Any]


def _encoder_from_version_1(encoder: State) -> State:
    """Its coders keep reading values by the rules of version 1, which their states now name."""

    def coder_from(saved: State) -> State:
        tag, state = saved["kind"]["kind"], dict(saved["state"])
        if tag in ("numeric", "binned"):
            state["is_float32"] = False
        elif tag == "timestamp":
            state["least_unit"] = 1.0
        elif tag not in ("vector", "sparse", "foreign"):
            state["spelling"] = {"version": 1, "words": [], "trims_zeros": False}
        if tag == "history":
            state |= {"has_dates": False, "most_items": None}
        if tag == "sidetable":
            state["encoder"] = _encoder_from_version_1(state["encoder"])
        if "n_distinct" in state:  # Rare values have no greater a share of the rows than of the values.
            state["unseen_share"] = max(1 - len(state["last_seen"]) / max(state["n_distinct"], 1), 0.0)
        return saved | {"state": state}

    return encoder | {"coders": list(map(coder_from, encoder["coders"])), "tentative": []}


def _from_version_1(state: State) -> State:
    """Version 1 named a task where there is now an objective, and kept some settings apart as "options"."""
    target, settings = dict(state["target"]), dict(state["settings"])
    objectives = {"classification": "binary", "regression": "squared_error", "ranking": "item_ranking"}
    target["objective"] = {"name": objectives[target.pop("task")]}
    settings |= settings.pop("options")
    return state | {"encoder": _encoder_from_version_1(state["encoder"]), "target": target, "settings": settings}


_MIGRATIONS: dict[int, Callable[[State], State]] = {1: _from_version_1}


def migrated(state: State) -> State:
    """Gives the state in the current format, without its "format_version". Version 1 had no such key."""
    state = dict(state)
    for version in range(state.pop("format_version", 1), FORMAT_VERSION):
        state = _MIGRATIONS[version](state)
    return state
