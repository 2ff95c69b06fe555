"""What a search hands to the fit."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choice:
    """It holds only plain values, so that a checkpoint can keep it."""

    values: dict[str, Any]  # settings by name
    # The "history" and "best" record of a trial that did all that the first fit would do with these values.
    first_run: dict[str, Any] | None = None
    # How the choice did on held-out rows, if it needs no more validation.
    quality: dict[str, Any] = field(default_factory=dict)
