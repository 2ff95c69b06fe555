"""What every reader returns, and the checks that they share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fieldwise.errors import FieldwiseError
from fieldwise.limits import MAX_FACTORS, MAX_FEATURES, MAX_FIELDS, require_memory


@dataclass(frozen=True)
class Parameters:
    model: str  # linear, fm or ffm
    bias: float
    weights: np.ndarray  # (ids,)
    factors: np.ndarray  # (ids, fields or 1, k)
    task: str | None = None  # these two are None where the file does not record them
    is_normalized: bool | None = None


def check_sizes(path: Path, n_ids: int, n_fields: int, n_factors: int) -> None:
    # An imported model gets one more feature and one more field, for those that it does not know.
    for what, count, least, most in (
        ("features", n_ids, 1, MAX_FEATURES - 1),
        ("fields", n_fields, 1, MAX_FIELDS - 1),
        ("factors", n_factors, 0, MAX_FACTORS),
    ):
        if not least <= count <= most:
            raise FieldwiseError(
                f"{path} claims {count:,} {what}, but a model has from {least} to {most:,}. "
                "Check that it is a model file of the tool named by --from."
            )


def check_length(path: Path, expected: int) -> None:
    """A binary file is as long as its header implies, so the header cannot ask for more memory than the file has."""
    if (found := path.stat().st_size) != expected:
        raise FieldwiseError(
            f"{path} has {found:,} bytes, but its header implies {expected:,}. It is cut short or damaged, "
            "or is not from the tool named by --from. Copy or save it again."
        )
    require_memory(2 * expected, f"Importing {path}", "Use a larger machine.")


def without_padding(factors: np.ndarray, n_factors: int) -> np.ndarray:
    """Both C++ tools score with the padding too, so it goes only if it is zero. xLearn's FTRL trains it."""
    return factors if factors[..., n_factors:].any() else factors[..., :n_factors]
