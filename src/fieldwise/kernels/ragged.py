"""Loops over rows of uneven length."""

import numpy as np

from fieldwise.kernels.jit import kernel
from fieldwise.kernels.simd import address


@kernel
def count_equal(items: np.ndarray, wanted: np.uint8) -> int:
    count = np.int32(0)
    for i in range(len(items)):
        count = np.int32(count + (items[i] == wanted))  # a narrow sum fills the vector registers
    return int(count)


@kernel
def add_lengths(offsets: np.ndarray, features: np.ndarray, lengths: np.ndarray) -> None:
    """Add to `lengths` each row's number of entries whose feature is not negative."""
    feature = address(features, 0)
    for row in range(len(lengths)):
        for e in range(offsets[row], offsets[row + 1]):
            lengths[row] += feature[e] >= 0


@kernel
def append_entries(
    offsets: np.ndarray,
    features: np.ndarray,
    fields: np.ndarray,
    values: np.ndarray,
    first_feature: int,
    first_field: int,
    cursors: np.ndarray,
    out_features: np.ndarray,
    out_fields: np.ndarray,
    out_values: np.ndarray,
) -> None:
    """Write each row's entries at its cursor, renumbered, and leave out negative features."""
    feature, field, value = address(features, 0), address(fields, 0), address(values, 0)
    out_feature, out_field, out_value = (address(out_features, 0), address(out_fields, 0), address(out_values, 0))
    for row in range(len(cursors)):
        at = cursors[row]
        for e in range(offsets[row], offsets[row + 1]):
            if feature[e] >= 0:
                out_feature[at], out_field[at] = feature[e] + first_feature, field[e] + first_field
                out_value[at] = value[e]
                at += 1
        cursors[row] = at


@kernel
def copy_rows(
    starts: np.ndarray,
    features: np.ndarray,
    fields: np.ndarray,
    values: np.ndarray,
    out_offsets: np.ndarray,
    out_features: np.ndarray,
    out_fields: np.ndarray,
    out_values: np.ndarray,
) -> None:
    """Fill each output row with the entries from its start onwards."""
    for row in range(len(starts)):
        start, at = starts[row], out_offsets[row]
        feature, field, value = address(features, start), address(fields, start), address(values, start)
        out_feature, out_field, out_value = (
            address(out_features, at),
            address(out_fields, at),
            address(out_values, at),
        )
        for e in range(out_offsets[row + 1] - at):
            out_feature[e], out_field[e], out_value[e] = feature[e], field[e], value[e]


@kernel
def cut_rows(offsets: np.ndarray, keys: np.ndarray, bounds: np.ndarray, cuts: np.ndarray) -> bool:
    """Cut each row where its keys reach each bound. False if some row's groups are out of order."""
    key = address(keys, 0)
    for row in range(len(cuts)):
        e, end = offsets[row], offsets[row + 1]
        cuts[row, 0] = e
        for group in range(1, len(bounds)):
            low, high = bounds[group - 1], bounds[group]
            while e < end and low <= key[e] < high:
                e += 1
            cuts[row, group] = e
        if e < end:
            return False
    return True


@kernel
def is_sorted(offsets: np.ndarray, keys: np.ndarray) -> bool:
    key = address(keys, 0)
    for row in range(len(offsets) - 1):
        for e in range(offsets[row] + 1, offsets[row + 1]):
            if key[e] < key[e - 1]:
                return False
    return True


@kernel
def add_counts(offsets: np.ndarray, features: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
    """Add each row's weight to the count of each of its features."""
    feature, count = address(features, 0), address(counts, 0)
    for row in range(len(weights)):
        for e in range(offsets[row], offsets[row + 1]):
            count[feature[e]] += weights[row]


@kernel
def recent_distinct(
    items: np.ndarray, following: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray
) -> None:
    """The last distinct items of each `items[start:stop]`, oldest first, at the end of that row of `out`.

    `following` has the position at which each item comes again.
    """
    for row in range(len(out)):
        free = out.shape[1]
        for position in range(stops[row] - 1, starts[row] - 1, -1):
            if following[position] >= stops[row]:
                free -= 1
                out[row, free] = items[position]
                if free == 0:
                    break
