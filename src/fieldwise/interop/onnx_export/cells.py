"""The graph's inputs, read as ids, numbers or lists by the rules of tables/cells.py and tables/lists.py."""

import re
from collections.abc import Collection

import numpy as np

from fieldwise.errors import quoted
from fieldwise.interop.onnx_export.graph import Graph, Tensor
from fieldwise.tables.cells import MISSING_MARKERS
from fieldwise.tables.lists import BRACKETED

_LARGEST = float(np.finfo(np.float32).max)
_MISSING = "(?i)" + "|".join(map(re.escape, MISSING_MARKERS))
_OTHER_SPACE = r"(?:[\t-\r\x85]|[^\PZ ])"  # white space that ONNX neither strips nor splits at
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|NaN"


def _matches(texts: Tensor, pattern: str) -> Tensor:
    return texts.apply("RegexFullMatch", pattern=pattern)


def _split(texts: Tensor, **how: object) -> tuple[Tensor, Tensor]:
    """The parts along a new last axis, padded with at least one "", and their number."""
    parts, counts = texts.graph.ops("StringSplit", 2, texts, **how)
    return texts.graph.concat([parts, texts.filled("").with_axis(-1)], axis=-1), counts


def _first_part(texts: Tensor, **how: object) -> Tensor:
    return _split(texts, **how)[0].apply("Gather", 0, axis=-1)


def stripped(texts: Tensor) -> Tensor:
    return _first_part(texts, maxsplit=0)


def canonical(texts: Tensor) -> Tensor:
    texts = stripped(texts)
    texts = _matches(texts, r"-?\d+\.0+").where(_first_part(texts, delimiter=".", maxsplit=1), texts)
    for pattern, spelling in ((_MISSING, ""), ("(?i)true", "true"), ("(?i)false", "false")):
        texts = _matches(texts, pattern).where(spelling, texts)
    return texts


class Columns:
    """One input for each column: text if any field reads it as text, and otherwise a double."""

    def __init__(self, graph: Graph, names: list[str], text_names: Collection[str]) -> None:
        self.graph, self.text_names = graph, text_names
        self._inputs = {name: graph.input(name, str if name in text_names else float) for name in names}

    def reject(self, name: str, bad: Tensor, problem: str) -> None:
        self.graph.reject(bad, f"A cell of column {quoted(name)} {problem}")

    def _check_spaces(self, name: str, ids: Tensor, inner_too: bool = False) -> None:
        pattern = f"(?s).*{_OTHER_SPACE}.*" if inner_too else f"(?s) *{_OTHER_SPACE}.*|.*{_OTHER_SPACE} *"
        self.reject(name, _matches(ids, pattern), "has a tab, a line end or a special space around an id. Strip it.")

    def ids(self, name: str) -> Tensor:
        """Shape (rows, 1)."""
        self._check_spaces(name, self._inputs[name])
        return canonical(self._inputs[name]).with_axis(1)

    def numbers(self, name: str) -> Tensor:
        """Shape (rows, 1), with NaN where missing."""
        cells = self._inputs[name].with_axis(1)
        return self.parsed(name, cells) if name in self.text_names else self._checked(name, cells)

    def parsed(self, name: str, texts: Tensor) -> Tensor:
        texts = canonical(texts)
        for spelling, number in (("", "NaN"), ("true", "1"), ("false", "0")):
            texts = texts.equals(spelling).where(number, texts)
        readable = _matches(texts, _NUMBER)  # a cast would read "1,5" as 1
        self.reject(name, ~readable, "is not a number.")
        return self._checked(name, readable.where(texts, "NaN").to(float))

    def _checked(self, name: str, numbers: Tensor) -> Tensor:
        self.reject(name, numbers.apply("Abs") > _LARGEST, "is infinite or too large.")
        return numbers

    def items(self, name: str, separator: str) -> tuple[Tensor, Tensor]:
        """The items, of shape (rows, more than the most), padded with ""; and their number, of shape (rows, 1)."""
        texts = canonical(self._inputs[name])
        self.reject(name, _matches(texts, BRACKETED), f"is in brackets. Join its items with {separator!r}.")
        items, counts = _split(texts) if separator == " " else _split(texts, delimiter=separator)
        self._check_spaces(name, items, inner_too=separator == " ")
        return items, texts.equals("").where(0, counts).with_axis(1)
