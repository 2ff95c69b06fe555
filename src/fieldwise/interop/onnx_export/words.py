"""The words of a text, as `TextCoder` finds them, in a graph that can neither search nor rewrite strings.

Each character is looked up as the lower-case characters that it stands for. A word's key is Σ code × multiplier over
its characters, with a multiplier for each place in the word. An accent takes the place of its letter, and a
character's code is the sum of its parts', so that composed and decomposed spellings have one key.
"""

import unicodedata
from functools import cache

import numpy as np
import polars as pl

from fieldwise.features.coders.categories import CJK
from fieldwise.features.vocabulary import keys_of
from fieldwise.interop.onnx_export.cells import Columns, matches
from fieldwise.interop.onnx_export.graph import Tensor
from fieldwise.rows import offsets_of
from fieldwise.tables.cells import MISSING_MARKERS

# The classes of characters. A LONE one is a word by itself, with any VOICING mark that follows it.
_GAP, _LETTER, _LONE, _VOICING = range(4)
_LETTERS = r"[\pL\pM\p{Nd}\p{Nl}\p{Pc}\x{200C}\x{200D}]"  # \w, in the syntax of the runtime
_LONGEST_FOLD = 4  # Only a few ligatures and squared words stand for more characters.
_LAST_CODE_POINT = 0x323AF  # No later one is a letter.
_END = 2**62  # of any axis, for Slice
_PLACES = 256  # A longer word uses the multipliers again.


def _codes(texts: list[str]) -> np.ndarray:
    """Gives 26 random bits for each, so that sums of products stay within 63."""
    return (keys_of(pl.Series(texts, dtype=pl.String)) >> np.uint64(38)).astype(np.int64)


def _parts(character: str) -> str:
    """Whether a sigma is final depends on its neighbours, so both are one."""
    return unicodedata.normalize("NFD", character).replace("ς", "σ")


def _takes_a_place(character: str) -> bool:
    """Accents do not, nor do the vowels and finals of a Korean syllable."""
    return not (unicodedata.category(character).startswith("M") or "\u1161" <= character <= "\u11c2")


def _character_codes(characters: list[str]) -> np.ndarray:
    parts = list(map(_parts, characters))
    sums = np.append(0, np.cumsum(_codes(list("".join(parts)))))
    return np.diff(sums[offsets_of(np.array(list(map(len, parts)), np.int64))])


def _multipliers() -> np.ndarray:
    return _codes([f"place {place}" for place in range(_PLACES)])


def _word_keys(words: list[str]) -> np.ndarray:
    alphabet = sorted(set("".join(words)))
    codes, multipliers = dict(zip(alphabet, _character_codes(alphabet).tolist(), strict=True)), _multipliers().tolist()
    takes_a_place = {character: _takes_a_place(character) for character in alphabet}
    keys = []
    for word in words:
        key = place = 0
        for i, character in enumerate(word):
            place += i > 0 and takes_a_place[character]
            key += codes[character] * multipliers[place % _PLACES]
        keys.append(key % 2**64)
    return np.array(keys, np.uint64).view(np.int64)


@cache
def _folds() -> dict[str, str]:
    """Every character that is or has a letter, with the text that `TextCoder` makes of it."""
    characters = pl.Series([chr(code) for code in range(1, _LAST_CODE_POINT + 1) if not 0xD800 <= code < 0xE000])
    folded = characters.str.normalize("NFKC").str.to_lowercase()
    has_a_letter = folded.str.contains(r"\w")
    return dict(zip(characters.filter(has_a_letter), folded.filter(has_a_letter), strict=True))


def _classes(characters: list[str]) -> np.ndarray:
    texts = pl.Series(characters, dtype=pl.String)
    found = [texts.str.contains(pattern).to_numpy() for pattern in ("[\u3099\u309a]", f"[{CJK}]", r"\w")]
    return np.select(found, [_VOICING, _LONE, _LETTER], _GAP)


