"""Each feature's weight and vector, as a Parquet table."""

from pathlib import Path

import numpy as np
import polars as pl

from fieldwise.features.coders.base import Coder
from fieldwise.features.coders.crosses import FieldCross
from fieldwise.features.encoder import Encoder
from fieldwise.files import replacing
from fieldwise.models.factorization import Factorization
from fieldwise.models.model import Model
from fieldwise.models.multiclass import Multiclass
from fieldwise.models.network import NetworkScorer


def _features(encoder: Encoder) -> pl.DataFrame:
    owners: list[Coder | FieldCross] = [*encoder.coders, *encoder.pairs]
    columns = pl.Series([owner.name for owner in owners])
    columns = columns.gather(np.repeat(np.arange(len(owners)), [owner.size for owner in owners]))
    frame = pl.DataFrame({"column": columns, "feature": pl.Series(encoder.feature_names(), dtype=pl.String)})
    feature, prefix = pl.col("feature"), pl.col("column") + "="
    is_value = feature.str.starts_with(prefix) & pl.col("column").is_in([coder.name for coder in encoder.coders])
    return frame.with_columns(value=pl.when(is_value).then(feature.str.strip_prefix(prefix))).with_row_index("id")


def _factorization_table(model: Model, scorer: Factorization) -> pl.DataFrame:
    """In the units of the raw score. Draws are never averaged: each has its own axes."""
    n_draws, n_features, n_fields, _ = scorer.factors.shape
    draws, features, fields = np.indices((n_draws, n_features, n_fields), np.int32).reshape(3, -1)
    columns = {
        "draw": draws if n_draws > 1 else None,
        "towards": pl.Series(model.encoder.field_names).gather(fields) if scorer.field_aware else None,
        "weight": scorer.weights[draws, features] * np.float32(model.link.scale),
    }
    if k := scorer.n_factors:
        columns["embedding"] = scorer.factors[..., :k].reshape(-1, k) * np.float32(model.link.scale**0.5)
    parameters = pl.DataFrame({name: values for name, values in columns.items() if values is not None})
    return _features(model.encoder)[features].hstack(parameters)


def _multiclass_table(model: Model, scorer: Multiclass) -> pl.DataFrame:
    """A feature's weight is a list, with one for each class."""
    shared = Factorization(
        scorer.head[0, :1], scorer.weights[None, :, 0], scorer.factors[None], scorer.n_factors, scorer.field_aware
    )
    table = _factorization_table(model, shared)
    return table.with_columns(weight=scorer.weights[table["id"].to_numpy(), : scorer.n_classes])


def _network_table(model: Model, scorer: NetworkScorer) -> pl.DataFrame:
    """Vectors as the layers take them. The crosses of Wide & Deep come last, and have none."""
    vectors = pl.Series(scorer.vectors).extend_constant(None, scorer.n_features - len(scorer.vectors))
    weights = scorer.weights * np.float32(model.link.scale)
    return _features(model.encoder).with_columns(weight=weights, embedding=vectors)


def write_embeddings(model: Model, path: Path) -> None:
    if isinstance(model.scorer, NetworkScorer):
        table = _network_table(model, model.scorer)
    elif isinstance(model.scorer, Multiclass):
        table = _multiclass_table(model, model.scorer)
    else:
        assert isinstance(model.scorer, Factorization)
        table = _factorization_table(model, model.scorer)
    with replacing(path) as unfinished:
        table.write_parquet(unfinished)
