"""The inputs of a model of libsvm text, libffm text or a sparse matrix: padded ids, values and fields."""

import numpy as np

from fieldwise.features.coders.foreign import ForeignCoder
from fieldwise.features.coders.sparse import ID_BITS, SparseCoder
from fieldwise.features.records.sparse import needs_fields
from fieldwise.interop.onnx_export.entries import Entries, WithFields
from fieldwise.interop.onnx_export.graph import Graph

_SHAPE = ("rows", "entries")


def encode_sparse(graph: Graph, coder: SparseCoder) -> WithFields:
    ids, values = graph.input("ids", np.int64, _SHAPE), graph.input("values", float, _SHAPE)
    fields = graph.input("fields", np.int64, _SHAPE) if needs_fields(coder) else ids.filled(0)
    graph.reject((ids.apply("Min", fields) < 0) & ~values.equals(0.0), "An id or a field is negative.")
    ids, fields, n_fields = ids.apply("Max", 0), fields.apply("Max", 0), len(coder.field_names)
    if isinstance(coder, ForeignCoder):
        return WithFields(Entries(ids.apply("Min", coder.n_ids), values), fields.apply("Min", coder.n_fields), n_fields)
    if len(coder.column_fields):
        fields = graph.constant(coder.column_fields.astype(np.int64))[ids.apply("Min", len(coder.column_fields) - 1)]
    features = (fields * (1 << int(ID_BITS)) + ids).look_up(coder.vocabulary.index.keys.view(np.int64))
    scaled = values / graph.constant(np.append(coder.scales, np.float32(1)))[features].to(float)
    return WithFields(Entries.where_found(features, scaled), fields.look_up(coder.fields).apply("Max", 0), n_fields)