def _folded(columns: Columns, name: str, words: list[str]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives the row, class, code and step in place of each folded character, with a gap after each row."""
    graph, alphabet = columns.graph, set(_parts("".join(words)))
    folds = {old: new for old, new in _folds().items() if old != new or alphabet.issuperset(_parts(new))}
    known = sorted(set("".join(folds.values())))
    # Numbers below 3 stand for any other character of that class.
    number_of = {character: 3 + i for i, character in enumerate(known)}
    table = np.full((3 + len(folds), _LONGEST_FOLD + 1), -1, np.int32)
    table[:3, 0] = range(3)
    for line, new in zip(table[3:], folds.values(), strict=True):
        line[: len(new)] = [number_of[character] for character in new[: _LONGEST_FOLD + 1]]

    characters = columns.characters(columns.texts(name))
    listed = characters.look_up(list(folds))
    other = matches(characters, f"[{CJK}]").where(_LONE, matches(characters, _LETTERS).to(np.int64))
    numbers = graph.constant(table)[(listed < 0).where(other, listed + 3)].to(np.int64)
    columns.reject(
        name, numbers.apply("Gather", _LONGEST_FOLD, axis=2) > -1, "has a long ligature. Normalise it to NFKC."
    )
    at = (numbers.flat() > -1).apply("NonZero").flat()
    rows, numbers = at / (numbers.shape()[1] * (_LONGEST_FOLD + 1)), numbers.flat()[at]
    classes = np.append([_GAP, _LETTER, _LONE], _classes(known))
    codes = np.append(_codes(["gap", "letter", "lone"]), _character_codes(known))
    steps = np.array([1, 1, 1, *map(_takes_a_place, known)], np.int64)
    return rows, graph.constant(classes)[numbers], graph.constant(codes)[numbers], graph.constant(steps)[numbers]


def words_of(columns: Columns, name: str, vocabulary: list[str]) -> tuple[Tensor, Tensor]:
    """Gives each word's position in `vocabulary` or −1, in padded rows; and which places hold a word."""
    graph = columns.graph
    positions = {word: position for position, word in enumerate(vocabulary)}
    if (missing := positions.pop("", None)) is not None:
        positions |= {marker: missing for marker in MISSING_MARKERS if marker.isalpha()}
    rows, classes, codes, steps = _folded(columns, name, list(positions))

    before = graph.concat([graph.constant([_GAP]), classes.apply("Slice", [0], [-1])], axis=0)
    goes_on = (classes.equals(_LETTER) & before.equals(_LETTER)) | (classes.equals(_VOICING) & (before > _GAP))
    in_a_word = classes > _GAP
    is_first = in_a_word & ~goes_on
    firsts, word = is_first.apply("NonZero").flat(), (is_first.to(np.int64).apply("CumSum", 0) - 1).apply("Max", 0)
    places = steps.apply("CumSum", 0)
    multipliers = graph.constant(_multipliers())[(places - places[firsts][word]).apply("Mod", _PLACES)]
    keys = firsts.filled(0).apply("ScatterElements", word, in_a_word.where(codes * multipliers, 0), reduction="add")
    known_keys, first_with_key = np.unique(_word_keys(list(positions)), return_index=True)
    found = graph.constant(np.append(np.array(list(positions.values()), np.int64)[first_with_key], -1))
    found = found[keys.look_up(known_keys)]

    # The last row is that which `Columns.characters` adds.
    word_rows = rows[firsts]
    counts = graph.op("Expand", 0, word_rows[[-1]] + 1).apply(
        "ScatterElements", word_rows, firsts.filled(1), reduction="add"
    )
    starts = counts.apply("CumSum", 0, exclusive=1).with_axis(1)
    within = graph.op("Range", 0, counts.apply("ReduceMax", keepdims=0), 1)
    is_held = within < counts.with_axis(1)
    padded = found[is_held.where(starts + within, 0)]
    return padded.apply("Slice", [0], [-1], [0]), is_held.apply("Slice", [0], [-1], [0])


def words_and_pairs_of(columns: Columns, name: str, vocabulary: list[str]) -> tuple[Tensor, Tensor]:
    """As `words_of`, where the vocabulary also has pairs of words with a space between them."""
    graph, positions = columns.graph, {term: position for position, term in enumerate(vocabulary)}
    markers = [marker for marker in MISSING_MARKERS if marker.isalpha() and "" in positions]
    words = sorted({word for term in vocabulary for word in term.split()}.union(markers))
    numbers = {word: number for number, word in enumerate(words)}
    alone = [positions.get("" if word in markers else word, -1) for word in words]
    pairs = {tuple(map(numbers.__getitem__, term.split())): at for term, at in positions.items() if " " in term}
    # Counting from 1, so that a pair with an unknown word, which is −1, has no known pair's key.
    keys = np.array([(first + 1) * (len(words) + 1) + second + 1 for first, second in pairs], np.int64)

    found, is_held = words_of(columns, name, words)
    firsts, seconds = found.apply("Slice", [0], [-1], [1]), found.apply("Slice", [1], [_END], [1])
    pair_numbers = ((firsts + 1) * (len(words) + 1) + seconds + 1).look_up(keys)
    terms = graph.constant([*alone, -1])[found], graph.constant([*pairs.values(), -1])[pair_numbers]
    return graph.concat(terms), graph.concat([is_held, is_held.apply("Slice", [1], [_END], [1])])
