"""The estimators' `export`."""

import os
from pathlib import Path
from typing import Any

from fieldwise.estimators.base import Estimator
from fieldwise.files import check_not_an_input
from fieldwise.forks import watched_after_fork
from fieldwise.interop.exporting import Format, export
from fieldwise.limits import thread_count


class Exports(Estimator):
    @watched_after_fork
    def export(
        self, path: str | os.PathLike[str], X: Any = None, y: Any = None, *, format: Format | None = None
    ) -> None:
        """Write a file for other tools.

        Parameters
        ----------
        path : str or path
            The file to write. A .onnx file has the whole model, from raw columns to the prediction. A .parquet file
            has each feature's weight and vector. A .libsvm or .libffm file has the rows X as the model encodes them.
        X : frame, matrix, path, list of paths or Files, default=None
            For libsvm and libffm text: the rows to encode.
        y : str or array-like of shape (rows,), default=None
            The target: a column's name, or a value for each row. By default it is the column of training.
        format : {"onnx", "embeddings", "libsvm", "libffm"}, default=None
            What to write. By default the ending of `path` decides.
        """
        check_not_an_input(path, [*self._inputs, *([self._origin.path] if self._origin else [])])
        export(self._model, Path(path), X, y, format, thread_count(self.n_jobs))
