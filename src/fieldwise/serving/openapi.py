"""The OpenAPI description, with the model's own columns. It holds no value from the training data."""

from typing import Any

from fieldwise._version import __version__
from fieldwise.features import kinds
from fieldwise.features.coders.base import Coder
from fieldwise.features.records.sparse import needs_fields
from fieldwise.models.model import Model
from fieldwise.serving.answers import MAX_BODY_BYTES, MAX_ROWS, MAX_TOP, MAX_USERS, takes_lists

Schema = dict[str, Any]
_ID: Schema = {"type": ["string", "number", "boolean", "null"]}
_NUMBER: Schema = {"type": ["number", "null"]}
_TIME: Schema = {"type": ["string", "number", "null"], "examples": ["2024-12-31T23:59:00"]}
_ROW, _PART = ({"$ref": f"#/components/schemas/{name}"} for name in ("Row", "PartOfRow"))


def _object(required: Schema, optional: Schema | None = None) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _array(items: Schema, limit: int | None = None) -> Schema:
    return {"type": "array", "items": items} | ({"maxItems": limit} if limit else {})


def _column(coder: Coder, name: str) -> Schema:
    kind = coder.kind
    is_number = isinstance(kind, kinds.Numeric | kinds.Binned | kinds.Vector) or name == getattr(kind, "weights", None)
    is_time = isinstance(kind, kinds.Timestamp) or name == getattr(kind, "time", None)
    schema = _NUMBER if is_number else _TIME if is_time else _ID
    if takes_lists(coder):
        schema = {"type": ["array", "string", "null"], "items": schema}
    if isinstance(kind, kinds.Vector) and takes_lists(coder):
        schema["examples"] = [[0] * coder.size]
    return schema | {"description": kind.tag}


def _row(model: Model) -> Schema:
    if sparse := model.encoder.sparse:
        form, key = ("field:id", "1:3") if needs_fields(sparse) else ("id", "3")
        described = {"description": f"A value for each {form}.", "examples": [{key: 1}]}
        return {"type": "object", "additionalProperties": {"type": "number"}} | described
    columns: Schema = {}
    for coder in model.encoder.coders:
        for name in coder.sources:
            columns.setdefault(name, _column(coder, name))
    if model.target.exposure:
        columns[model.target.exposure] = {"type": "number", "minimum": 0, "description": "exposure", "examples": [1]}
    if model.target.offset:
        offset = (
            {"type": "number"}
            if model.n_outputs == 1
            else _array({"type": "number"}) | {"examples": [[0] * model.n_outputs]}
        )
        columns[model.target.offset] = offset | {"description": "offset"}
    return _object(columns) | {"description": "null is a missing value. Other columns are ignored."}


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _post(summary: str, body: Schema, answer: Schema) -> Schema:
    error = _json(_object({"detail": {"type": "string"}}))
    responses = {
        "200": {"description": "The answer."} | _json(_object(answer)),
        "400": {"description": "The body is not JSON."} | error,
        "413": {"description": f"More than {MAX_BODY_BYTES:,} bytes, or a list past its limit."} | error,
        "422": {"description": "A bad row. The message names it and its column."} | error,
    }
    return {"post": {"summary": summary, "requestBody": {"required": True} | _json(body), "responses": responses}}


def _get(summary: str) -> Schema:
    return {"summary": summary, "responses": {"200": {"description": "The answer."}}}


def describe(model: Model, has_token: bool) -> Schema:
    row, numbers, id_or_row = _row(model), _array({"type": "number"}), {"anyOf": [_ID, _PART]}
    options = {
        "top": {"type": "integer", "minimum": 1, "maximum": MAX_TOP, "default": 10},
        "candidates": _array(id_or_row, MAX_ROWS),
        "exclude": _array(id_or_row, MAX_ROWS),
    }
    for_users = {
        "context": _PART,
        "seen": _array(_PART, MAX_ROWS),
        "include_seen": {"type": "boolean", "default": False},
    }
    predicted = {"predictions": numbers}
    if model.n_outputs > 1:
        predicted = {"predictions": _array(_ID), "classes": _array(_ID), "probabilities": _array(numbers)}
    paths = {
        "/predict": _post("A prediction for each row", _object({"rows": _array(_ROW, MAX_ROWS)}), predicted),
        "/rank": _post(
            "Candidates in one context: their positions, best first, and their predictions as given",
            _object({"context": _PART, "candidates": _array(_PART, MAX_ROWS)}),
            {"order": _array({"type": "integer"}), "predictions": numbers},
        ),
        "/recommend": _post(
            "The best items for users",
            _object({"users": _array(id_or_row, MAX_USERS)}, options | for_users),
            {"recommendations": _array({"type": "object"})},
        ),
        "/similar": _post(
            "The items most like each item, for an FM",
            _object({"items": _array(id_or_row, MAX_USERS)}, options),
            {"similar": _array({"type": "object"})},
        ),
        "/health": {"get": _get("Whether a warm model is being served") | {"security": []}},
        "/metrics": {"get": _get("Counters and timings for Prometheus")},
    }
    components: Schema = {"schemas": {"Row": row, "PartOfRow": {key: row[key] for key in row if key != "required"}}}
    if has_token:
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fieldwise", "version": __version__, "description": f"Task: {model.target.task}."},
        "paths": paths,
        "components": components,
        "security": [{"token": []}] if has_token else [],
    }
