"""Kernels for chunks of text: what they hold, and the cells of CSV.

A chunk ends in a newline, and has PADDING more bytes behind it, since it is read many bytes at a time.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import address, prefetch, shuffle

PADDING = 64
HAS_RETURN, HAS_BACKSLASH, HAS_QUOTE, IS_NOT_ASCII = 1, 2, 4, 128
NO_QUOTE = 256  # which no byte equals
CELLS_AHEAD = 64  # that are found, and their slots prefetched, before any is looked up
_CODES_AHEAD = 32  # two cache lines. The CPU cannot follow a stream for each column by itself.
_NEWLINE, _RETURN, _SPACE, _QUOTE, _BACKSLASH = b'\n\r "\\'
_NEWLINES = 0x0A0A0A0A0A0A0A0A
_ODD = 0x1E3779B97F4A7C15  # a multiplier that spreads a word over the high bits of the product
# A slot is a cell's word, and then: its tag << _TAG | its start << _START | its code.
_START, _TAG = 19, 45
_WORD_OF, _TAG_OF, _SLOT_OF, _START_OF, _LENGTH_OF, _ROW_OF, CELL_WIDTH = range(7)  # a cell that waits


@kernel
def census(chunk: np.ndarray) -> tuple[int, int]:
    """Counts the newlines, and gives the flags of the other bytes that matter."""
    n_lines, flags = np.int32(0), np.uint8(0)  # Narrow sums fill the vector registers.
    for i in range(len(chunk)):
        byte = chunk[i]
        n_lines = np.int32(n_lines + (byte == _NEWLINE))
        marks = (byte == _RETURN) * HAS_RETURN | (byte == _BACKSLASH) * HAS_BACKSLASH | (byte == _QUOTE) * HAS_QUOTE
        flags = np.uint8(flags | marks | byte & IS_NOT_ASCII)
    return int(n_lines), int(flags)


@kernel
def drop_returns(chunk: np.ndarray) -> int:
    """Makes each line end a newline alone, in place. Returns the new length."""
    text, length, before = address(chunk, 0), 0, 0
    for i in range(len(chunk)):
        byte = text[i]
        text[length] = _NEWLINE if byte == _RETURN else byte
        length, before = length + ((byte != _NEWLINE) | (before != _RETURN)), byte
    return length


@intrinsic
def _word(_: Any, text: Any, at: Any) -> Any:
    """The eight bytes from `at`, with the first as the lowest."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(builder.gep(args[0], [args[1]]), ir.IntType(64).as_pointer()), align=1)

    return types.int64(text, types.intp), build


