"""One context against many candidates. The context is encoded once, and for an FM or FFM also scored once:

score(context ∪ candidate) = score(context) + score(candidate) − bias + the pairs between them
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from fieldwise.errors import FieldwiseError, listed, quoted
from fieldwise.features.records.encoder import RecordEncoder, batch_of, for_records
from fieldwise.features.unseen import FEWEST_VALUES, Watch, counter_for
from fieldwise.kernels import records as kernels
from fieldwise.limits import MAX_FIELDS
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.scorer import Scorer
from fieldwise.rows import Rows, side_by_side
from fieldwise.serving.scoring import refuse_overflow, score_records, score_rows
from fieldwise.tables.sources import open_table
from fieldwise.tables.table import Table

_CONTEXT, _CANDIDATE = "context", "candidate"


def _joint_scores(scorer: Scorer, context: Rows, candidates: Rows) -> np.ndarray:
    if type(scorer) is not Factorization:
        shared = Rows.shared(context, np.zeros(len(candidates), np.int32))
        return refuse_overflow(scorer.score(side_by_side([(shared, 0, 0), (candidates, 0, 0)]).flat()), _CANDIDATE)
    n_draws, _, n_fields, k = scorer.factors.shape
    for rows in context, candidates:
        rows.check(scorer.n_features, n_fields if scorer.field_aware else MAX_FIELDS)
    scores = score_rows(scorer, candidates, _CANDIDATE)
    scores += score_rows(scorer, context, _CONTEXT) - scorer.bias[:, None]
    towards = np.zeros((n_draws, n_fields, n_fields, k), np.float32)
    kernels.sum_context(context.features, context.fields, context.values, scorer.factors, towards)
    entries = candidates.offsets, candidates.features, candidates.fields, candidates.values
    kernels.add_context_pairs(*entries, scorer.factors, towards, scores)
    return refuse_overflow(scores, _CANDIDATE)


def _split(encoder: RecordEncoder, context: dict, columns: Iterable[str]) -> tuple[Rows, RecordEncoder]:
    """The entries that all candidates share, and an encoder for the rest."""
    own = frozenset(columns).intersection(encoder.sources)
    if not own:
        raise FieldwiseError(f"The candidates have none of the model's columns, which are {listed(encoder.sources)}.")
    if absent := [name for name in encoder.sources if name not in own and name not in context]:
        raise FieldwiseError(f"Neither the context nor the candidates have the column {listed(absent)}. Add it.")
    fixed, varying = encoder.split(own)
    return fixed.encode([context], _CONTEXT), varying


def _rank_records(model: Model, context: dict, candidates: list[dict], watch: Watch | None) -> np.ndarray:
    encoder, columns = for_records(model.encoder), set().union(*candidates)
    if encoder.sparse:
        if not set(map(str, columns)).isdisjoint(map(str, context)):
            return score_records(model, [{str(k): v for k, v in (context | own).items()} for own in candidates])
        return _joint_scores(model.scorer, encoder.encode([context], _CONTEXT), encoder.encode(candidates, _CANDIDATE))
    shared, varying = _split(encoder, context, columns)
    given = {name: context[name] for name in varying.sources if name in context}
    records = [given | candidate for candidate in candidates] if given else candidates
    try:
        own = varying.encode(records, _CANDIDATE)
    except KeyError as error:
        name = error.args[0]
        position = [name in record for record in records].index(False)
        raise FieldwiseError(
            f"candidate {position} has no column {quoted(name)}. Give it as null if missing."
        ) from None
    if watch:
        watch(shared)
        watch(own)
    return _joint_scores(model.scorer, shared, own)


def _rank_table(model: Model, context: dict, table: Table) -> list[np.ndarray]:
    encoder = for_records(model.encoder)
    if encoder.sparse:
        shared = encoder.encode([context], _CONTEXT)
        return [_joint_scores(model.scorer, shared, encoder.encode_batch(batch)) for batch in model.batches(table)]
    own = [name for name in encoder.sources if table.find(name)]
    shared, varying = _split(encoder, context, own)
    given, scores = batch_of([context], [name for name in varying.sources if name not in own], _CONTEXT).columns, []
    for batch in table.batches(own):
        repeated = {name: cell.new_from_index(0, len(batch)) for name, cell in given.items()}
        rows = varying.encode_batch(batch.with_columns(repeated))
        counter_for(model.encoder).warn_if_most(rows)
        scores.append(_joint_scores(model.scorer, shared, rows))
    return scores


def _records_of(table: Table, model: Model) -> list[dict]:
    names = [name for name in model.sources if table.find(name)]
    return [record for batch in table.batches(names) for record in pl.DataFrame(dict(batch.columns)).to_dicts()]


def _rank_whole_rows(model: Model, context: dict, candidates: list[dict], watch: Watch | None) -> list[np.ndarray]:
    """For a model with an exposure or an offset, which either the context or the candidates may have."""
    try:
        return [score_records(model, [context | candidate for candidate in candidates], watch)] if candidates else []
    except KeyError as error:
        raise FieldwiseError(
            f"Neither the context nor each candidate has the column {quoted(error.args[0])}. Add it."
        ) from None


def rank(model: Model, context: dict, candidates: Any, watch: Watch | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The candidates' positions, best first, and their predictions in the order given.

    `candidates` is a list of dicts or a table. A candidate's own value takes the place of the context's.
    """
    if not isinstance(context, dict):
        raise FieldwiseError(f"The context must be a dict from columns to values; got {type(context).__name__}.")
    if model.n_outputs > 1:
        raise FieldwiseError("A model of several classes has no one score to rank by. Predict, and sort by one class.")
    is_records = isinstance(candidates, list) and all(isinstance(candidate, dict) for candidate in candidates)
    if model.target.inputs:
        records = candidates if is_records else _records_of(open_table(candidates), model)
        parts = _rank_whole_rows(model, context, records, watch)
    elif is_records:
        if watch is None and len(candidates) >= FEWEST_VALUES:
            watch = counter_for(model.encoder).warn_if_most
        parts = [_rank_records(model, context, candidates, watch)] if candidates else []
    else:
        parts = _rank_table(model, context, open_table(candidates))
    predictions = np.concatenate([np.empty(0), *map(model.link.predict, parts)])
    # Predictions that are clipped to the same end of a scale keep the order of their scores.
    raw_scores = np.concatenate([np.empty(0), *map(model.link.decision, parts)])
    return np.lexsort((-raw_scores, -predictions)), predictions
