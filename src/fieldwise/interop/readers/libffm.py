"""LIBFFM's binary model: a header, then runs of weights, each followed by a run of their AdaGrad accumulators.

A run is 4 floats in the usual SSE build and 1 in the plain one. The file does not say which.
"""

import struct
from pathlib import Path

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.interop.readers.parameters import Parameters, check_length, check_sizes, without_padding

_HEADER = struct.Struct("<iii?")


def read(path: Path) -> Parameters:
    with path.open("rb") as file:
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            raise FieldwiseError(f"{path} is too short to be a model file of LIBFFM. Copy or save it again.")
        n_ids, n_fields, k, is_normalized = _HEADER.unpack(header)
        check_sizes(path, n_ids, n_fields, k)
        lengths = {run: _HEADER.size + 8 * n_ids * n_fields * (k + -k % run) for run in (4, 1)}
        runs = [run for run, length in lengths.items() if length == path.stat().st_size]
        check_length(path, lengths[runs[0] if runs else 4])
        floats = np.fromfile(file, "<f4")
    for run in runs:
        pairs = floats.reshape(-1, 2, run)
        # Accumulators start at 1 and only grow. Those of a diverged run are NaN, which the caller reports.
        if len(runs) == 1 or not (pairs[:, 1] < 1).any():
            factors = without_padding(pairs[:, 0].reshape(n_ids, n_fields, k + -k % run), k)
            return Parameters("ffm", 0.0, np.zeros(n_ids, np.float32), factors, "classification", is_normalized)
    raise FieldwiseError(f"{path} does not hold LIBFFM's accumulators where it should. Copy or save it again.")