@intrinsic
def _ends(_: Any, text: Any, at: Any, separator: Any) -> Any:
    """A bit for each of the 64 bytes from `at`, set where it is the separator or a newline."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte = ir.IntType(8)
        vector = ir.VectorType(byte, 64)
        block = builder.load(builder.bitcast(builder.gep(args[0], [args[1]]), vector.as_pointer()), align=1)
        one = builder.insert_element(vector(None), builder.trunc(args[2], byte), ir.IntType(32)(0))
        wanted = shuffle(builder, one, one, [0] * 64), vector([_NEWLINE] * 64)
        return builder.bitcast(
            builder.or_(*(builder.icmp_unsigned("==", block, own) for own in wanted)), ir.IntType(64)
        )

    return types.int64(text, types.intp, types.int64), build


@inline
def _word_of(text: Any, start: int, length: int) -> int:
    """Up to eight bytes are their own word, as none ends in a newline. More have a hash, and so must be compared."""
    if length <= 8:
        return (_word(text, start) ^ _NEWLINES) & ~(-1 << 4 * length << 4 * length)
    word, at = _word(text, start + length - 8), start
    while at < start + length - 8:
        word, at = (word * _ODD ^ word >> 32) + _word(text, at), at + 8
    return word


@inline
def _are_equal(text: Any, start: int, other: int, length: int) -> bool:
    """Compares a long cell with an earlier one, up to and with the byte that ends it."""
    differences, i = _word(text, start + length - 7) ^ _word(text, other + length - 7), 0
    while i < length - 7:
        differences, i = differences | _word(text, start + i) ^ _word(text, other + i), i + 8
    return differences == 0


@kernel
def split_cells(
    chunk: np.ndarray,
    separator: int,
    quote: int,
    slots: np.ndarray,
    waiting: np.ndarray,
    codes: np.ndarray,
    lines: np.ndarray,
    sizes: np.ndarray,
    places: np.ndarray,
    texts: np.ndarray,
    offsets: np.ndarray,
) -> tuple[int, int]:
    """Gives each cell, in `codes[column, row]`, the number of its value among the `sizes[column]` of its column.

    Each new value goes to `texts` without its quotes, and to `places` as row << 17 | column << 1 | whether there is
    any cell. `slots` finds it again, until that is half full; after that a new value is new each time it occurs.
    Returns the numbers of rows and of values. That of rows is −1 if one has the wrong number of cells, or a quote that
    is not plain to read.
    """
    text, out, size, width, mask = address(chunk, 0), address(texts, 0), len(chunk), len(codes), len(slots) - 1
    at = block = row = column = line = n_values = n_bytes = 0
    ends = _ends(text, 0, separator)
    while at < size:
        n_waiting = 0
        while n_waiting < CELLS_AHEAD and at < size:
            start, first_line = at, line
            if text[at] == quote:
                at += 1
                while at < size and (text[at] != quote or text[at + 1] == quote):
                    line += text[at] == _NEWLINE
                    at += 1 + (text[at] == quote)
                block = at + 1
                ends = _ends(text, block, separator) if block < size else 0
                if not ends & 1:
                    return -1, 0
            while not ends:
                block += 64
                ends = _ends(text, block, separator)
            stop = block + trailing_zeros(ends)
            at, ends, ends_row = stop + 1, ends & ends - 1, text[stop] == _NEWLINE
            line += ends_row
            if column == 0:
                if ends_row and stop == start:  # a blank line
                    continue
                if row == len(lines):
                    return -1, 0
                address(lines, 0)[row] = first_line
            if ends_row != (column + 1 == width):
                return -1, 0
            word, tag = _word_of(text, start, stop - start), (column + 1) << 1 | (stop - start > 8)
            slot = (word + tag * _ODD) * _ODD
            slot = (slot ^ slot >> 32) * _ODD >> 40 & mask
            prefetch(address(slots, slot))
            cell = address(waiting, n_waiting)
            cell[_WORD_OF], cell[_TAG_OF], cell[_SLOT_OF] = word, tag, slot
            cell[_START_OF], cell[_LENGTH_OF], cell[_ROW_OF] = start, stop - start, row
            n_waiting, row, column = n_waiting + 1, row + ends_row, 0 if ends_row else column + 1

        for i in range(n_waiting):
            cell = address(waiting, i)
            tag, slot, start, length = cell[_TAG_OF], cell[_SLOT_OF], cell[_START_OF], cell[_LENGTH_OF]
            own, held = (tag >> 1) - 1, address(slots, slot)
            while held[1] and not (
                held[0] == cell[_WORD_OF]
                and held[1] >> _TAG == tag
                and (length <= 8 or _are_equal(text, start, (held[1] & (1 << _TAG) - 1) >> _START, length))
            ):
                slot = (slot + 1) & mask
                held = address(slots, slot)
            code = held[1] & (1 << _START) - 1
            if not held[1]:
                code = address(sizes, own)[0]
                if 2 * n_values < mask and start < 1 << _TAG - _START:
                    held[0], held[1] = cell[_WORD_OF], tag << _TAG | start << _START | code
                first = start
                while text[first] == _SPACE:
                    first += 1
                if first > start and text[first] == quote:
                    return -1, 0
                is_quoted = text[start] == quote
                first, stop = start + is_quoted, start + length - is_quoted
                while first < stop:
                    out[n_bytes] = text[first]
                    n_bytes, first = n_bytes + 1, first + 1
                    if is_quoted and text[first - 1] == quote:
                        first += 1
                address(places, n_values)[0] = cell[_ROW_OF] << 17 | own << 1 | (length > 0)
                address(sizes, own)[0], address(offsets, n_values)[1] = code + 1, n_bytes
                n_values += 1
            place = address(address(codes, own), cell[_ROW_OF])
            place[0] = code
            prefetch(address(place, _CODES_AHEAD))
    return row, n_values
