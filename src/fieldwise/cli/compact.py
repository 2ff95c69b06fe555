"""fieldwise compact."""

from pathlib import Path
from typing import Literal

from fieldwise.cli.options import Output, check_output
from fieldwise.cli.summary import print_saved, size_of
from fieldwise.errors import FieldwiseError
from fieldwise.explain.summary import release_lines
from fieldwise.models.model import Model
from fieldwise.release.compaction import TOLERANCE, compacted


def run(model: Path, /, *, output: Output, bits: Literal[8, 16] | None = None, tolerance: float = TOLERANCE) -> None:
    """Write a small file that scores almost as the model does, and cannot be updated.

    Parameters
    ----------
    model
        A model file. Keep it for updates and explanations.
    output
        The model file to write, which cannot be MODEL.
    bits
        The size of each parameter. By default it is 8 where the tolerance allows.
    tolerance
        How far raw scores may move, as a share of their standard deviation; by default 0.01. With 0 nothing is pruned.
    """
    check_output(output, [model])
    full = Model.load(model)
    if full.compaction:
        raise FieldwiseError(f"{model} is compact already. Give the full model.")
    small = compacted(full, bits, tolerance)
    small.save(output)
    print_saved(release_lines(small), output, f", from {size_of(model)}")
