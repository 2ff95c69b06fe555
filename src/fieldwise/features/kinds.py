"""Column kinds: what a user declares in `columns=`, or in a configuration file."""

from __future__ import annotations

import os
from collections import abc
from dataclasses import KW_ONLY, dataclass, fields
from itertools import pairwise
from math import isfinite
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.limits import MAX_FEATURES, MAX_LIST_LENGTH

TIME_PARTS = ("hour", "weekday", "month", "elapsed", "month_number", "day_number")
Normalization = Literal["mean", "sqrt", "none"]


@dataclass(frozen=True)
class Kind:
    tag: ClassVar[str]  # its name in configuration and model files

    def _need(self, condition: object, option: str, expected: str) -> None:
        if not condition:
            raise FieldwiseError(f"{type(self).__name__}: {option} must be {expected}; got {getattr(self, option)!r}.")

    def _keep_as_tuple(self, option: str) -> Any:
        value = getattr(self, option)
        self._need(isinstance(value, abc.Iterable) and not isinstance(value, str), option, "a list")
        object.__setattr__(self, option, tuple(value))
        return getattr(self, option)

    def __post_init__(self) -> None:
        options = {name: value for name, value in vars(self).items() if value is not None}
        most = {"min_count": MAX_FEATURES, "hash_size": MAX_FEATURES, "n_bins": 10_000, "char_ngrams": 8}
        for name, limit in (most | {"max_length": MAX_LIST_LENGTH}).items():
            value = options.get(name, 1)
            self._need(
                isinstance(value, Integral) and 1 <= int(value) <= limit, name, f"a whole number from 1 to {limit:,}"
            )
        for name in ("separator", "weights", "vocabulary", "format", "user", "item", "time", "where", "key"):
            self._need(isinstance(value := options.get(name, "."), str) and value, name, "text")
        self._need(options.get("normalize", "mean") in ("mean", "sqrt", "none"), "normalize", "mean, sqrt or none")


@dataclass(frozen=True, kw_only=True)
class Categorical(Kind):
    """One feature for each value.

    Values seen fewer than `min_count` times share one feature with those never seen. With `hash_size`,
    values are hashed into that many features and no vocabulary is kept.
    """

    tag = "categorical"
    source: str | None = None
    min_count: int | None = None
    hash_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.hash_size is None or self.min_count is None, "min_count", "unset when hash_size is given")


@dataclass(frozen=True, kw_only=True)
class Numeric(Kind):
    """One feature whose value is the number: centred, scaled and with its tails tamed, unless `scale` is off.

    With `log`, the number is first replaced by sign(x) · log(1 + |x|), which suits counts.
    """

    tag = "numeric"
    source: str | None = None
    log: bool = False
    scale: bool = True


@dataclass(frozen=True, kw_only=True)
class Binned(Kind):
    """One feature for each range of a number: between `edges`, or `n_bins` quantiles. An edge starts its bin."""

    tag = "binned"
    source: str | None = None
    edges: abc.Sequence[float] | None = None
    n_bins: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.edges is not None:
            edges = self._keep_as_tuple("edges")
            are_numbers = all(isinstance(edge, Real) and isfinite(edge) for edge in edges)
            self._need(are_numbers and all(a < b for a, b in pairwise(edges)), "edges", "rising numbers")
            self._need(self.n_bins is None, "n_bins", "unset when edges are given")


@dataclass(frozen=True, kw_only=True)
class MultiValued(Kind):
    """A set of ids: a list column, or text split at `separator`.

    Each item has the value 1, or its entry in the list column `weights`. `normalize` divides the values by
    the number of items ("mean"), by its square root ("sqrt"), or by nothing ("none").
    """

    tag = "multivalued"
    source: str | None = None
    separator: str = "|"
    weights: str | None = None
    normalize: Normalization = "mean"
    min_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Text(Kind):
    """A bag of lower-case words, or of character n-grams from 1 up to `char_ngrams` long."""

    tag = "text"
    source: str | None = None
    char_ngrams: int | None = None
    normalize: Normalization = "sqrt"
    min_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sequence(Kind):
    """Ids in order, oldest first, of which the last `max_length` count.

    `vocabulary` names a Categorical field whose features, and so whose vectors, the sequence shares.
    """

    tag = "sequence"
    source: str | None = None
    separator: str = "|"
    max_length: int = 50
    vocabulary: str | None = None
    min_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Timestamp(Kind):
    """A date or time, as one field for each of `parts`.

    "elapsed" is the time since the first record, in quantile bins; "month_number" and "day_number" count the
    first record's month or day as 1. `format` is a strftime pattern, and `day_first` settles 01/02/2024.
    """

    tag = "timestamp"
    source: str | None = None
    parts: abc.Sequence[str] = TIME_PARTS[:4]
    format: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = self._keep_as_tuple("parts")
        self._need(parts and len(set(parts) & set(TIME_PARTS)) == len(parts), "parts", f"some of {TIME_PARTS}")


