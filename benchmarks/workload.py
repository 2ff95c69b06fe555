"""Generated click logs: 39 one-hot fields with Zipf frequencies, and labels from a planted FM."""

from pathlib import Path

import numpy as np
import polars as pl

# 13 fields of 50 values, and 26 of 3 to 140,000. A million rows hold about 470,000 distinct features.
SIZES = np.array([50] * 13 + np.geomspace(3, 140_000, 24).round().astype(int).tolist() + [140_000] * 2)
STARTS = np.cumsum(SIZES) - SIZES
ZIPF = 1.05
PLANTED_RANK = 4
PIECE = 250_000


def generate(n_rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Feature ids (rows × fields) and 0/1 labels. Every seed draws from the same planted model."""
    planted = np.random.default_rng(0)
    weights = planted.normal(0, 0.15, SIZES.sum()).astype(np.float32)
    factors = planted.normal(0, 0.13, (SIZES.sum(), PLANTED_RANK)).astype(np.float32)
    rng = np.random.default_rng([1, seed])
    ids = np.empty((n_rows, len(SIZES)), np.int32)
    scores = np.full(n_rows, -1.2)
    sums = np.zeros((n_rows, PLANTED_RANK), np.float32)
    for field, size in enumerate(SIZES):
        mass = np.cumsum(np.arange(1, size + 1) ** -ZIPF)
        ranks = np.searchsorted(mass, rng.random(n_rows) * mass[-1])
        ids[:, field] = column = STARTS[field] + planted.permutation(size)[ranks]
        scores += weights[column] + np.einsum("nk,nk->n", sums, factors[column])
        sums += factors[column]
    return ids, (rng.random(n_rows) < 1 / (1 + np.exp(-scores))).astype(np.int8)


def write(path: Path, n_rows: int, seed: int) -> Path:
    """Write the logs, unless the file is there, as raw CSV (.csv), libffm (.ffm) or libsvm (.svm) text."""
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        for piece, start in enumerate(range(0, n_rows, PIECE)):
            ids, labels = generate(min(PIECE, n_rows - start), seed * 10_000 + piece)
            frame = pl.DataFrame(ids, schema=[f"C{field + 1}" for field in range(len(SIZES))])
            cell = {".csv": "v{}", ".ffm": "FIELD:{}:1", ".svm": "{}:1"}[path.suffix]
            cells = [
                pl.format(cell.replace("FIELD", str(field)), name).alias(name)
                for field, name in enumerate(frame.columns)
            ]
            is_csv = path.suffix == ".csv"
            frame.select(pl.Series("label", labels), *cells).write_csv(
                file, include_header=is_csv and start == 0, separator="," if is_csv else " "
            )
    return unfinished.rename(path)
