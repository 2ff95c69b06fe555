"""Each coder of features/ as graph nodes: a function from the coder and the columns to its fields' entries."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, quoted
from fieldwise.features.coders import categories, numbers
from fieldwise.features.coders.base import NORMALIZING_POWERS, Coder
from fieldwise.features.coders.crosses import FieldCross
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.coders.side_tables import SideTableCoder
from fieldwise.features.coders.timestamps import TimestampCoder
from fieldwise.features.encoder import Encoder
from fieldwise.interop.onnx_export.cells import Columns, canonical, positions_in, stripped
from fieldwise.interop.onnx_export.entries import ByField, Entries
from fieldwise.interop.onnx_export.graph import Graph, Tensor
from fieldwise.interop.onnx_export.hashing import hashed
from fieldwise.interop.onnx_export.histories import events_before, last_item, recent_items
from fieldwise.interop.onnx_export.times import DAY, months_of, seconds_of, units_of
from fieldwise.interop.onnx_export.words import words_and_pairs_of, words_of
from fieldwise.tables.table import Batch


def _features(
    coder: categories.VocabularyCoder | categories.HashedCoder, columns: Columns, name: str, ids: Tensor
) -> Tensor:
    if isinstance(coder, categories.HashedCoder):
        return hashed(columns, name, canonical(ids), coder.spelling, coder.size)
    return positions_in(ids, coder.vocabulary.texts.to_list(), coder.spelling) + 1


def _categorical(coder: categories.CategoricalCoder | categories.HashedCoder, columns: Columns) -> list[Entries]:
    return [Entries.one_hot(_features(coder, columns, coder.source, columns.ids(coder.source)))]


def _normalized(values: Tensor, kept: Tensor, how: str) -> Tensor:
    counts = kept.to(float).sum(1, keep=True).apply("Max", 1.0)
    return kept.where(values, 0.0) / counts.apply("Pow", NORMALIZING_POWERS[how])


def _positions(padded: Tensor, axis: int) -> Tensor:
    return padded.graph.op("Range", 0, padded.shape()[axis], 1)


def _merged(features: Tensor, values: Tensor, n_features: int) -> Entries:
    """A feature's repeats in a row are added to its first entry, so that they do not pair with each other."""
    rows = _positions(features, 0).with_axis(1)
    keys = (rows * n_features + features).flat()
    _, firsts, groups = features.graph.ops("Unique", 3, keys)
    merged = keys.filled(0.0).apply("ScatterElements", firsts[groups], values.flat(), reduction="add")
    return Entries(features, merged.reshape(features.shape()))


def _multi_valued(coder: categories.MultiValuedCoder, columns: Columns) -> list[Entries]:
    kind, (items, counts) = coder.kind, columns.items(coder.source, coder.kind.separator)
    kept, values = ~stripped(items).equals(""), items.filled(1.0)
    if kind.weights:
        weights, n_weights = columns.items(kind.weights, kind.separator)
        columns.reject(
            kind.weights, ~n_weights.equals(counts), f"must hold one weight for each item of {coder.source!r}."
        )
        values = _resized(columns.parsed(kind.weights, weights), items.shape(start=1))
        columns.reject(kind.weights, kept & values.apply("IsNaN"), "lacks a weight.")
    return [
        _merged(_features(coder, columns, coder.source, items), _normalized(values, kept, kind.normalize), coder.size)
    ]


def _text(coder: categories.TextCoder, columns: Columns) -> list[Entries]:
    terms_of = words_and_pairs_of if coder.kind.word_pairs else words_of
    found, is_held = terms_of(columns, coder.source, coder.vocabulary.texts.to_list())
    return [_merged(found + 1, _normalized(found.filled(1.0), is_held, coder.kind.normalize), coder.size)]


def _resized(values: Tensor, length: Any) -> Tensor:
    """Rows cut, or padded with zeros, to `length`, which has shape (1,)."""
    graph = values.graph
    padded = values.apply("Pad", graph.concat([graph.constant([0, 0, 0]), graph.constant(length)], axis=0))
    return padded.apply("Slice", [0], length, [1])


def _sequence(coder: categories.SequenceCoder, columns: Columns) -> list[Entries]:
    items, _ = columns.items(coder.source, coder.kind.separator)
    present = ~stripped(items).equals("")
    kept = present & (present.to(np.int64).apply("CumSum", 1, reverse=1) < coder.kind.max_length + 1)
    return [Entries(_features(coder.owner, columns, coder.source, items), _normalized(items.filled(1.0), kept, "mean"))]


