"""SciPy sparse matrices."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.limits import require_memory
from fieldwise.tables.frames import Frame
from fieldwise.tables.table import BATCH_CELLS, Batch, SparseEntries, Table

_LARGEST = np.finfo(np.float32).max


class SparseMatrix(Table):
    is_sparse, is_named = True, False
    width: int

    def __init__(self, matrix: Any) -> None:
        import scipy.sparse

        if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
            raise FieldwiseError(f"Expected a 2D matrix of real numbers, got {matrix.ndim}D {matrix.dtype}.")
        self.matrix = scipy.sparse.csr_array(matrix)
        self.matrix.check_format()
        self.names = []
        self.n_rows, self.width = matrix.shape

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        self.match(names)
        step = max(BATCH_CELLS * self.n_rows // max(self.matrix.nnz, self.n_rows, 1), 1)
        for start in range(0, self.n_rows, step):
            part = self.matrix[start : start + step].astype(np.float64)
            part.sum_duplicates()
            part.eliminate_zeros()
            if (bad := ~(np.abs(part.data) <= _LARGEST)).any():
                entry = bad.argmax()
                row = start + np.searchsorted(part.indptr, entry, "right") - 1
                raise FieldwiseError(
                    f"row {row}, column {part.indices[entry]}: {part.data[entry]} is not a finite number. "
                    "A matrix cannot hold NaN or inf: leave the entry out."
                )
            entries = SparseEntries(
                part.indptr.astype(np.int64),
                part.indices.astype(np.int64),
                np.zeros(part.nnz, np.uint16),
                part.data.astype(np.float32),
                has_fields=False,
            )
            yield Batch({}, np.arange(start, start + part.shape[0]), sparse=entries)

    def to_frame(self, names: list[str]) -> Frame:
        require_memory(8 * self.n_rows * self.width, "The matrix in dense form", "Pass fewer rows at a time.")
        return Frame(dict(zip(names, self.matrix.toarray().T, strict=True)), self.n_rows, is_named=False)

    def hint(self) -> str:
        return " A sparse matrix has no named columns."
