"""Stable 64-bit keys for text, and an open-addressing table from keys to positions.

Model files hold these keys, so `hash_text` and `mix` must never change.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.jit import inline, kernel
from fieldwise.kernels.simd import address, prefetch

_AHEAD = 8  # keys between a prefetch and its use: about as many cache misses as a core can have in flight
_ODD = np.uint64(0x9E3779B97F4A7C15)  # a multiplier that spreads a word over the high bits of the product
_MAY_CHANGE, _IN_A_FORM, _MINUS, _DIGIT, _STARTS_A_WORD = 1, 2, 4, 8, 16
_CLASSES = np.zeros(256, np.uint8)  # of each byte, as those bits
# The first bytes of the no-break space, and of all from the combining accents on. Latin letters are composed already.
_CLASSES[[0xC2, *range(0xCC, 256)]] = _MAY_CHANGE
_CLASSES[[*b".:+"]] = _IN_A_FORM  # in fractions, times and exponents
_CLASSES[[*b"0123456789"]] = _DIGIT
_CLASSES[[*b"?#<\\nNtTfF"]] = _STARTS_A_WORD  # a missing marker or a boolean
_CLASSES[ord("-")] = _MINUS
_LONGEST_WORD, _LONGEST_EXPONENT = len("false"), len("-1e-300")
_B, _APOSTROPHE, _QUOTE = b"b'\""


@inline
def mix(key: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser: a one-to-one scramble."""
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> np.uint64(31))


@inline
def uniform(seed: np.uint64, counter: int) -> float:
    """The `counter`-th number in (0, 1) of the stream `seed`."""
    bits = mix(np.uint64(seed) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15))
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@inline
def hash_text(byte: Any, length: int) -> np.uint64:
    key = mix(np.uint64(length))
    for start in range(0, length, 8):
        word = np.uint64(0)
        for position in range(start, min(start + 8, length)):
            word = word << np.uint64(8) | np.uint64(byte[position])
        key = mix(key ^ word)
    return key


@inline
def is_doubtful(byte: Any, length: int) -> bool:
    """Whether a `Spelling` might change a text that is not empty: it may have outer space, or be a word or a form."""
    classes = np.uint8(0)
    for position in range(length):
        classes |= _CLASSES[byte[position]]
    first, last = byte[0], byte[length - 1]
    is_word = (length <= _LONGEST_WORD) & (_CLASSES[first] & _STARTS_A_WORD != 0) & (classes & _DIGIT == 0)
    has_a_sign = (classes & _IN_A_FORM != 0) | ((length <= _LONGEST_EXPONENT) & (classes & _MINUS != 0))
    is_a_form = has_a_sign & (_CLASSES[first] & (_DIGIT | _MINUS) != 0)
    are_bytes = (first == _B) & ((last == _APOSTROPHE) | (last == _QUOTE))
    return is_word | is_a_form | are_bytes | (classes & _MAY_CHANGE != 0) | (first <= 32) | (last <= 32)


@kernel
def hash_views(views: np.ndarray, numbers: np.ndarray, buffers: np.ndarray, keys: np.ndarray) -> None:
    """A key for each of Arrow's 16-byte string views, whose data buffers start `buffers` bytes after `views`.

    A view is four int32 `numbers`: the length, then up to 12 bytes of text, or a prefix, a buffer and an offset in it.
    """
    start, number = address(views, 0), address(numbers, 0)
    for i in range(len(keys)):
        length = int(number[4 * i])
        byte = address(start, 16 * i + 4 if length <= 12 else buffers[number[4 * i + 2]] + number[4 * i + 3])
        if 0 < length <= 8:  # `hash_text`, without a branch on the length
            word = np.uint64(0)
            for position in range(8):
                word = word << np.uint64(8) | np.uint64(byte[position])
            keys[i] = mix(mix(np.uint64(length)) ^ word >> np.uint64(64 - 8 * length))
        else:
            keys[i] = hash_text(byte, length)


