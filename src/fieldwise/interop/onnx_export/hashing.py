"""The keys of kernels/hashing.py as graph nodes. An int64 holds the bits of each, and its products wrap around."""

import numpy as np

from fieldwise.interop.onnx_export.cells import Columns, matches
from fieldwise.interop.onnx_export.graph import Tensor
from fieldwise.tables.spelling import RESPELLED_FORMS, Spelling

_LONGEST = 128  # bytes in an id. The graph has a step for every 8 of them.
_DECOMPOSED = r"(?s).*[\x{00A0}\x{0300}-\x{036F}\x{1161}-\x{11C2}\x{3099}\x{309A}].*"


def _xor_shifted(key: Tensor, bits: int) -> Tensor:
    unsigned = key.to(np.uint64)
    return unsigned.apply("BitwiseXor", unsigned.apply("BitShift", np.uint64(bits), direction="RIGHT")).to(np.int64)


def _mix(key: Tensor) -> Tensor:
    key = _xor_shifted(key, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    key = _xor_shifted(key, 27) * (0x94D049BB133111EB - 2**64)
    return _xor_shifted(key, 31)


def _bytes_of(columns: Columns, name: str, texts: Tensor) -> Tensor:
    """Gives each text's UTF-8, with three places for each character, and −1 in those that are empty."""
    known = ["", *(chr(code) for code in range(1, 2**16) if not 0xD800 <= code < 0xE000)]
    table = np.array([[*character.encode(), -1, -1, -1][:3] for character in known], np.int16)
    found = columns.characters(texts).look_up(known)
    columns.reject(name, found < 0, "has a character, such as an emoji, that the graph cannot hash.")
    return columns.graph.constant(table)[found].to(np.int64).apply("Flatten")


def hashed(columns: Columns, name: str, ids: Tensor, spelling: Spelling, size: int) -> Tensor:
    """Gives the feature of each id, which must be canonical."""
    graph = columns.graph
    if spelling.version > 1:
        is_odd = matches(ids, RESPELLED_FORMS) | matches(ids, _DECOMPOSED)
        columns.reject(name, is_odd, "must be respelled before it is hashed, which the graph cannot do. Tidy it first.")
    data = _bytes_of(columns, name, ids.flat())
    is_held = data > -1
    places, lengths = is_held.to(np.int64).apply("CumSum", 1, exclusive=1), is_held.to(np.int64).sum(1, keep=True)
    columns.reject(name, lengths > _LONGEST, f"has over {_LONGEST} bytes, and cannot be hashed.")
    word = (places / 8).apply("Min", _LONGEST // 8 - 1)
    bytes_after = ((word * 8 + 8).apply("Min", lengths) - places - 1).apply("Clip", 0, 7)  # within its word
    shifted = is_held.where(data, 0) * graph.constant(256 ** np.arange(8))[bytes_after]
    words = (lengths * np.zeros(_LONGEST // 8, np.int64)).apply(
        "ScatterElements", word, shifted, axis=1, reduction="add"
    )
    key = _mix(lengths)
    for i in range(_LONGEST // 8):
        key = (lengths > 8 * i).where(_mix(key.apply("BitwiseXor", words.apply("Gather", [i], axis=1))), key)
    features = key.to(np.uint64).apply("Mod", np.uint64(size)).to(np.int64)
    return features.apply("Slice", [0], [-1], [0]).reshape(ids.shape())
