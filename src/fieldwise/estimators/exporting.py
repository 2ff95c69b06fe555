"""The estimators' `export`."""

import os
from pathlib import Path
from typing import Any

from fieldwise.estimators.base import Estimator
from fieldwise.interop.exporting import Format, export
from fieldwise.training.settings import thread_count


class Exports(Estimator):
    def export(
        self, path: str | os.PathLike[str], X: Any = None, y: Any = None, *, format: Format | None = None
    ) -> None:
        """Write a file for other tools. Unless `format` is given, the ending of `path` says which.

        .onnx : the whole model, from raw columns to the prediction.
        .parquet : each feature's weight and vector ("embeddings").
        .libsvm, .libffm : the rows X as the model encodes them. `y` is a column's name or a value for each
        row; by default it is the column that was the target in training.
        """
        export(self._model, Path(path), X, y, format, thread_count(self.n_jobs))
