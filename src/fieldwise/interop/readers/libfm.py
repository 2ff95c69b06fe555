"""The text that libFM's -save_model writes: a bias, weights and factors, each under a heading."""

from pathlib import Path

import numpy as np

from fieldwise.interop.readers.lines import Lines
from fieldwise.interop.readers.parameters import Parameters, check_sizes

_BIAS, _WEIGHTS, _FACTORS = "#global bias W0", "#unary interactions Wj", "#pairwise interactions Vj,f"


def read(path: Path) -> Parameters:
    lines = Lines(path, "libFM", (_BIAS, _WEIGHTS, _FACTORS))
    heading = lines.texts.index_of(_FACTORS)
    if heading is None:
        raise lines.error(len(lines), repr(_FACTORS))
    at, bias = (2, float(lines.numbers(1, 1, 1)[0, 0])) if lines.texts[0] == _BIAS else (0, 0.0)
    has_weights = at != heading
    if has_weights and lines.texts[at] != _WEIGHTS:
        raise lines.error(at, repr(_WEIGHTS))
    n_ids, k = heading - at - 1 if has_weights else len(lines) - heading - 1, lines.n_words(heading + 1)
    check_sizes(path, n_ids, 1, k)
    weights = lines.numbers(at + 1, n_ids, 1)[:, 0] if has_weights else np.zeros(n_ids, np.float32)
    factors = lines.numbers(heading + 1, n_ids, k)
    lines.expect_end(heading + 1 + n_ids)
    return Parameters("fm" if k else "linear", bias, weights, factors[:, None], is_normalized=False)
