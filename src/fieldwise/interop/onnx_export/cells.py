"""The graph's inputs, read as ids, numbers or lists by the rules of tables/cells.py and tables/lists.py."""

import re
from collections.abc import Collection

import numpy as np

from fieldwise.errors import quoted
from fieldwise.interop.onnx_export.graph import Graph, Tensor
from fieldwise.tables.cells import MISSING_MARKERS
from fieldwise.tables.lists import BRACKETED
from fieldwise.tables.spelling import NO_BREAK_SPACE, Spelling

_LARGEST = float(np.finfo(np.float32).max)
_MISSING = "(?i)" + "|".join(map(re.escape, MISSING_MARKERS))
_OTHER_SPACE = r"(?:[\t-\r\x85]|[^\PZ ])"  # white space that ONNX neither strips nor splits at
_MOST_SPACES = 4  # no-break ones in an id; each takes a step in the graph
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|NaN"


def matches(texts: Tensor, pattern: str) -> Tensor:
    return texts.apply("RegexFullMatch", pattern=pattern)


def _split(texts: Tensor, **how: object) -> tuple[Tensor, Tensor]:
    """The parts along a new last axis, padded with at least one "", and their number."""
    parts, counts = texts.graph.ops("StringSplit", 2, texts, **how)
    return texts.graph.concat([parts, texts.filled("").with_axis(-1)], axis=-1), counts


def _first_part(texts: Tensor, **how: object) -> Tensor:
    return _split(texts, **how)[0].apply("Gather", 0, axis=-1)


def stripped(texts: Tensor) -> Tensor:
    return _first_part(texts, maxsplit=0)


def canonical(texts: Tensor, words: Collection[str] = ()) -> Tensor:
    """`words` are the missing markers that stay as they are."""
    texts = given = stripped(texts)
    texts = matches(texts, r"-?\d+\.0+").where(_first_part(texts, delimiter=".", maxsplit=1), texts)
    for pattern, spelling in ((_MISSING, ""), ("(?i)true", "true"), ("(?i)false", "false")):
        texts = matches(texts, pattern).where(spelling, texts)
    return matches(given, "|".join(map(re.escape, words))).where(given, texts) if words else texts


def _with_plain_spaces(texts: Tensor) -> Tensor:
    parts, counts = _split(texts, delimiter=NO_BREAK_SPACE, maxsplit=_MOST_SPACES)
    last, texts = parts.shape(start=-1)[0] - 1, parts.apply("Gather", 0, axis=-1)
    for i in range(1, _MOST_SPACES + 1):
        part = parts.apply("Gather", last.apply("Min", i), axis=-1)
        texts = (counts > i).where(texts.apply("StringConcat", " ").apply("StringConcat", part), texts)
    return texts


def positions_in(ids: Tensor, values: list[str], spelling: Spelling) -> Tensor:
    """Each id's position among `values`, or −1. A graph cannot respell a text, so it holds the common spellings."""
    variants = {text: position for position, value in enumerate(values) for text in sorted(spelling.variants(value))}
    ids = canonical(ids, spelling.words)
    if spelling.version > 1 and any(" " in value for value in values):
        ids = _with_plain_spaces(ids)
    found = ids.look_up([*values, *variants])
    if not variants:
        return found
    positions = ids.graph.constant(np.array(list(variants.values())))
    return (found < len(values)).where(found, positions[(found - len(values)).apply("Max", 0)])


class Columns:
    """One input for each column: text if any field reads it as text, and otherwise a double."""

    def __init__(self, graph: Graph, names: list[str], text_names: Collection[str]) -> None:
        self.graph, self.text_names = graph, text_names
        self._inputs = {name: graph.input(name, str if name in text_names else float) for name in names}

    def reject(self, name: str, bad: Tensor, problem: str) -> None:
        self.graph.reject(bad, f"A cell of column {quoted(name)} {problem}")

    def _check_spaces(self, name: str, ids: Tensor, inner_too: bool = False) -> None:
        pattern = f"(?s).*{_OTHER_SPACE}.*" if inner_too else f"(?s) *{_OTHER_SPACE}.*|.*{_OTHER_SPACE} *"
        self.reject(name, matches(ids, pattern), "has a tab, a line end or a special space around an id. Strip it.")

    def ids(self, name: str) -> Tensor:
        """Shape (rows, 1), as they were given."""
        self._check_spaces(name, self._inputs[name])
        return self._inputs[name].with_axis(1)

    def texts(self, name: str) -> Tensor:
        """Shape (rows,), with "" for what is missing."""
        cells, spaces = self._inputs[name], r"[\s\v\x85\pZ]*"
        is_missing = matches(cells, f"{spaces}({_MISSING}){spaces}")
        is_whole = matches(cells, rf"{spaces}-?\d+\.0+{spaces}")
        return is_missing.where("", is_whole.where(_first_part(cells, delimiter=".", maxsplit=1), cells))

    def characters(self, texts: Tensor) -> Tensor:
        """Each text's characters, padded with at least one "". A last row of one letter keeps them from being none."""
        texts = self.graph.concat([texts, self.graph.constant("a").reshape([1])], axis=0)
        characters = self.graph.runtime_op("Tokenizer", texts, mark=0, mincharnum=1, pad_value="", separators=[""])
        return self.graph.concat([characters, texts.filled("").with_axis(1)])

    def numbers(self, name: str) -> Tensor:
        """Shape (rows, 1), with NaN where missing."""
        cells = self._inputs[name].with_axis(1)
        return self.parsed(name, cells) if name in self.text_names else self._checked(name, cells)

    def parsed(self, name: str, texts: Tensor) -> Tensor:
        texts = canonical(texts)
        for spelling, number in (("", "NaN"), ("true", "1"), ("false", "0")):
            texts = texts.equals(spelling).where(number, texts)
        readable = matches(texts, _NUMBER)  # a cast would read "1,5" as 1
        self.reject(name, ~readable, "is not a number.")
        return self._checked(name, readable.where(texts, "NaN").to(float))

    def _checked(self, name: str, numbers: Tensor) -> Tensor:
        self.reject(name, numbers.apply("Abs") > _LARGEST, "is infinite or too large.")
        return numbers

    def items(self, name: str, separator: str) -> tuple[Tensor, Tensor]:
        """The items, of shape (rows, more than the most), padded with ""; and their number, of shape (rows, 1)."""
        texts = canonical(self._inputs[name])
        self.reject(name, matches(texts, BRACKETED), f"is in brackets. Join its items with {separator!r}.")
        items, counts = _split(texts) if separator == " " else _split(texts, delimiter=separator)
        self._check_spaces(name, items, inner_too=separator == " ")
        return items, texts.equals("").where(0, counts).with_axis(1)
