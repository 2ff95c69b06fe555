"""Kernels for a few rows at a time, where each call from Python costs more than the work.

An encoding kernel takes a `plan` with one line for each column, and fills `features` and `values`, which hold
rows of equal width end to end.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.hashing import hash_text, is_doubtful, slot_of
from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.sgd import ffm, fm
from fieldwise.kernels.simd import Lanes, address, load, total, zeros

# The columns of a plan: the entry's place in its row, the number of its first feature, the part of `slots` (or of
# `edges`) and of `known` that is this column's, the size of a hashed column, the number of its spelling, whether its
# numbers are rounded to float32, and a cross's number of fields.
PLACE, FIRST, START, STOP, KNOWN, HASH_SIZE, SPELLING, IS_FLOAT32, ORDER = range(9)
UNSURE = -2  # the feature of a text that may have another spelling
_LARGEST = float(np.finfo(np.float32).max)


@inline
def _position(key: np.uint64, line: Any, slots: np.ndarray, known: np.ndarray) -> int:
    table = slots[line[START] : line[STOP]]
    return table[slot_of(key, table, known[line[KNOWN] :])]


@kernel
def find_texts(
    text: bytes,
    are_spelled: bool,
    plan: np.ndarray,
    slots: np.ndarray,
    known: np.ndarray,
    n_rows: int,
    features: np.ndarray,
    values: np.ndarray,
) -> int:
    """Look up cells that lie between zero bytes. Returns how many are UNSURE, or −1 if cells are left over."""
    byte, width, start, n_unsure = address(text, 0), len(features) // n_rows, 0, 0
    for row in range(n_rows):
        for column in range(len(plan)):
            line, stop = address(plan, column), start
            while stop < len(text) and byte[stop] != 0:
                stop += 1
            key, at = hash_text(address(byte, start), stop - start), row * width + line[PLACE]
            found = -1 if line[HASH_SIZE] else _position(key, line, slots, known)
            if found < 0 and not are_spelled and stop > start and is_doubtful(address(byte, start), stop - start):
                features[at] = UNSURE
                n_unsure += 1
            elif line[HASH_SIZE]:
                features[at] = line[FIRST] + np.int64(key % np.uint64(line[HASH_SIZE]))
            else:
                features[at] = line[FIRST] + found
            values[at], start = 1, stop + 1
    return n_unsure if start == len(text) + 1 else -1


@kernel
def place_numbers(
    numbers: np.ndarray,
    logs: np.ndarray,
    plan: np.ndarray,
    edges: np.ndarray,
    n_rows: int,
    features: np.ndarray,
    values: np.ndarray,
) -> int:
    """Bin each number, or scale it by the (centre, scale, range, is logged) at START where STOP is negative.

    `logs` is log(1 + |x|). Returns how many lie outside their range, and so got NaN; or −1 if one is too large.
    """
    width, n_outside = len(features) // n_rows, 0
    for row in range(n_rows):
        for column in range(len(plan)):
            line, number = address(plan, column), numbers[row * len(plan) + column]
            at, low, high = row * width + line[PLACE], line[START], line[STOP]
            if abs(number) > _LARGEST:
                return -1
            if line[IS_FLOAT32]:
                number = np.float64(np.float32(number))
            features[at], values[at] = line[FIRST], 1
            if np.isnan(number):
                features[at] += 1 if high < 0 else high - low + 1
            elif high < 0:
                if edges[low + 3]:
                    number = np.copysign(logs[row * len(plan) + column], number)
                scaled = (number - edges[low]) / edges[low + 1]
                is_outside = abs(scaled) > edges[low + 2]
                values[at] = np.nan if is_outside else scaled
                n_outside += is_outside
            else:
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if edges[middle] <= number else (low, middle)
                features[at] += low - line[START]
    return n_outside


@kernel
def find_crosses(
    plan: np.ndarray,
    digits: np.ndarray,
    slots: np.ndarray,
    known: np.ndarray,
    absent: int,
    n_rows: int,
    features: np.ndarray,
    values: np.ndarray,
) -> None:
    """Cross entries that are already in their rows. An unknown combination gets the feature `absent`, and the value 0.

    `digits[cross, i]` has the place, the first feature and the multiplier of the cross's field i.
    """
    for start in range(0, len(features), len(features) // n_rows):
        for cross in range(len(plan)):
            line, key, value = address(plan, cross), 0, np.float32(1)
            for i in range(line[ORDER]):
                member = start + digits[cross, i, 0]
                key += (features[member] - digits[cross, i, 1]) * digits[cross, i, 2]
                value *= values[member]
            found, at = _position(np.uint64(key), line, slots, known), start + line[PLACE]
            features[at] = absent if found < 0 else line[FIRST] + found
            values[at] = 0 if found < 0 else value


@kernel
def count_unseen(features: np.ndarray, fields: np.ndarray, rare: np.ndarray, counts: np.ndarray) -> None:
    """Add each entry to `counts[0, field]`, and to `counts[1, field]` too if it has the feature `rare[field]`."""
    for e in range(len(features)):
        if fields[e] < len(rare):
            counts[0, fields[e]] += 1
            counts[1, fields[e]] += features[e] == rare[fields[e]]


@inline
def _all_below(indices: np.ndarray, limit: int) -> bool:
    are_below = True
    for index in indices:
        are_below &= 0 <= index < limit
    return are_below


@inline
def _add_terms(bias: float, scores: np.ndarray, pairs: np.ndarray) -> bool:
    are_finite = True
    for row in range(len(scores)):
        scores[row] = bias + scores[row] + pairs[row]
        are_finite &= np.isfinite(scores[row])
    return are_finite


@kernel
def score_fm(
    offsets: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    bias: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    lanes: Lanes,
    pairs: np.ndarray,
    scores: np.ndarray,
) -> bool:
    """Every draw's scores. False if a feature is out of range, or a score is not finite."""
    is_sound = _all_below(features, weights.shape[1])
    for draw in range(len(bias) if is_sound else 0):
        fm.score(offsets, features, values, weights[draw], factors[draw], lanes, scores[draw], pairs)
        is_sound &= _add_terms(bias[draw], scores[draw], pairs)
    return is_sound


