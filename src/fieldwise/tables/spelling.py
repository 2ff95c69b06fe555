"""The identity of a value: the one text that stands for it, whichever frame, file or dict it came in.

`Cells.texts` writes any cell as text, and a `Spelling` then gives all the ways of writing one value the same text.
"""

from __future__ import annotations

import ast
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import isfinite
from typing import Any

import numpy as np
import polars as pl

from fieldwise.tables.cells import BOOLEANS, MISSING_MARKERS, canonical, text_of_bytes

SPACES = " \t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
NO_BREAK_SPACE = "\xa0"
_FEW_TEXTS = 500  # Python spells these in the time that Polars takes to start.
_RESPELLED = dict.fromkeys(MISSING_MARKERS, "") | {word: word for word in BOOLEANS}
_WHOLE = re.compile(r"(-?\d+)\.0+")
# Missing markers that are also values: Namibia, sodium, two airports, and none of something.
_CODES, _NONES = ("NA", "Na", "na", "NAN", "NAT"), ("None", "none", "NONE")
_DECIMAL, _PADDED = r"^-?[0-9]+\.[0-9]+$", r"^(-?[0-9]+\.[0-9]*[1-9])0+$"

# The forms in which programs differ. Each pattern means the same to Python and to Polars.
_EXPONENT = r"-?[1-9](?:\.[0-9]{1,17}[eE][-+]?|[eE][-+])[0-9]{1,3}"  # never a hexadecimal id such as 1e5
_LONG_FRACTION = r"-?[0-9]+\.[0-9]{9,}"
_TIME = r"(?:([0-9]{4}-[0-9]{2}-[0-9]{2})[ T])?([0-9]{2}:[0-9]{2})(:[0-9]{2})?(\.[0-9]+)?(Z| UTC|[-+][0-9:]{2,5})?"
_BYTES = r"b'(?:[ -&(-\[\]-~]|\\[\\'tnr]|\\x[0-9a-f]{2})*'|b\"(?:[ !#-\[\]-~]|\\[\\tnr]|\\x[0-9a-f]{2})*\""
_ANY_FORM = f"^(?:{_EXPONENT}|{_LONG_FRACTION}|{_TIME}|{_BYTES}|-0)$"
RESPELLED_FORMS = f"{_EXPONENT}|[0-9-]{{10}}[ T]{_TIME}|{_BYTES}|-0"  # those that mostly change
_has_a_form = re.compile(_ANY_FORM).fullmatch


def _number(text: str) -> str:
    """Writes a float without an exponent. One that was widened from float32 gets back the digits that it had."""
    number = float(text)
    if not isfinite(number) or not (re.fullmatch(_EXPONENT, text) or text in ("-0", repr(number))):
        return text
    if number.is_integer():
        return str(int(number))
    narrow = np.float32(number)
    return np.format_float_positional(narrow if float(narrow) == number else number)


def _time(found: re.Match[str]) -> str:
    """Writes a time in UTC, without the zeros after its seconds. Midnight is the date alone."""
    day, clock, seconds, fraction, zone = (part or "" for part in found.groups())
    fraction = fraction.rstrip("0").rstrip(".")
    if not day:
        return clock + seconds + fraction if seconds and not zone else found[0]
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(f"{day} {clock}{seconds}{'Z' if zone in ('', ' UTC') else zone}").astimezone(UTC)
        return (time.replace(tzinfo=None).isoformat(" ") + fraction).removesuffix(" 00:00:00")
    return found[0]


def _are_amounts(decimals: pl.Series) -> bool:
    """A program pads every amount to one width, or none. Only versions have both 4.9 and 4.10."""
    widths = decimals.str.extract(r"\.(.*)").str.len_bytes()
    is_padded = decimals.str.ends_with("0").any() and widths.n_unique() == 1
    return is_padded or decimals.str.contains(r"^-|\.0").any()


