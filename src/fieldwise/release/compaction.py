"""A model for scoring alone: without what training and explanations need, rounded, and pruned.

Rounding may move the raw scores by `tolerance` times their standard deviation, as a root mean square over the
training rows that the model keeps. A feature in a share p of the rows, rounded in steps of s, adds about p s² to the
mean square, and costs −log s bits for each parameter. So the fewest bits come with s ∝ 1 / √p: rare features are
rounded coarsely, and those that then come to zero are pruned.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fieldwise.checks import check_choice, check_number
from fieldwise.explain.probes import centred_scores, frequencies
from fieldwise.features.encoder import Encoder
from fieldwise.models import packing
from fieldwise.models.model import Model, scorer_from
from fieldwise.models.packing import State
from fieldwise.models.scorer import Scorer
from fieldwise.rows import Rows

TOLERANCE = 0.01  # To second order a loss rises by its square, 0.01%, of what the model gains over a constant.
# A feature is rounded as if it had at least this share of the mean frequency: it may be all that is known of a user.
_RAREST = 0.1
_WEIGHTS_SHARE = 0.25  # of the squared tolerance, in a model with vectors, which take far more room
_FINEST, _COARSEST, _HALVINGS = -30.0, 2.0, 8  # of the search for log₂ of the step of a feature that is in every row


def _rounded(state: State, bits: int) -> State:
    return packing.unpacked(packing.packed(state, bits))


def _like(scorer: Scorer, state: State) -> Scorer:
    """Makes a scorer from `state`, with the class of a user's own network, which no state holds."""
    made = scorer_from(state)
    if module_class := getattr(scorer, "module_class", None):
        made.module_class = module_class  # type: ignore[attr-defined]
    return made


def _by_feature(state: State, name: str) -> np.ndarray:
    """Gives a view of a table with the features on its first axis. A network's last features may have no vectors."""
    return state[name].swapaxes(0, packing.feature_axis(state))


def _coarsened(state: State, name: str, log_steps: np.ndarray) -> State:
    """Rounds each feature's part of a table to its step, taken down to a power of two."""
    table = _by_feature(state, name)
    steps = np.exp2(np.floor(log_steps[: len(table)])).astype(np.float32).reshape(-1, *[1] * (table.ndim - 1))
    return state | {name: (np.rint(table / steps) * steps).swapaxes(0, packing.feature_axis(state))}


def _pruned(old: State, new: State, name: str) -> dict[str, Any]:
    """Gives the share of a table's parameters that became zero, and the number of features all of whose did."""
    before, after = (_by_feature(state, name) != 0 for state in (old, new))
    within = tuple(range(1, before.ndim))
    n_features = np.count_nonzero(before.any(within) & ~after.any(within))
    return {"pruned_share": float(np.mean(before & ~after)), "n_pruned": int(n_features)}


class _Sample:
    """The rows that a model keeps, with only their own features' parameters, so that trying a rounding is cheap."""

    def __init__(self, scorer: Scorer, rows: Rows) -> None:
        self.features, renumbered = np.unique(rows.features, return_inverse=True)
        self.scorer, self.rows = scorer, Rows.of(renumbered, rows.values, rows.offsets, rows.fields)
        self.state = state = scorer.state()
        for name in state.keys() & packing.FEATURE_TABLES:
            state[name] = state[name].take(
                self.features[self.features < len(_by_feature(state, name))], packing.feature_axis(state)
            )
        self.scores = centred_scores(scorer, rows)
        self.spread = float(np.sqrt(self.scores.var(1).mean()))

    def change(self, state: State, bits: int) -> float:
        """Gives the root mean square change of the scores with these parameters, as a share of their spread."""
        changes = centred_scores(_like(self.scorer, _rounded(state, bits)), self.rows) - self.scores
        return float(np.sqrt(np.square(changes).mean()) / (self.spread or 1))

    def coarsest(self, name: str, rarities: np.ndarray, bits: int, tolerance: float) -> np.ndarray | None:
        """Finds by bisection the largest log₂ steps that a table can have, and keeps them. None if none will do."""
        low, high = _FINEST, _COARSEST
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            change = self.change(_coarsened(self.state, name, middle + rarities[self.features]), bits)
            low, high = (middle, high) if change <= tolerance else (low, middle)
        if low == _FINEST:
            return None
        self.state = _coarsened(self.state, name, low + rarities[self.features])
        return low + rarities


def _rarities(model: Model, rows: Rows) -> np.ndarray:
    """Gives log₂ (1 / √p) for each feature, with p multiplied by the mean square of its values where that is over 1."""
    shares = frequencies(model, rows)
    squares, sightings = (
        np.bincount(rows.features, terms, len(shares)) for terms in (np.square(rows.values, dtype=float), None)
    )
    return -np.log2(shares.clip(_RAREST * shares.mean()) * np.maximum(squares / np.maximum(sightings, 1), 1)) / 2


def _shrunk(model: Model, rows: Rows, bits: int | None, tolerance: float) -> tuple[State, dict[str, Any]]:
    """Gives the scorer's new state, and the record of what was done."""
    sample, rarities = _Sample(model.scorer, rows), _rarities(model, rows)
    bits = bits or (8 if sample.change(sample.state, 8) ** 2 <= tolerance**2 / 2 else 16)
    state = full = model.scorer.state()
    names = [name for name in packing.FEATURE_TABLES if name in state and state[name].size]
    least = sample.change(sample.state, bits) ** 2
    for name in names if sample.spread else ():
        allowed = least + (tolerance**2 - least) * (1 if name == names[-1] else _WEIGHTS_SHARE)
        if (log_steps := sample.coarsest(name, rarities, bits, allowed**0.5)) is not None:
            state = _coarsened(state, name, log_steps)
    record = {"bits": bits, "change": sample.change(sample.state, bits)} | _pruned(full, state, names[-1])
    return state, record


def _without_sightings(state: Any) -> Any:
    """Takes out of an encoder's state the record of rare values, which only updates read."""
    if isinstance(state, list):
        return list(map(_without_sightings, state))
    if not isinstance(state, dict):
        return state
    kept = {key: item for key, item in state.items() if not (key == "remembered" and isinstance(item, np.ndarray))}
    return {key: _without_sightings(item) for key, item in kept.items()}


def compacted(model: Model, bits: int | None = None, tolerance: float = TOLERANCE) -> Model:
    """By default it has 8 bits if they use at most half of the squared tolerance, and otherwise 16."""
    check_number("tolerance", tolerance, 0, 1)
    if bits is not None:
        check_choice("bits", bits, packing.LEVEL_TYPES)
    if model.compaction:
        return model
    if model.background is None:  # Nothing shows what a change would do, so it gets the least.
        state, record = model.scorer.state(), dict[str, Any](bits=bits or 16, change=None)
    else:
        state, record = _shrunk(model, model.background, bits, tolerance)
    return replace(
        model,
        encoder=Encoder.from_state(_without_sightings(model.encoder.state())),
        scorer=_like(model.scorer, _rounded(state, record["bits"])),
        optimizer={},
        background=None,
        extras={name: value for name, value in model.extras.items() if name != "posterior"},
        compaction=record,
    )
