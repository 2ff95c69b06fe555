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
from fieldwise.limits import MAX_CROSS_ORDER, MAX_FEATURES, MAX_LIST_LENGTH

TIME_PARTS = ("hour", "weekday", "month", "elapsed", "month_number", "day_number")
Normalization = Literal["mean", "sqrt", "none"]
# The largest value of each whole-number option. Those for bins and n-grams are far past any use, and catch mistakes.
_LARGEST = {
    "min_count": MAX_FEATURES,
    "hash_size": MAX_FEATURES,
    "n_bins": 10_000,
    "char_ngrams": 8,
    "max_length": MAX_LIST_LENGTH,
}


@dataclass(frozen=True)
class Kind:
    """The base of the column kinds, which checks the options that several of them have."""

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
        for name, limit in _LARGEST.items():
            value = options.get(name, 1)
            is_in_range = isinstance(value, Integral) and 1 <= int(value) <= limit
            self._need(is_in_range, name, f"a whole number from 1 to {limit:,}")
        for name in ("separator", "weights", "vocabulary", "format", "user", "item", "time", "where", "key"):
            if name in options:
                self._need(isinstance(options[name], str) and options[name], name, "text")
        self._need(options.get("normalize", "mean") in ("mean", "sqrt", "none"), "normalize", "mean, sqrt or none")


@dataclass(frozen=True, kw_only=True)
class Categorical(Kind):
    """One feature for each value: one-hot encoding.

    Parameters
    ----------
    source : str, optional
        The column to read. By default, the one named like the field.
    min_count : int, optional
        Values seen fewer times share one feature with those never seen. By default 2, or 1 where fewer than 20
        values were seen just once.
    hash_size : int, optional
        Hash the values into this many features, and keep no vocabulary. Not with `min_count`.
    training_only : bool, default=False
        For a column that biases the target and is unknown at prediction, such as the position in which an ad was
        shown. Each value gets a weight and no vector, and predictions do not read the column.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"shop": [7, 12]}
    >>> columns = {"shop": fw.Categorical()}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows)["feature"].to_list()
    ['shop=7', 'shop=12']
    """

    tag = "categorical"
    source: str | None = None
    min_count: int | None = None
    hash_size: int | None = None
    training_only: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(isinstance(self.training_only, bool), "training_only", "true or false")
        self._need(self.hash_size is None or self.min_count is None, "min_count", "unset when hash_size is given")


@dataclass(frozen=True, kw_only=True)
class Numeric(Kind):
    """One feature whose value is the number, and one that marks a missing number.

    Parameters
    ----------
    source : str, optional
        The column to read. By default, the one named like the field.
    log : bool, default=False
        First replace x by sign(x) · log(1 + |x|), which suits counts.
    scale : bool, default=True
        Subtract the median, divide by the interquartile range / 1.349, and grow logarithmically beyond ±3.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"price": [2.5, None]}
    >>> columns = {"price": fw.Numeric(scale=False)}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows).select("feature", "value").rows()
    [('price', 2.5), ('price=<missing>', 1.0)]
    """

    tag = "numeric"
    source: str | None = None
    log: bool = False
    scale: bool = True


