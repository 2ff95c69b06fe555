"""xLearn's two model files: the binary one (-m) and the text one (-t)."""

import struct
from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, warn
from fieldwise.interop.readers.lines import Lines
from fieldwise.interop.readers.parameters import Parameters, check_length, check_sizes, without_padding

_TASKS = {"cross-entropy": "classification", "squared": "regression"}


def _counted(name: str) -> bytes:
    return struct.pack("<Q", len(name)) + name.encode()


_OPENINGS = {
    _counted(model) + _counted(loss): (model, task)
    for model in ("linear", "fm", "ffm")
    for loss, task in _TASKS.items()
}


def read(path: Path) -> Parameters:
    with path.open("rb") as file:
        head = file.read(64)
    for opening, (model, task) in _OPENINGS.items():
        if head.startswith(opening):
            return _read_binary(path, len(opening), head, model, task)
    return _read_text(path)


def _read_binary(path: Path, start: int, head: bytes, model: str, task: str) -> Parameters:
    """Each weight comes with its optimiser's state: `depth` numbers in all."""
    header = struct.Struct("<5I" if model == "linear" else "<6I")
    if len(head) < start + header.size:
        raise FieldwiseError(f"{path} is cut short within its header. Copy or save it again.")
    n_ids, n_fields, k, depth, *counts = header.unpack_from(head, start)
    n_fields, k = n_fields if model == "ffm" else 1, 0 if model == "linear" else k
    check_sizes(path, n_ids, n_fields, k)
    width = k + -k % 4
    n_weights, n_factors = n_ids * depth, n_ids * n_fields * width * depth
    if depth not in (1, 2, 3) or counts != [n_weights, n_factors][: len(counts)]:
        raise FieldwiseError(f"{path} is damaged: the sizes in its header disagree. Copy or save it again.")
    check_length(path, start + header.size + 4 * (n_weights + depth + n_factors))
    floats = np.fromfile(path, "<f4", offset=start + header.size)
    weights, bias, factors = np.split(floats, [n_weights, n_weights + depth])
    factors = factors.reshape(-1, depth, width if model == "fm" and k else 4)[:, 0].reshape(n_ids, n_fields, width)
    return Parameters(model, float(bias[0]), weights[::depth], without_padding(factors, k), task)


def _read_text(path: Path) -> Parameters:
    """The lines are "bias: B", each "i_ID: W", and then each "v_ID: …" or "v_ID_FIELD: …"."""
    lines, i = Lines(path, "xLearn", ("bias:",)), pl.col("i")
    n_ids, n_fields = (int(lines.texts.str.starts_with(prefix).sum()) for prefix in ("i_", "v_0_"))
    k = max(lines.n_words(1 + n_ids) - 1, 0)
    check_sizes(path, n_ids, n_fields or 1, k)
    bias = lines.numbers(0, 1, 1, pl.lit("bias:"))
    weights = lines.numbers(1, n_ids, 1, pl.format("i_{}:", i))
    n_vectors = n_ids * (n_fields or 1) if k else 0
    label = pl.format("v_{}_{}:", i // n_fields, i % n_fields) if n_fields else pl.format("v_{}:", i)
    factors = lines.numbers(1 + n_ids, n_vectors, k, label).reshape(n_ids, n_fields or 1, k)
    lines.expect_end(1 + n_ids + n_vectors)
    if k % 4:
        warn(
            f"With -p ftrl and -k {k}, xLearn scores with {k + -k % 4} factors, of which its text file has only {k}. "
            "If this model was trained with -p ftrl, import its binary file instead."
        )
    return Parameters("ffm" if n_fields else "fm" if k else "linear", float(bias[0, 0]), weights[:, 0], factors)
