"""What a row adds to its score beside its features: its offset, and the logarithm of its exposure."""

import numpy as np

from fieldwise.features.target import Target
from fieldwise.objectives.links import LOG_OF_ZERO
from fieldwise.tables.cells import Cells
from fieldwise.tables.lists import items_of
from fieldwise.tables.table import Batch


def read_exposures(cells: Cells) -> np.ndarray:
    exposures = cells.numbers()
    cells.reject(~(exposures >= 0), "is no exposure. Give every row a number of 0 or more.")
    return exposures


def _read_offsets(cells: Cells, n_outputs: int) -> np.ndarray:
    if n_outputs == 1:
        offsets = cells.numbers()
        cells.reject(np.isnan(offsets), "is no offset. Give every row a number, or 0 for none.")
        return offsets
    rows, items = items_of(cells)
    problem = f"is no offset for {n_outputs} classes. Give every row a list of that many scores, in the classes' order."
    cells.reject(np.bincount(rows, minlength=len(cells)) != n_outputs, problem)
    return _read_offsets(items, 1).reshape(-1, n_outputs)


def log_exposures(exposures: np.ndarray) -> np.ndarray:
    return np.log(exposures, out=np.full(len(exposures), LOG_OF_ZERO), where=exposures > 0)


def read_base_scores(batch: Batch, target: Target) -> np.ndarray | None:
    """Gives them in units of the raw score, with the shape (rows,) or (rows, classes); or None if there are none."""
    parts = [_read_offsets(batch.cells(target.offset), target.objective.n_outputs)] if target.offset else []
    if target.exposure:
        parts.append(log_exposures(read_exposures(batch.cells(target.exposure))))
    return sum(parts[1:], parts[0]) if parts else None
