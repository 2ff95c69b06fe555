"""What each route answers to a parsed JSON body."""

from typing import Any

import numpy as np

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.features import kinds
from fieldwise.features.coders.base import Coder
from fieldwise.features.records.encoder import RecordEncoder, for_records
from fieldwise.features.unseen import Watch
from fieldwise.models.model import Model
from fieldwise.recommend.lists import recommend as best_items
from fieldwise.recommend.vectors import similar_items
from fieldwise.serving import ranking
from fieldwise.serving.scoring import score_records
from fieldwise.tables.vectors import is_spark_vector

MAX_BODY_BYTES = 2**23
MAX_ROWS = 10_000
MAX_USERS = 100
MAX_TOP = 1000
_NESTED = {list, dict}


class TooLarge(FieldwiseError):
    """A request past one of the limits."""


def takes_lists(coder: Coder) -> bool:
    is_one_column = isinstance(coder.source, str)
    return is_one_column and isinstance(coder.kind, kinds.MultiValued | kinds.Sequence | kinds.Vector)


def _check_keys(body: Any, required: list[str], optional: tuple[str, ...] = ()) -> None:
    if type(body) is not dict or not all(key in body for key in required):
        raise FieldwiseError(f"The body must be a JSON object with {listed(required)}. /docs shows its form.")
    if len(body) > len(required) and (unknown := [key for key in body if key not in (*required, *optional)]):
        raise FieldwiseError(f"The body has the unknown key {listed(unknown)}. Use {listed([*required, *optional])}.")


def _list_in(body: dict, key: str, limit: int) -> list:
    if type(body[key]) is not list:
        raise FieldwiseError(f"{key!r} must be a list, even of one.")
    if len(body[key]) > limit:
        raise TooLarge(f"{key!r} has {len(body[key]):,} entries; the limit is {limit:,}. Send several requests.")
    return body[key]


def _check_rows(model: Model, rows: list, origin: str) -> None:
    """Refuse shapes that JSON has and tables lack, which would otherwise be read as ids."""
    is_flat = True
    for position, row in enumerate(rows):
        if type(row) is not dict:
            raise FieldwiseError(f"{origin} {position} must be an object of columns and values; got {quoted(row)}.")
        is_flat = is_flat and _NESTED.isdisjoint(map(type, row.values()))
    if not is_flat:
        _check_nested(for_records(model.encoder), rows, origin)


def _check_nested(encoder: RecordEncoder, rows: list[dict], origin: str) -> None:
    single = {name for coder in encoder.coders if not takes_lists(coder) for name in coder.sources}
    for name in encoder.sources:
        cells = [row.get(name) for row in rows]
        if _NESTED.isdisjoint(map(type, cells)):
            continue
        for position, cell in enumerate(cells):
            if is_spark_vector(cell) and name not in single:
                continue
            if type(cell) is dict or (type(cell) is list and name in single):
                problem = "is not a single value." if name in single else "is not a list."
            elif type(cell) is list and not _NESTED.isdisjoint(map(type, cell)):
                problem = "is not a list of single values."
            elif type(cell) is str and cell and name not in single and list in map(type, cells):
                problem = "is text, but another row has a list there. Use one form in a request."
            else:
                continue
            raise FieldwiseError(f"{origin} {position}, column {quoted(name)}: {quoted(cell)} {problem}")


def predict(model: Model, body: Any, watch: Watch | None = None) -> dict[str, list]:
    _check_keys(body, ["rows"])
    rows = _list_in(body, "rows", MAX_ROWS)
    _check_rows(model, rows, "row")
    try:
        predictions = model.link.predict(score_records(model, rows, watch) if rows else np.empty((model.n_outputs, 0)))
    except KeyError:
        for position, row in enumerate(rows):
            if absent := [name for name in model.sources if name not in row]:
                raise FieldwiseError(f"row {position} has no column {listed(absent)}. Give null if missing.") from None
        raise
    if model.n_outputs == 1:
        return {"predictions": predictions.tolist()}
    classes = list(model.target.labels)
    return {
        "predictions": [classes[best] for best in predictions.argmax(1)],
        "classes": classes,
        "probabilities": predictions.tolist(),
    }


def rank(model: Model, body: Any, watch: Watch | None = None) -> dict[str, list]:
    _check_keys(body, ["context", "candidates"])
    candidates = _list_in(body, "candidates", MAX_ROWS)
    _check_rows(model, [body["context"]], "context")
    _check_rows(model, candidates, "candidate")
    order, predictions = ranking.rank(model, body["context"], candidates, watch)
    return {"order": order.tolist(), "predictions": predictions.tolist()}


def _ids_or_rows(model: Model, body: dict, key: str, limit: int) -> list:
    given = _list_in(body, key, limit)
    if not _NESTED.isdisjoint(map(type, given)):
        _check_rows(model, given, key.removesuffix("s"))
    return given


def _list_options(model: Model, body: dict) -> dict[str, Any]:
    """Checks the keys that /recommend and /similar share, and gives all that are not null."""
    options = {key: value for key, value in body.items() if value is not None}
    for key in options.keys() & {"candidates", "exclude"}:
        _ids_or_rows(model, body, key, MAX_ROWS)
    if type(top := options.get("top", 1)) is not int or not 1 <= top <= MAX_TOP:
        raise FieldwiseError(f"'top' must be a whole number from 1 to {MAX_TOP:,}; got {quoted(top)}.")
    return options


def recommend(model: Model, body: Any, watch: Watch | None = None) -> dict[str, list]:
    _check_keys(body, ["users"], ("top", "context", "candidates", "exclude", "seen", "include_seen"))
    _ids_or_rows(model, body, "users", MAX_USERS)
    options = _list_options(model, body)
    _check_rows(model, [options.get("context", {})], "context")
    if "seen" in options:
        _check_rows(model, _list_in(body, "seen", MAX_ROWS), "seen row")  # Text would be taken for a path.
        options["seen"] = options["seen"] or None
    if type(options.get("include_seen", False)) is not bool:
        raise FieldwiseError("'include_seen' must be true or false.")
    return {"recommendations": best_items(model, **options).to_dicts()}


def similar(model: Model, body: Any, watch: Watch | None = None) -> dict[str, list]:
    _check_keys(body, ["items"], ("top", "candidates", "exclude"))
    _ids_or_rows(model, body, "items", MAX_USERS)
    return {"similar": similar_items(model, **_list_options(model, body)).to_dicts()}
