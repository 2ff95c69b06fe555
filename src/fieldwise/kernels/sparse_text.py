"""The parser for libsvm (`label id:value`) and libffm (`label field:id:value`) text."""

from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import address

ID_BITS = 48  # A key is an id in these low bits, and its field in the 16 above.
MAX_ID = 2**ID_BITS - 1
MAX_FIELD = 2**16 - 2
_MOST_DIGITS = 18  # Any more could overflow int64.
_LOWER_CASE = 32  # the bit that makes an ASCII letter lower-case
_LARGEST = float(np.finfo(np.float32).max)
_NEWLINE, _SPACE, _HASH, _PLUS, _MINUS, _DOT, _ZERO, _COLON, _E, _Q, _I, _D = b"\n #+-.0:eqid"


@inline
def _digits(text: Any, at: int) -> tuple[int, int]:
    """Read a whole number, or −1 if there is none or it is too long, and say where it ends."""
    start, number = at, 0
    while 0 <= text[at] - _ZERO <= 9:
        number = number * 10 + text[at] - _ZERO
        at += 1
    return (number if 0 < at - start <= _MOST_DIGITS else -1), at


@inline
def _number(text: Any, at: int) -> tuple[float, int]:
    """Read a decimal number, or NaN if there is none, and say where it ends."""
    sign = -1.0 if text[at] == _MINUS else 1.0
    at += text[at] == _MINUS or text[at] == _PLUS
    number, start, point = 0.0, at, -1
    while True:
        if 0 <= text[at] - _ZERO <= 9:
            number = number * 10 + (text[at] - _ZERO)
        elif text[at] == _DOT and point < 0:
            point = at
        else:
            break
        at += 1
    n_digits = at - start - (point >= 0)
    if n_digits == 0:
        return np.nan, at
    exponent = point + 1 - at if point >= 0 else 0
    if text[at] | _LOWER_CASE == _E:
        negative = text[at + 1] == _MINUS
        power, at = _digits(text, at + 1 + (negative or text[at + 1] == _PLUS))
        if power < 0:
            return np.nan, at
        exponent += -power if negative else power
    if exponent:
        number = number / 10.0**-exponent if exponent < 0 else number * 10.0**exponent
    return sign * number, at


@kernel
def parse(
    buffer: np.ndarray,
    with_fields: bool,
    offsets: np.ndarray,
    labels: np.ndarray,
    lines: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
) -> tuple[int, int]:
    """Parse a buffer that ends in a newline. Returns the number of rows, and where a bad token starts, or −1.

    The outputs have room for a row per newline and every entry. A row without a label gets NaN, and one
    without a query −1.
    """
    text = address(buffer, 0)
    at = n_rows = n_entries = line = 0
    offsets[0] = 0
    while at < len(buffer):
        label, query, in_row = np.nan, -1, False
        while text[at] != _NEWLINE:
            start = at
            if text[at] <= _SPACE:
                at += 1
                continue
            if text[at] == _HASH:
                while text[at] != _NEWLINE:
                    at += 1
                break
            field = 0
            feature, at = _digits(text, at)
            if text[at] == _COLON:
                if with_fields:
                    field = feature
                    feature, at = _digits(text, at + 1)
                if text[at] != _COLON or not (0 <= feature <= MAX_ID and 0 <= field <= MAX_FIELD):
                    return n_rows, start
                value, at = _number(text, at + 1)
                if not abs(value) <= _LARGEST:
                    return n_rows, start
                keys[n_entries], values[n_entries] = field << ID_BITS | feature, value
                n_entries += 1
            elif text[start] == _Q and text[start + 1] == _I and text[start + 2] == _D and text[start + 3] == _COLON:
                query, at = _digits(text, start + 4)
            else:
                label, at = _number(text, start)
                if in_row or not abs(label) <= _LARGEST:
                    return n_rows, start
            if text[at] > _SPACE and text[at] != _HASH:
                return n_rows, start
            in_row = True
        if in_row:
            labels[n_rows], lines[n_rows], queries[n_rows] = label, line, query
            n_rows += 1
            offsets[n_rows] = n_entries
        at += 1
        line += 1
    return n_rows, -1
