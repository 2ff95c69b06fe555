"""Loops over rows of uneven length."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fieldwise.kernels.jit import kernel
from fieldwise.kernels.simd import address

# The columns of a table of parts. The first five are addresses, as a kernel cannot take a list of arrays. PICKS is 0
# for a part whose rows are taken as they stand. OFFSETS is 0 where each row is one feature, of value 1 in field 0.
OFFSETS, FEATURES, FIELDS, VALUES, PICKS, FIRST_FEATURE, FIRST_FIELD = range(7)


@intrinsic
def _pointer(_: Any, location: Any, dtype: Any) -> Any:
    pointer = types.CPointer(dtype.instance_type)
    return pointer(location, dtype), lambda context, builder, _s, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


@kernel
def add_lengths(parts: np.ndarray, start: int, stop: int, lengths: np.ndarray) -> None:
    """Add to `lengths[start:stop]` each row's number of entries, in all parts, whose feature is not negative."""
    length = address(lengths, 0)
    for i in range(len(parts)):
        part = address(parts, i)
        offset, feature = _pointer(part[OFFSETS], np.int64), _pointer(part[FEATURES], np.int32)
        pick, has_picks = _pointer(part[PICKS], np.int32), part[PICKS] != 0
        for row in range(start, stop):
            own = pick[row] if has_picks else row
            e, end, n = offset[own], offset[own + 1], 0
            while e < end:
                e, n = e + 1, n + (feature[e] >= 0)
            length[row] += n


@kernel
def join_entries(
    parts: np.ndarray, start: int, stop: int, features: np.ndarray, fields: np.ndarray, values: np.ndarray
) -> None:
    """Write the entries of the rows from `start` to `stop` in turn, renumbered, and leave out negative features."""
    out_feature, out_field, out_value, at = address(features, 0), address(fields, 0), address(values, 0), 0
    for row in range(start, stop):
        for i in range(len(parts)):
            part = address(parts, i)
            own = _pointer(part[PICKS], np.int32)[row] if part[PICKS] else row
            feature, first_feature, first_field = (
                _pointer(part[FEATURES], np.int32),
                part[FIRST_FEATURE],
                part[FIRST_FIELD],
            )
            if not part[OFFSETS]:
                out_feature[at], out_field[at], out_value[at] = feature[own] + first_feature, first_field, 1
                at += 1
                continue
            field, value = _pointer(part[FIELDS], np.uint16), _pointer(part[VALUES], np.float32)
            e, end = _pointer(part[OFFSETS], np.int64)[own], _pointer(part[OFFSETS], np.int64)[own + 1]
            while e < end:
                if feature[e] >= 0:
                    out_feature[at], out_field[at] = feature[e] + first_feature, field[e] + first_field
                    out_value[at] = value[e]
                    at += 1
                e += 1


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


@kernel
def survey_fields(offsets: np.ndarray, features: np.ndarray, fields: np.ndarray, ranges: np.ndarray) -> bool:
    """Widens each field's (lowest, highest) in `ranges` to its features. False once a row's fields do not rise."""
    feature, field = address(features, 0), address(fields, 0)
    for row in range(len(offsets) - 1):
        for e in range(offsets[row], offsets[row + 1]):
            if e > offsets[row] and field[e] <= field[e - 1]:
                return False
            ends = address(ranges, field[e])
            if feature[e] < ends[0]:
                ends[0] = feature[e]
            if feature[e] > ends[1]:
                ends[1] = feature[e]
    return True
