"""Everything that fixes a network's shape, in plain values."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # of the model, such as "deepfm"
    n_fields: int
    n_embedded: int  # the first fields, which have vectors: all but the crosses of Wide & Deep
    n_factors: int
    field_aware: bool = False
    n_outputs: int = 1  # with more than two classes, their number
    training_only: Sequence[int] = ()  # the fields whose weights count even in a network without a linear term
    hidden_units: Sequence[int] = ()
    batch_norm: bool = False
    attention: Sequence[Sequence[int]] = ()  # pairs of a sequence's field and its candidate's field
    class_name: str | None = None  # of a user's own module, for messages only

    @property
    def vector_length(self) -> int:
        """An FFM's feature has its vectors for all fields end to end."""
        return self.n_factors * (self.n_fields if self.field_aware else 1)

    @property
    def width(self) -> int:
        """Of a row's field vectors, side by side."""
        return self.n_embedded * self.vector_length