@dataclass(frozen=True, kw_only=True)
class Vector(Kind):
    """Numbers that belong together, used as they are: a column of equally long lists, or several columns."""

    tag = "vector"
    source: str | abc.Sequence[str] | None = None
    separator: str = "|"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.source, str | None):
            self._need(self._keep_as_tuple("source"), "source", "at least one column")


@dataclass(frozen=True, init=False)
class Cross(Kind):
    """One feature for each combination of two fields' features. More fields give all their pairs; none, all pairs."""

    tag = "cross"
    fields: tuple[str, ...]
    min_count: int | None = None

    def __init__(self, *fields: str, min_count: int | None = None) -> None:
        object.__setattr__(self, "fields", fields)
        object.__setattr__(self, "min_count", min_count)
        super().__post_init__()
        are_names = all(isinstance(name, str) for name in fields)
        self._need(are_names and len(set(fields)) == len(fields) != 1, "fields", "two or more different names, or none")


@dataclass(frozen=True)
class History(Kind):
    """The set of a user's items and, given a `time` column, the item just before.

    In "earlier" mode a row sees only rows with a strictly earlier time, and of those the last `max_length`
    distinct items. In "all" mode, meant for ratings, it sees all of the user's training items. With `where`,
    only rows in which that column is above zero enter a history.
    """

    tag = "history"
    user: str
    item: str
    time: str | None = None
    _: KW_ONLY
    mode: Literal["earlier", "all"] = "earlier"
    where: str | None = None
    max_length: int = 50
    normalize: Normalization = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.mode in ("earlier", "all"), "mode", "earlier or all")
        self._need(self.time or self.mode == "all", "time", "a column, unless mode is 'all'")


@dataclass(frozen=True)
class SideTable(Kind):
    """A table of users or items, with one row for each `key`, joined to the column `source` (by default `key`).

    Its other columns become fields, inferred or as given in `columns`. The model keeps the encoded table.
    """

    tag = "sidetable"
    data: Any
    key: str
    _: KW_ONLY
    source: str | None = None
    columns: abc.Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Ignore(Kind):
    """Leave the column out."""

    tag = "ignore"


_KINDS = {kind.tag: kind for kind in Kind.__subclasses__()}


def kind_from(declared: Any) -> Kind:
    """A kind, from itself, its tag, or a dict of its tag under "kind" and its options."""
    if isinstance(declared, Kind):
        return declared
    if isinstance(declared, type) and issubclass(declared, Kind):
        declared = declared.tag
    options = dict(declared) if isinstance(declared, abc.Mapping) else {"kind": declared}
    tag = options.pop("kind", None)
    kind: Any = _KINDS.get(str(tag).lower().replace("_", ""))
    if kind is None:
        raise FieldwiseError(f"{quoted(tag)} is not a column kind. Choose from {listed(list(_KINDS))}.")
    try:
        return Cross(*options.pop("fields", ()), **options) if kind is Cross else kind(**options)
    except TypeError as error:
        known = listed([field.name for field in fields(kind)]) or "none"
        raise FieldwiseError(f"{error}. The options of {kind.tag} are {known}.") from None


def kinds_from(columns: abc.Mapping[str, Any] | None) -> dict[str, Kind]:
    if not isinstance(columns, abc.Mapping | None):
        raise FieldwiseError("columns must be a dict from names to kinds, such as {'age': Binned()}.")
    kinds = {}
    for name, declared in (columns or {}).items():
        try:
            kinds[f"x{name}" if isinstance(name, Integral) else name] = kind_from(declared)
        except FieldwiseError as error:
            raise FieldwiseError(f"Column {quoted(name)}: {error}") from None
    return kinds


def kind_as_dict(kind: Kind) -> dict[str, Any]:
    """The inverse of `kind_from`, in plain types. Of a side table's data, only a path is kept."""
    options = {field.name: getattr(kind, field.name) for field in fields(kind)}
    if isinstance(kind, SideTable):
        options["data"] = os.fspath(kind.data) if isinstance(kind.data, str | os.PathLike) else ""
        options["columns"] = {name: kind_as_dict(inner) for name, inner in kinds_from(kind.columns).items()} or None
    if isinstance(kind, Binned) and kind.edges is not None:
        options["edges"] = [float(edge) for edge in kind.edges]
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return {"kind": kind.tag} | {name: value for name, value in plain.items() if value is not None}
