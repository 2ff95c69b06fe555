"""A sparse matrix of users by items, read as a table with a row for each of its entries."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.tables.frames import Frame
from fieldwise.tables.sources import Files, is_sparse_matrix


class InteractionMatrix(Frame):
    """The numbers of rows are the users' ids, and those of columns the items'. Each entry is a weight."""

    label = "the matrix"

    def __init__(self, matrix: Any, user: str, item: str) -> None:
        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
            raise FieldwiseError(f"Expected a 2D matrix of real numbers, got {matrix.ndim}D {matrix.dtype}.")
        matrix = matrix.tocsr(copy=True).astype(np.float64, copy=False)
        matrix.check_format()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        entries = matrix.tocoo()
        if (bad := ~(np.isfinite(entries.data) & (entries.data > 0))).any():
            at = bad.argmax()
            raise FieldwiseError(
                f"row {entries.row[at]}, column {entries.col[at]}: {entries.data[at]} is no count or weight. "
                "A matrix of users by items needs finite numbers of 0 or more."
            )
        super().__init__({user: entries.row, item: entries.col}, entries.nnz)
        self.weights = entries.data


def _saved_matrix(data: Any) -> Path | None:
    """Gives the path, if `data` names one file that `scipy.sparse.save_npz` wrote."""
    paths = data.paths if isinstance(data, Files) else data
    path = paths[0] if isinstance(paths, list | tuple) and len(paths) == 1 else paths
    return Path(path).expanduser() if isinstance(path, str | os.PathLike) and Path(path).suffix == ".npz" else None


def as_pairs(data: Any, user: str, item: str) -> Any:
    """Opens `data` if it is a matrix or the file of one. Anything else is left as it is."""
    if path := _saved_matrix(data):
        import scipy.sparse

        try:
            data = scipy.sparse.load_npz(path)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise FieldwiseError(f"Cannot read {path}, which should be from scipy.sparse.save_npz: {error}") from None
    return InteractionMatrix(data, user, item) if is_sparse_matrix(data) else data


def ranking_rows(data: Any, settings: Mapping[str, Any]) -> Any:
    """Opens a matrix as pairs for a ranker. To any other model, it is rows that are already encoded."""
    return as_pairs(data, settings["user"], settings["item"]) if settings["task"] == "ranking" else data


def implied_ids(data: Any, settings: Mapping[str, Any]) -> dict[str, str]:
    """Names a ranker's id columns where the settings do not and a matrix cannot."""
    if settings.get("task") != "ranking" or not (is_sparse_matrix(data) or _saved_matrix(data)):
        return {}
    return {role: settings.get(role) or role for role in ("user", "item")}