@kernel
def score_ffm(
    offsets: np.ndarray,
    features: np.ndarray,
    fields: np.ndarray,
    values: np.ndarray,
    bias: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    lanes: Lanes,
    sums: np.ndarray,
    present: np.ndarray,
    pairs: np.ndarray,
    scores: np.ndarray,
) -> bool:
    """As `score_fm`, for rows that are sorted by field."""
    is_sound = _all_below(features, weights.shape[1]) and _all_below(fields, factors.shape[2])
    for draw in range(len(bias) if is_sound else 0):
        linear = scores[draw]
        ffm.score(offsets, features, fields, values, weights[draw], factors[draw], lanes, sums, present, linear, pairs)
        is_sound &= _add_terms(bias[draw], linear, pairs)
    return is_sound


@kernel
def sum_context(
    features: np.ndarray, fields: np.ndarray, values: np.ndarray, factors: np.ndarray, towards: np.ndarray
) -> None:
    """towards[draw, g, f] += Σ x_j v_{j,g} over one row's entries j in field f. An FM has only the field 0."""
    n_draws, _, n_fields, k = factors.shape
    for draw in range(n_draws):
        for e in range(len(features)):
            block, field = address(factors[draw], features[e]), min(fields[e], n_fields - 1)
            for g in range(n_fields):
                out = address(towards[draw, g], field)
                for i in range(k):
                    out[i] += block[g * k + i] * values[e]


@kernel
def add_context_pairs(
    offsets: np.ndarray,
    features: np.ndarray,
    fields: np.ndarray,
    values: np.ndarray,
    factors: np.ndarray,
    towards: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Add each entry's pairs with the context: x_j Σ_f ⟨v_{j,f}, towards[f(j), f]⟩."""
    n_draws, _, n_fields, k = factors.shape
    for draw in range(n_draws):
        for row in range(len(offsets) - 1):
            for e in range(offsets[row], offsets[row + 1]):
                block, paired = address(factors[draw], features[e]), zeros(4)
                partner = address(towards[draw], min(fields[e], n_fields - 1))
                for i in range(0, n_fields * k, 4):
                    paired = paired + load(address(block, i), 4) * load(address(partner, i), 4)
                scores[draw, row] += total(paired) * values[e]