@dataclass(frozen=True, kw_only=True)
class Binned(Kind):
    """One feature for each range of a number.

    Parameters
    ----------
    source : str, optional
        The column to read. By default, the one named like the field.
    edges : sequence of float, optional
        Rising numbers, each of which starts a bin. By default, quantiles.
    n_bins : int, optional
        The number of quantile bins. By default the cube root of the number of rows, and at most 64.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"age": [18, 70]}
    >>> columns = {"age": fw.Binned(edges=[18, 65])}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows)["feature"].to_list()
    ['age=[18, 65)', 'age=[65, inf)']
    """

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
    """A set of ids: a list column, or text split at a separator.

    Parameters
    ----------
    source : str, optional
        The column to read. By default, the one named like the field.
    separator : str, default="|"
        What stands between the items of a text. " " is any run of white space.
    weights : str, optional
        A second list column, with the value of each item. By default every item has the value 1.
    normalize : {"mean", "sqrt", "none"}, default="mean"
        Divide the values by the row's number of items, by its square root, or by nothing.
    min_count : int, optional
        Items seen fewer times share one feature with those never seen. By default 2, or 1 where fewer than 20
        items were seen just once.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"tags": ["wool|red", "wool"]}
    >>> columns = {"tags": fw.MultiValued()}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows).select("feature", "value").rows()
    [('tags=wool', 0.5), ('tags=red', 0.5), ('tags=wool', 1.0)]
    """

    tag = "multivalued"
    source: str | None = None
    separator: str = "|"
    weights: str | None = None
    normalize: Normalization = "mean"
    min_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Text(Kind):
    """A bag of lower-case words, or of character n-grams.

    Parameters
    ----------
    source : str, optional
        The column to read. By default, the one named like the field.
    char_ngrams : int, optional
        In place of words, take every run of 1 up to this many characters within a word. At most 8.
    normalize : {"mean", "sqrt", "none"}, default="sqrt"
        Divide the values by the row's number of terms, by its square root, or by nothing.
    min_count : int, optional
        Terms seen fewer times share one feature with those never seen. By default 2, or 1 where fewer than
        100,000 terms were seen just once.
    word_pairs : bool, default=False
        Also take each two words that follow each other. Not with `char_ngrams`.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"title": ["Red hat!", "HAT"]}
    >>> columns = {"title": fw.Text()}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows)["feature"].to_list()
    ['title=hat', 'title=red', 'title=hat']
    """

    tag = "text"
    source: str | None = None
    char_ngrams: int | None = None
    normalize: Normalization = "sqrt"
    min_count: int | None = None
    word_pairs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(
            self.word_pairs is False or (self.word_pairs is True and not self.char_ngrams),
            "word_pairs",
            "true or false, and false with char_ngrams",
        )