def _with_log_tails(values: Tensor, linear_range: float) -> Tensor:
    """Unchanged up to `linear_range` in size, and logarithmic beyond it."""
    size = values.apply("Abs")
    tail = ((size - linear_range).apply("Max", 0.0) + 1.0).apply("Log")
    return values.apply("Sign") * (size.apply("Min", linear_range) + tail)


def _numbers(coder: numbers.SampledCoder, columns: Columns) -> Tensor:
    values = columns.numbers(coder.source)
    return values.to(np.float32).to(float) if coder.is_float32 else values


def _numeric(coder: numbers.NumericCoder, columns: Columns) -> list[Entries]:
    values = _numbers(coder, columns)
    missing = values.apply("IsNaN")
    if coder.kind.log:
        values = _with_log_tails(values, 0.0)
    if coder.kind.scale:
        values = _with_log_tails((values - float(coder.center)) / float(coder.scale), numbers.LINEAR_RANGE)
    return [Entries(missing.to(np.int64), missing.where(1.0, values))]


def _bins(values: Tensor, edges: np.ndarray) -> Tensor:
    """As doubles. NaN falls in the first."""
    return (values >= np.append(edges, np.inf)).to(float).sum(1, keep=True)


def _binned(coder: numbers.BinnedCoder, columns: Columns) -> list[Entries]:
    values = _numbers(coder, columns)
    return [Entries.one_hot(values.apply("IsNaN").where(coder.size - 1, _bins(values, coder.edges).to(np.int64)))]


def _vector(coder: numbers.VectorCoder, columns: Columns) -> list[Entries]:
    if isinstance(coder.source, str):
        items, counts = columns.items(coder.source, coder.kind.separator)
        columns.reject(coder.source, (counts > 0) & ~counts.equals(coder.size), f"is not {coder.size} numbers.")
        values = _resized(columns.parsed(coder.source, items), [max(coder.size, 1)])
    else:
        values = columns.graph.concat([columns.numbers(name) for name in coder.sources])
    features = values.filled(np.arange(coder.size) if coder.size else -1)
    return [Entries.where_found(features, values.apply("IsNaN").where(0.0, values))]


