"""Checks that the parts of a loaded model fit each other. A checksum shows only that a file is as it was written."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from fieldwise.checks import check_array
from fieldwise.models.factorization import Factorization
from fieldwise.models.network import NetworkScorer
from fieldwise.models.scorer import Scorer
from fieldwise.rows import Rows

_FOR_EACH_FEATURE = ("counts", "weight_sums", "factor_sums", "weight_squares")


def background_from(state: dict[str, Any], n_features: int, n_fields: int) -> Rows:
    for name, dtype in ("offsets", np.int64), ("features", np.int32), ("fields", np.uint16), ("values", np.float32):
        check_array(f"the background's {name}", state[name], dtype, None)
    rows = Rows.of(**state)
    rows.check(n_features, n_fields)
    is_same_row = np.diff(rows.row_of_entries()) == 0
    if not len(rows) or (is_same_row & (rows.fields[1:] < rows.fields[:-1])).any():
        raise ValueError("the background should have rows, whose entries are sorted by field")
    return rows


def check_optimizer(state: dict[str, Any], scorer: Scorer, chosen: dict[str, Any]) -> None:
    """Check the arrays that any solver keeps for each feature, vector or layer, and the settings it goes on with."""
    n_features = scorer.n_features
    n_vectors = len(scorer.vectors) if isinstance(scorer, NetworkScorer) else n_features
    lengths = dict.fromkeys(_FOR_EACH_FEATURE, (n_features,)) | {"vector_squares": (n_vectors,)}
    for name, allowed in (lengths | {"duals": (0, n_features)}).items():  # Only FTRL has duals.
        saved = state.get(name, [])
        for array in saved if isinstance(saved, list) else [saved]:
            if not (isinstance(array, np.ndarray) and array.dtype.kind == "f" and len(array) in allowed):
                raise ValueError(f"the optimiser's {name} should be an array of {allowed[-1]} floats")
    if "counts" in state and "duals" in state:
        check_array("the optimiser's duals", state["duals"], np.float32, None, 2)
    n_factors = (chosen | state.get("settings", {})).get("n_factors", 0)
    if "factor_sums" in state and isinstance(scorer, Factorization) and scorer.n_factors < n_factors:
        raise ValueError(f"the factors should be {n_factors} long")
    if "layers" in state and isinstance(scorer, NetworkScorer):
        means, squares = ([array.shape for array in state["layers"][name]] for name in ("means", "squares"))
        if means != squares or Counter(means) - Counter(array.shape for array in scorer.parameters.values()):
            raise ValueError("the optimiser's moments do not fit the network's layers")


def check_pair_weights(state: dict[str, Any], extras: dict[str, Any]) -> None:
    """Check that implicit ALS has a weight for each pair of a user and an item, or one for all."""
    if "pair_weights" in state and state["pair_weights"].shape not in ((1,), extras["interactions"]["seen"].shape):
        raise ValueError("the optimiser's weights do not fit the pairs of users and items")


def check_posterior(extras: dict[str, Any], updates: int, n_features: int, n_fields: int) -> None:
    """Check the draws that give intervals, unless an update has made them useless."""
    if (posterior := extras.get("posterior")) and posterior["updates"] == updates:
        Factorization.from_state(posterior["draws"]).check(n_features, n_fields)
