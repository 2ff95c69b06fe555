"""The file that a model was read from, so that one update cannot silently undo another."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from fieldwise.errors import FieldwiseError
from fieldwise.files import is_same_file
from fieldwise.models import archive


@dataclass(frozen=True)
class Origin:
    path: Path
    checksum: bytes | None

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Origin:
        """Call this before reading the model: a file that is replaced in between then counts as changed."""
        path = Path(path).expanduser().absolute()
        return cls(path, archive.stated_checksum(path))

    def check_unchanged(self, output: Path) -> None:
        """Refuse to write an update over its origin, if another model has been saved there since."""
        if is_same_file(output, self.path) and archive.stated_checksum(self.path) not in (None, self.checksum):
            raise FieldwiseError(
                f"{output} has changed since this update read it, and saving would undo that change. "
                "Update the new model, or save this one under another name."
            )