def _time_codes(coder: TimestampCoder, part: str, seconds: Tensor) -> Tensor:
    if part == "elapsed":
        return _bins(seconds, coder.edges)
    if part == "hour":
        return seconds // 3600.0 % 24.0
    if part == "weekday":
        return (seconds // DAY + 3.0) % 7.0  # 1970 began on a Thursday
    if part == "month":
        return months_of(seconds // DAY) % 12.0
    days, first = seconds.apply("Clip", *coder.span) // DAY, seconds.graph.constant(coder.span[0] // DAY)
    return months_of(days) - months_of(first) if part == "month_number" else days - first


def _timestamp(coder: TimestampCoder, columns: Columns) -> list[Entries]:
    seconds = seconds_of(coder, columns)
    missing = seconds.apply("IsNaN")
    known, starts = missing.where(0.0, seconds), coder.starts.tolist()
    return [
        Entries.one_hot(missing.where(starts[i + 1] - 1, _time_codes(coder, part, known).to(np.int64) + starts[i]))
        for i, part in enumerate(coder.kind.parts)
    ]


def _by_key(coder: Coder, keys: pl.Series, columns: Columns, n_fields: int) -> list[Entries]:
    """A coder whose entries follow from one id: the graph holds them for every key. Other ids get none."""
    graph, source = columns.graph, coder.sources[0]
    blank = {name: pl.repeat(None, len(keys), eager=True) for name in coder.sources}
    pool = coder.encode(Batch(blank | {source: keys}, np.arange(len(keys)))).flat()
    found = positions_in(columns.ids(source), keys.to_list(), coder.spelling)  # −1 gathers the last length, which is 0
    parts = []
    for field in range(n_fields):
        rows = pool.where(pool.fields == field)
        lengths = graph.constant(np.append(np.diff(rows.offsets), 0))[found]
        steps = graph.op("Range", 0, lengths.apply("ReduceMax", keepdims=0).apply("Max", 1), 1)
        places = (steps < lengths).where(graph.constant(rows.offsets)[found] + steps, -1)
        features, values = (graph.constant(np.pad(array, (0, 1)))[places] for array in (rows.features, rows.values))
        parts.append(Entries(features.to(np.int64), values.to(float)))
    return parts


def _history(coder: HistoryCoder, columns: Columns) -> list[Entries]:
    kind = coder.kind
    sets = _by_key(coder, coder.users.texts, columns, 1) if kind.mode == "all" else []
    if not kind.time:
        return sets
    users, times = (
        positions_in(columns.ids(kind.user), coder.users.texts.to_list(), coder.spelling),
        columns.numbers(kind.time),
    )
    span = events_before(coder, users, times / units_of(times) if coder.has_dates else times)
    if not sets:
        items = recent_items(coder, *span)
        sets = [Entries.where_found(items, _normalized(items.filled(1.0), items > -1, kind.normalize))]
    last = last_item(coder, *span)
    return [*sets, Entries.where_found((last < 0).where(last, last + coder.items.size), last.filled(1.0))]


def _cross(cross: FieldCross, *members: Entries) -> Entries:
    digits = zip(members, cross.firsts, cross.multipliers, strict=True)
    terms = [(member.features - first) * multiplier for member, first, multiplier in digits]
    keys, values = terms[0], members[0].values
    for term, member in zip(terms[1:], members[1:], strict=True):
        keys = (keys.with_axis(2) + term.with_axis(1)).apply("Flatten")
        values = (values.with_axis(2) * member.values.with_axis(1)).apply("Flatten")
    return Entries.where_found(keys.look_up(cross.vocabulary.index.keys.view(np.int64)), values)


_CODERS: dict[type, Callable[[Any, Columns], list[Entries]]] = {
    categories.CategoricalCoder: _categorical,
    categories.HashedCoder: _categorical,
    categories.TextCoder: _text,
    categories.MultiValuedCoder: _multi_valued,
    categories.SequenceCoder: _sequence,
    numbers.NumericCoder: _numeric,
    numbers.BinnedCoder: _binned,
    numbers.VectorCoder: _vector,
    TimestampCoder: _timestamp,
    SideTableCoder: lambda coder, columns: _by_key(coder, coder.keys, columns, len(coder.field_names)),
    HistoryCoder: _history,
}


def _read_as_text(coder: Coder) -> list[str]:
    if isinstance(coder, HistoryCoder):
        return [coder.kind.user]
    are_numbers = isinstance(coder, numbers.SampledCoder) or not isinstance(coder.source, str)
    return [] if are_numbers else coder.sources


def _obstacle(coder: Coder, text_names: set[str]) -> str | None:
    if isinstance(coder, categories.TextCoder) and coder.kind.char_ngrams:
        return "is Text with char_ngrams, and the graph finds only words: leave that option out"
    if isinstance(coder, TimestampCoder) and coder.source in text_names:
        return "is a Timestamp of a column that is also read as text: give it a column of its own"
    return None if type(coder) in _CODERS else f"is of the kind {coder.kind.tag}"


def encode_columns(graph: Graph, encoder: Encoder) -> ByField:
    read = [coder for coder in encoder.coders if coder not in encoder.training_only]
    text_names = {name for coder in read for name in _read_as_text(coder)}
    if refused := [f"{quoted(coder.name)} {why}" for coder in read if (why := _obstacle(coder, text_names))]:
        raise FieldwiseError(f"The model cannot be exported to ONNX. Column {'. Column '.join(refused)}.")
    columns, starts = Columns(graph, encoder.sources, text_names), encoder.starts()
    fields: dict[str, Entries] = {}

    def placed(entries: Entries, owner: Coder | FieldCross) -> Entries:
        # An owner without features has only padding, which must still point at some feature.
        return Entries(entries.features + (starts[owner.name][0] if owner.size else 0), entries.values)

    for coder in read:
        parts = _CODERS[type(coder)](coder, columns)
        fields |= {name: placed(part, coder.owner) for name, part in zip(coder.field_names, parts, strict=True)}
    some = next(iter(fields.values()))
    padding = Entries(some.features.filled(0), some.values.filled(0.0))  # for the columns of training alone
    fields = {name: fields.get(name, padding) for coder in encoder.coders for name in coder.field_names}
    crosses = [placed(_cross(pair, *(fields[name] for name in pair.kind.fields)), pair) for pair in encoder.pairs]
    return ByField([*fields.values(), *crosses])
