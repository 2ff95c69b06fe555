"""A text model file, with errors that name the line."""

from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.limits import require_memory
from fieldwise.tables.text import open_text, read_chunk

_NUMBERS_AT_ONCE = 2**20


class Lines:
    def __init__(self, path: Path, tool: str, openings: tuple[str, ...]) -> None:
        self.path, self.tool, self.texts = path, tool, pl.Series(dtype=pl.String)
        with path.open("rb") as file:
            if not file.read(64).startswith(tuple(opening.encode() for opening in openings)):
                raise FieldwiseError(f"{path} is not a model file of {tool}. Check the path, and --from.")
            file.seek(-1, 2)
            if file.read() != b"\n":
                raise FieldwiseError(f"{path} is cut short: its last line has no end. Copy or save it again.")
        require_memory(3 * path.stat().st_size, f"Importing {path}", "Use a larger machine.")
        with open_text(path, "utf-8") as text:
            while chunk := read_chunk(text, path):
                self.texts.append(pl.Series(chunk[:-1].split("\n")))

    def __len__(self) -> int:
        return len(self.texts)

    def error(self, line: int, expected: str) -> FieldwiseError:
        found = quoted(self.texts[line]) if line < len(self) else "the end of the file"
        return FieldwiseError(
            f"{self.path}, line {line + 1}: expected {expected}, but found {found}. "
            f"The file is damaged or cut short: copy it, or save it from {self.tool}, again."
        )

    def expect_end(self, line: int) -> None:
        if (extra := self.texts[line:].str.strip_chars() != "").any():
            raise self.error(line + extra.arg_true()[0], "the end of the file")

    def n_words(self, line: int) -> int:
        return len(self.texts[line].split()) if line < len(self) else 0

    def numbers(self, start: int, n_lines: int, width: int, label: pl.Expr | None = None) -> np.ndarray:
        """Lines of `width` numbers each. `label` spells the word before them, from a column that counts the lines."""
        if start + n_lines > len(self):
            raise self.error(len(self), f"{start + n_lines - len(self):,} more lines")
        parts, step = [np.empty((0, width), np.float32)], _NUMBERS_AT_ONCE // max(width, 1)
        for first in range(0, n_lines, step):
            count = min(step, n_lines - first)
            words = self.texts.slice(start + first, count).str.extract_all(r"\S+")
            if label is not None:
                labels = pl.DataFrame({"i": np.arange(first, first + count)}).select(label).to_series()
                if len(wrong := words.list.first().ne_missing(labels).arg_true()):
                    raise self.error(start + first + wrong[0], quoted(labels[wrong[0]]))
                words = words.list.slice(1)
            numbers = words.cast(pl.List(pl.Float32), strict=False)
            n_finite = numbers.list.eval(pl.element().is_finite()).list.sum()
            if len(wrong := ((numbers.list.len() != width) | (n_finite != width)).arg_true()):
                raise self.error(start + first + wrong[0], f"{width} finite number{'s' * (width != 1)}")
            parts.append(numbers.explode(empty_as_null=False).to_numpy().reshape(count, width))
        return np.concatenate(parts)
