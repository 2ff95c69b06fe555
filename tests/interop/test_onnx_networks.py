from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import scipy.sparse
import torch
from onnx_support import assert_same_predictions, exported, padded, predictions
from support import clicks

import fieldwise as fw

BRIEF = {"n_factors": 3, "max_epochs": 1, "early_stopping": False}
SMALL = BRIEF | {"hidden_units": (8,), "batch_norm": True}
COLUMNS = {"score": fw.Ignore(), "recent": fw.Sequence(vocabulary="item"), "tags": fw.MultiValued(source="recent")}


def table(seed=0):
    rng = np.random.default_rng(seed)
    recent = ["|".join(f"i{item}" for item in rng.integers(17, size=n % 5)) for n in range(200)]
    return clicks(200, seed).with_columns(recent=pl.Series(recent))


def shaken(model):
    """Output layers and attention start at zero, so after a short fit a mistake in them would not show."""
    scorer, rng = model._model.scorer, np.random.default_rng(0)

    def noisy(array):
        return array + rng.normal(0, 0.2, array.shape).astype(np.float32)

    layers = {
        name: array if "batches" in name or "_var" in name else noisy(array)
        for name, array in scorer.parameters.items()
    }
    layers |= {name: array + 1 for name, array in layers.items() if "_var" in name}
    model._model.scorer = replace(
        scorer, weights=noisy(scorer.weights), vectors=noisy(scorer.vectors), parameters=layers
    )
    return model


class Gated(torch.nn.Module):
    def __init__(self, n_fields, n_factors):
        super().__init__()
        self.gate = torch.nn.Linear(n_factors, 1)

    def forward(self, vectors):
        return (self.gate(vectors).softmax(1) * vectors).sum((1, 2))


class Branching(Gated):
    def forward(self, vectors):
        return super().forward(vectors if vectors.sum() > 0 else -vectors)


@pytest.mark.parametrize("network", ["widedeep", "deepfm", "xdeepfm", "dcnv2", "finalmlp", Gated])
def test_each_network_matches(network, tmp_path):
    pooling = "attention" if network == "deepfm" else "mean"
    sizes = BRIEF if network is Gated else SMALL
    model = fw.DeepClassifier(network, **sizes, columns=COLUMNS, pooling=pooling).fit(table(), "clicked")
    session = exported(shaken(model), tmp_path)
    assert_same_predictions(model, session, table(seed=1))
    assert_same_predictions(model, session, table(seed=1).head(1))
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


def test_a_network_on_a_matrix_matches(tmp_path):
    matrix = scipy.sparse.random_array((80, 6), density=0.5, random_state=np.random.default_rng(0)).tocsr()
    model = shaken(fw.DeepRegressor("nfm", **SMALL, fields=list("aabcbc")).fit(matrix, matrix.sum(1)))
    rows = [[(0, j, x) for j, x in enumerate(row) if x] for row in matrix.toarray()]
    session = exported(model, tmp_path)
    np.testing.assert_allclose(predictions(session, padded(session, rows)), model.predict(matrix), atol=1e-5)


def test_a_network_that_cannot_be_traced_is_refused_by_name(tmp_path):
    model = fw.DeepClassifier(Branching, **BRIEF, columns=COLUMNS, pooling="mean").fit(table(), "clicked")
    with pytest.raises(fw.FieldwiseError, match="cannot export the network 'Branching'"):
        model.export(tmp_path / "model.onnx")


def test_the_crosses_of_wide_and_deep_have_weights_but_no_embeddings(tmp_path):
    columns = COLUMNS | {"both": fw.Cross("city", "item")}
    model = fw.WideDeepClassifier(**SMALL, columns=columns).fit(table(), "clicked")
    model.export(tmp_path / "vectors.parquet")
    found, scorer = pl.read_parquet(tmp_path / "vectors.parquet"), model._model.scorer
    assert found["embedding"].is_null().equals(found["column"] == "both")
    np.testing.assert_array_equal(found["embedding"].drop_nulls().to_numpy(), scorer.vectors)
    np.testing.assert_array_equal(found["weight"], scorer.weights)
