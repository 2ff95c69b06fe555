"""Tables of parameters as small integers:  value = level · 2^exponent,  with one exponent for each feature or unit.

As the steps are powers of two, a table that was unpacked packs again to the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fieldwise.checks import check_array

State = dict[str, Any]
LEVEL_TYPES: dict[int, Any] = {8: np.int8, 16: np.int16}
FEATURE_TABLES = ("weights", "factors", "vectors")  # in a scorer's state


def feature_axis(state: State) -> int:
    """Gives the axis by which a scorer's tables are numbered. A factorization has its draws before it."""
    return int(state["family"] in ("factorization", "foreign"))


def _mapped(state: State, convert: Callable[[Any, int], Any]) -> State:
    """Converts the features' tables and the layers' matrices, each given with its number of leading axes."""
    tables = {name: convert(state[name], feature_axis(state) + 1) for name in FEATURE_TABLES if name in state}
    if layers := state.get("parameters"):
        tables["parameters"] = {
            name: convert(value, 1) if isinstance(value, dict) or _is_matrix(value) else value
            for name, value in layers.items()
        }
    return state | tables


def _is_matrix(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.dtype == np.float32


def packed(state: State, bits: int) -> State:
    level_type = LEVEL_TYPES[bits]

    def pack(table: np.ndarray, n_leading: int) -> State:
        within = tuple(range(n_leading, table.ndim))
        largest = np.abs(table).max(within, initial=0, keepdims=True)
        steps = np.maximum(largest / np.float64(np.iinfo(level_type).max), np.finfo(np.float32).tiny)
        exponents = np.ceil(np.log2(steps)).astype(np.int8)
        levels = np.rint(np.ldexp(table, -exponents)).astype(level_type)
        # Values on a coarser grid get that grid's step, as small levels deflate best.
        used_bits = np.bitwise_or.reduce(levels, within, keepdims=True)
        spare = np.bitwise_count((used_bits & -used_bits) - 1).astype(np.int8) * (used_bits != 0)
        return {"levels": levels >> spare, "exponents": exponents + spare}

    return _mapped(state, pack)


def unpacked(state: State) -> State:
    def unpack(table: State, n_leading: int) -> np.ndarray:
        levels, exponents = table["levels"], table["exponents"]
        shape = levels.shape[:n_leading] + (1,) * (levels.ndim - n_leading)
        check_array("a packed table's exponents", exponents, np.int8, *shape)
        values = levels.astype(np.float32)
        values *= np.ldexp(np.float32(1), exponents)
        return values

    return _mapped(state, unpack)