@dataclass(frozen=True)
class Spelling:
    """The rule by which one column's texts are compared. A model file holds it.

    Version 1 drops outer spaces and the zeros of 7.0, lowers booleans, and writes what is missing as "". Version 2 also
    composes accents (NFC), takes a no-break space for a space, and has one form for floats, for times and for bytes.
    """

    version: int = 2
    words: tuple[str, ...] = ()  # missing markers that are values in this column
    trims_zeros: bool = False  # whether 1.50 is 1.5, as an amount is and a version is not

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Spelling:
        if state["version"] not in (1, 2):
            raise ValueError(f"its values are spelled by the unknown rule {state['version']!r}")
        return cls(state["version"], tuple(map(str, state["words"])), bool(state["trims_zeros"]))

    def state(self) -> dict[str, Any]:
        return {"version": self.version, "words": list(self.words), "trims_zeros": self.trims_zeros}

    def of(self, text: str) -> str:
        """Spells one text."""
        text = text.strip(SPACES)
        if text not in self.words:
            text = whole[1] if (whole := _WHOLE.fullmatch(text)) else _RESPELLED.get(text.lower(), text)
        if self.version == 1:
            return text
        text = unicodedata.normalize("NFC", text).replace(NO_BREAK_SPACE, " ")
        text = re.sub(_PADDED, r"\1", text) if self.trims_zeros else text
        return self._in_one_form(text) if _has_a_form(text) else text

    def of_all(self, texts: pl.Series) -> pl.Series:
        """Spells a column, as `of` would each text."""
        if len(texts) <= _FEW_TEXTS:
            return pl.Series(texts.name, [self.of(text or "") for text in texts.to_list()], pl.String)
        spelled = canonical(texts)
        if self.words:
            stripped = texts.str.strip_chars()
            spelled = stripped.zip_with(stripped.is_in(self.words).fill_null(False), spelled)
        if self.version == 1:
            return spelled
        spelled = spelled.str.normalize("NFC").str.replace_all(NO_BREAK_SPACE, " ", literal=True)
        spelled = spelled.str.replace(_PADDED, "${1}") if self.trims_zeros else spelled
        odd = spelled.filter(spelled.str.contains(_ANY_FORM)).unique()
        return spelled.replace(odd, [self._in_one_form(text) for text in odd]) if len(odd) else spelled

    def _in_one_form(self, text: str) -> str:
        if text.startswith("b"):  # as Python prints bytes
            return self.of(text_of_bytes(ast.literal_eval(text)))
        return _time(found) if (found := re.fullmatch(_TIME, text)) else _number(text)

    def variants(self, value: str) -> set[str]:
        """Gives the other ways in which Python, pandas, Polars and Java write a value that this has spelled."""
        found = {unicodedata.normalize("NFD", value)}
        if re.fullmatch(r"-?[0-9]+\.[0-9]+|-?[0-9]+0{7}|-?[0-9]{17,38}|0", value):
            number = float(value)
            digits, exponent = np.format_float_scientific(number, trim="0").split("e")
            short = digits.removesuffix(".0")
            found |= {f"{short}e{exponent}", f"{short}e{int(exponent):+}", f"{digits}E{int(exponent)}", "-0"}
            found |= {repr(float(np.float32(number))), *(value + "0" * n for n in range(1, 6))}
        elif time := re.fullmatch(r"([0-9-]{10})(?: ([0-9:]{8})\.?([0-9]*))?", value):
            day, clock, fraction = time[1], time[2] or "00:00:00", time[3] or ""
            ends = [f".{fraction.ljust(n, '0')}".rstrip(".") for n in (0, 3, 6, 9)]
            found |= {day + gap + clock + end + zone for gap in " T" for end in ends for zone in ("", "Z", "+00:00")}
        return {text for text in found - {value} if self.of(text) == value}

    def suited_to(self, values: pl.Series, are_numbers: bool = False) -> Spelling:
        """Settles what a column leaves open, from its distinct values as `UNSETTLED` spells them.

        `are_numbers` says that the column had a type of floats or decimals.
        """
        decimals = values.filter(values.str.contains(_DECIMAL))
        trims_zeros = len(decimals) > 0 and bool(are_numbers or _are_amounts(decimals))
        return replace(self, words=_real_words(values), trims_zeros=trims_zeros)


def _real_words(values: pl.Series) -> tuple[str, ...]:
    """The markers that look like the column's values, if it has another way to say that one is missing."""
    is_marker = values.is_in([*_CODES, *_NONES, ""])
    markers = set(values.filter(is_marker))
    if len(markers) < 2 or not len(others := values.filter(~is_marker)):
        return ()

    def fits(marker: str) -> bool:
        letters = "[A-Z]{1,4}" if marker.isupper() else "[a-z]{1,3}" if marker.islower() else "[A-Z][a-z]?"
        pattern = r"\p{L}" if marker in _NONES else f"^{letters}$"
        return int(others.str.contains(pattern).sum()) > len(others) / 2

    real = tuple(marker for marker in (*_CODES, *_NONES) if marker in markers and fits(marker))
    return real if len(real) < len(markers) else tuple(marker for marker in real if marker in _NONES)[:1]


CURRENT = Spelling()
FIRST = Spelling(version=1)
UNSETTLED = Spelling(words=(*_CODES, *_NONES))  # for a first pass: it merges nothing that the column may keep apart
