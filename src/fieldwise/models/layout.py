"""The shape of the training table, by which later tables without names are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fieldwise.errors import FieldwiseError, listed, warn
from fieldwise.features.labelled import Labelled
from fieldwise.tables.frames import Frame
from fieldwise.tables.matrices import SparseMatrix
from fieldwise.tables.sources import Renamed, open_table
from fieldwise.tables.table import Table


@dataclass(frozen=True)
class Layout:
    names: list[str]  # all of its columns, in order
    inputs: list[str]  # those other than the target and the weights
    is_named: bool
    is_sparse: bool = False
    width: int | None = None  # of a sparse matrix
    labels: list[int] | None = None  # of a pandas frame's columns, if they are whole numbers

    @classmethod
    def of(cls, data: Labelled) -> Layout:
        table, not_inputs = data.given, data.not_features
        inputs = [name for name in table.names if name not in not_inputs and not table.is_sparse]
        return cls(table.names, inputs, table.is_named, table.is_sparse, table.width, getattr(table, "labels", None))

    def open(self, data: Any) -> Table:
        """`data` under the training table's names. Columns without names are matched by position."""
        table = open_table(data, self.names)
        if isinstance(table, Frame) and table.labels and self.labels:
            labelled = table.by_labels(self.labels, self.names)
            if set(self.inputs) <= set(labelled.names):
                return labelled
            if table.labels != list(range(len(table.labels))):
                warn(f"The columns have other labels than {listed(self.labels)}, so they are matched by position.")
        if isinstance(table, Frame) and not table.is_named and self.is_sparse:
            table = SparseMatrix(table.to_numpy())
        elif isinstance(table, SparseMatrix) and not self.is_sparse:
            table = table.to_frame(self._names_for(table, table.width))
        if table.is_sparse != self.is_sparse:
            forms = ["a table of columns", "libsvm or libffm text, or a sparse matrix"]
            raise FieldwiseError(
                f"The model was trained on {forms[self.is_sparse]}, but {table.label} is "
                f"{forms[table.is_sparse]}. Give it rows of the same form."
            )
        if isinstance(table, SparseMatrix) and self.width not in (None, table.width):
            warn(f"The matrix has {table.width:,} columns; the model was trained on {self.width:,}.")
        if table.is_sparse or (table.is_named and (self.is_named or table.find(self.inputs[0]))):
            return table
        return Renamed(table, self._names_for(table, len(table.names)))

    def _names_for(self, table: Table, n_columns: int) -> list[str]:
        for names in (self.inputs, self.names):
            if len(names) == n_columns:
                return names
        raise FieldwiseError(
            f"X has {n_columns} features, but fieldwise is expecting {len(self.inputs)} features as input. "
            f"Without names, the columns of {table.label} must be those of training, in the same order."
        )
