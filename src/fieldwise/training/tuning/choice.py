"""What a search hands to the fit."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from fieldwise.errors import quoted
from fieldwise.features import kinds
from fieldwise.features.encoder import Encoder
from fieldwise.training.progress import Progress


@dataclass(frozen=True)
class Choice:
    """It holds only plain values, so that a checkpoint can keep it."""

    values: dict[str, Any]  # settings by name
    # The "history" and "best" record of a trial that did all that the first fit would do with these values.
    first_run: dict[str, Any] | None = None
    # How the choice did on held-out rows, if it needs no more validation.
    quality: dict[str, Any] = field(default_factory=dict)
    # Changes to the values that the fit is to try on all rows, in order.
    checks: list[dict[str, Any]] = field(default_factory=list)
    # The fields to add, each as `kind_as_dict` gives it, and those to leave out, each with the reason.
    added: dict[str, dict[str, Any]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def changes_rows(self) -> bool:
        """Says whether the table must be encoded again."""
        return bool(self.added or self.left_out or self.values.get("recency"))


def redeclared(encoder: Encoder, choice: Choice, progress: Progress) -> tuple[dict[str, kinds.Kind], dict[str, str]]:
    """Declares all of the encoder's columns with the changes that were chosen, and says why each unused one is so."""
    columns, reasons = encoder.kinds(), dict(encoder.left_out)
    for name in encoder.crosses.keys() & encoder.inferred:  # A solver's default crosses are made anew.
        del columns[name]
    for name, why in choice.left_out.items():
        progress.detail(f"Leaving out {quoted(name)}: {why}.")
    for coder in encoder.coders:
        is_kept = [name not in choice.left_out for name in coder.field_names]
        if all(is_kept):
            continue
        if any(is_kept):  # Of what is inferred, only a time has several fields.
            columns[coder.name] = replace(coder.kind, parts=list(compress(coder.kind.parts, is_kept)))
        elif coder.source != coder.name:
            del columns[coder.name]
        else:
            columns[coder.name], reasons[coder.name] = kinds.Ignore(), choice.left_out[coder.field_names[-1]]
    return columns | kinds.kinds_from(choice.added), reasons