@dataclass(frozen=True, kw_only=True)
class Sequence(Kind):
    """Ids in order, oldest first. Networks attend over them; other models take their mean.

    Parameters
    ----------
    source : str, optional
        The column to read. By default, the one named like the field.
    separator : str, default="|"
        What stands between the items of a text. " " is any run of white space.
    max_length : int, default=50
        How many of the last items count.
    vocabulary : str, optional
        A `Categorical` field whose features, and so whose vectors, the sequence shares.
    min_count : int, optional
        Items seen fewer times share one feature with those never seen. By default 2, or 1 where fewer than 20
        items were seen just once.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"viewed": ["hat|boots|scarf", "hat"]}
    >>> columns = {"viewed": fw.Sequence(max_length=2)}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows)["feature"].to_list()
    ['viewed=boots', 'viewed=scarf', 'viewed=hat']
    """

    tag = "sequence"
    source: str | None = None
    separator: str = "|"
    max_length: int = 50
    vocabulary: str | None = None
    min_count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Timestamp(Kind):
    """A date or time, as one field for each of its parts.

    Parameters
    ----------
    source : str, optional
        The column to read. By default, the one named like the field.
    parts : sequence of str, default=("hour", "weekday", "month", "elapsed")
        "elapsed" is the time since the first record, in quantile bins. There are also "month_number" and
        "day_number", which count the first record's month or day as 1.
    format : str, optional
        A strftime pattern. By default the common spellings are recognised.
    day_first : bool, optional
        Whether 01/02/2024 is in February. By default, what the other dates of the column show.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"at": ["2024-03-15 09:30", "2024-03-16 21:00"]}
    >>> columns = {"at": fw.Timestamp(parts=["hour", "weekday"])}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows)["feature"].to_list()
    ['at.hour=9', 'at.weekday=Fri', 'at.hour=21', 'at.weekday=Sat']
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
    """Numbers that belong together, such as an embedding, used as they are in one field.

    Parameters
    ----------
    source : str or sequence of str, optional
        A column of equally long lists, or one column for each component. By default, the one named like the field.
    separator : str, default="|"
        What stands between the items of a text. " " is any run of white space.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"taste": [[0.5, 0.0], [1.0, -2.0]]}
    >>> columns = {"taste": fw.Vector()}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows).select("feature", "value").rows()
    [('taste[0]', 0.5), ('taste[0]', 1.0), ('taste[1]', -2.0)]
    """

    tag = "vector"
    source: str | abc.Sequence[str] | None = None
    separator: str = "|"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.source, str | None):
            self._need(self._keep_as_tuple("source"), "source", "at least one column")


@dataclass(frozen=True, init=False)
class Cross(Kind):
    """One feature for each combination of the features of two, three or four fields.

    Parameters
    ----------
    *fields : str
        The fields to cross. More than `order` give a cross of each `order` of them, and none stands for all fields.
    order : {2, 3, 4}, default=2
        How many fields each cross joins. `Cross("a", "b", "c")` is three pairs, and with `order=3` one triple.
    min_count : int, optional
        Combinations seen fewer times make no entry. By default 2, or 1 where fewer than 20 were seen just once.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"city": ["Oslo", "Lima"], "item": ["hat", "hat"]}
    >>> columns = {"both": fw.Cross("city", "item")}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows).filter(field="both")["feature"].to_list()
    ['city=Oslo × item=hat', 'city=Lima × item=hat']
    """

    tag = "cross"
    fields: tuple[str, ...]
    min_count: int | None = None
    order: int = 2

    def __init__(self, *fields: str, order: int = 2, min_count: int | None = None) -> None:
        object.__setattr__(self, "order", order)
        object.__setattr__(self, "fields", fields)
        object.__setattr__(self, "min_count", min_count)
        super().__post_init__()
        are_names = all(isinstance(name, str) for name in fields)
        self._need(are_names and len(set(fields)) == len(fields) != 1, "fields", "two or more different names, or none")
        self._need(isinstance(order, Integral) and 2 <= order <= MAX_CROSS_ORDER, "order", "2, 3 or 4")
        self._need(not fields or len(fields) >= order, "order", "at most the number of fields")


@dataclass(frozen=True)
class History(Kind):
    """The set of a user's items and, given a time, the item just before. The model keeps the training events.

    Parameters
    ----------
    user : str
        The column of users.
    item : str
        The column of items.
    time : str, optional
        The column of dates or numbers that orders the rows. Needed unless `mode` is "all".
    mode : {"earlier", "all"}, default="earlier"
        Whether a row sees only rows with a strictly earlier time, or, as suits ratings, all of its user's
        training items.
    where : str, optional
        Only rows in which this column is above zero enter a history.
    max_length : int, default=50
        How many of the last distinct items count, in "earlier" mode.
    normalize : {"mean", "sqrt", "none"}, default="mean"
        Divide the values by the row's number of items, by its square root, or by nothing.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"user": ["A", "A"], "item": ["hat", "boots"], "day": [1, 2]}
    >>> columns = {"past": fw.History("user", "item", "day")}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows).filter(field="past").select("row", "feature").rows()
    [(1, 'past=hat')]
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
    """A table of users or items, joined by key. Its other columns become fields, and the model keeps them.

    Parameters
    ----------
    data : frame, dict of columns or path
        The table, with one row for each key.
    key : str
        Its column of keys.
    source : str, optional
        The column of the main table that holds the keys. By default `key`.
    columns : dict of str to kind, optional
        The kinds of its columns. Those not given are inferred.

    Examples
    --------
    >>> import fieldwise as fw
    >>> items = {"item": ["boots", "hat"], "brand": ["South", "North"]}
    >>> rows = {"item": ["hat", "boots"]}
    >>> columns = {"about": fw.SideTable(items, key="item")}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.encode(rows).filter(field="about.brand")["feature"].to_list()
    ['about.brand=North', 'about.brand=South']
    """

    tag = "sidetable"
    data: Any
    key: str
    _: KW_ONLY
    source: str | None = None
    columns: abc.Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Ignore(Kind):
    """Leave the column out.

    Examples
    --------
    >>> import fieldwise as fw
    >>> rows = {"city": ["Oslo", "Lima"], "note": ["", "check"]}
    >>> columns = {"note": fw.Ignore()}
    >>> model = fw.FMRegressor(columns=columns).fit(rows, [1.0, 2.0])
    >>> model.field_names_
    ['city']
    """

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