@kernel
def mark_doubtful(views: np.ndarray, numbers: np.ndarray, buffers: np.ndarray, marks: np.ndarray) -> None:
    """Of the string views that are marked, leave only the doubtful ones so."""
    start, number = address(views, 0), address(numbers, 0)
    for i in range(len(marks)):
        if marks[i]:
            length = int(number[4 * i])
            byte = address(start, 16 * i + 4 if length <= 12 else buffers[number[4 * i + 2]] + number[4 * i + 3])
            marks[i] = length > 0 and is_doubtful(byte, length)


@inline
def slot_of(key: np.uint64, slots: np.ndarray, known: np.ndarray) -> int:
    """The slot that holds `key`, or the empty one where it belongs."""
    mask = len(slots) - 1
    slot, entry, known_key = np.int64(mix(key) >> np.uint64(1)) & mask, address(slots, 0), address(known, 0)
    while entry[slot] >= 0 and known_key[entry[slot]] != key:
        slot = (slot + 1) & mask
    return slot  # type: ignore[return-value]


@kernel
def look_up(keys: np.ndarray, slots: np.ndarray, known: np.ndarray, size: int, add: bool, found: np.ndarray) -> int:
    """Each key's position in `known[:size]`, or −1. With `add`, new keys are appended. Returns the new size."""
    mask, last = len(slots) - 1, len(keys) - 1
    for i in range(len(keys)):
        prefetch(address(slots, np.int64(mix(keys[min(i + 2 * _AHEAD, last)]) >> np.uint64(1)) & mask))
        prefetch(address(known, slots[np.int64(mix(keys[min(i + _AHEAD, last)]) >> np.uint64(1)) & mask]))
        slot = slot_of(keys[i], slots, known)
        if add and slots[slot] < 0:
            slots[slot], known[size] = size, keys[i]
            size += 1
        found[i] = slots[slot]
    return size


@inline
def _slot_of_words(row: Any, last: int, mask: int) -> int:
    """Cheaper than `mix`, as it is found three times for each row."""
    key = (row[0] * _ODD ^ row[0] >> np.uint64(32) ^ row[last] >> np.uint64(31)) + row[last]
    return np.int64(key * _ODD >> np.uint64(44)) & mask  # type: ignore[return-value]


@kernel
def number_words(words: np.ndarray, slots: np.ndarray, known: np.ndarray, codes: np.ndarray, firsts: np.ndarray) -> int:
    """Numbers rows of one or two words in order of first appearance, and returns how many numbers there are.

    Once `slots` is half full, a row that it does not hold gets a new number each time it occurs.
    """
    slot_at, known_at, mask, last, size = address(slots, 0), address(known, 0), len(slots) - 1, words.shape[1] - 1, 0
    for i in range(len(words)):
        row = address(words, i)
        a, b = row[0], row[last]
        if i + 4 * _AHEAD < len(words):
            prefetch(address(slots, _slot_of_words(address(words, i + 4 * _AHEAD), last, mask)))
            prefetch(address(known, 2 * slot_at[_slot_of_words(address(words, i + 2 * _AHEAD), last, mask)]))
        slot = _slot_of_words(row, last, mask)
        while slot_at[slot] >= 0 and (known_at[2 * slot_at[slot]] != a or known_at[2 * slot_at[slot] + 1] != b):
            slot = (slot + 1) & mask
        codes[i] = slot_at[slot]
        if slot_at[slot] < 0:
            codes[i], firsts[size] = size, i
            if 2 * size < mask:
                slot_at[slot], known_at[2 * size], known_at[2 * size + 1] = size, a, b
            size += 1
    return size


@kernel
def draw_factors(features: np.ndarray, seed: np.uint64, scale: float, k: int, first: int, out: np.ndarray) -> None:
    """Fill `out[j, :, :k]`, for each j in `features`, with uniform noise of standard deviation `scale`.

    `out` has each feature's vectors from the `first` on.
    """
    n_vectors = out.shape[1]
    for j in features:
        stream = mix(seed + mix(np.uint64(j)))
        for vector in range(n_vectors):
            for factor in range(k):
                out[j, vector, factor] = (uniform(stream, (first + vector) * k + factor) - 0.5) * scale * 12**0.5
