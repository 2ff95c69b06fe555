import numpy as np
import polars as pl
import pytest
import scipy.sparse
import torch
from estimator_suite import every_kind
from support import raw_scores, task_for

import fieldwise as fw
from fieldwise.explain import gradients
from fieldwise.explain.explainer import Explainer
from fieldwise.models.factorization import Factorization

SMALL = {"n_factors": 4, "learning_rate": 0.02, "l2": 1e-5, "max_epochs": 4, "early_stopping": False, "batch_size": 64}


def wide(explanation):
    return explanation.pivot("part", index="row", values="contribution").drop("row").fill_null(0)


@pytest.mark.parametrize("kind", [fw.DeepFMClassifier, fw.WideDeepRegressor])
def test_columns_and_a_small_residual_add_up(kind):
    X, y = task_for(kind(), 256)
    X, columns = every_kind(X)
    estimator = kind(**SMALL, hidden_units=[16], columns=columns).fit(X, y)
    parts, scores = wide(estimator.explain(X)), raw_scores(estimator, X)
    assert set(parts.columns) == {"<baseline>", "<residual>", "past", "rated", "items.brand", *X.columns}
    np.testing.assert_allclose(parts.sum_horizontal(), scores, atol=1e-9)
    assert parts["<residual>"].abs().mean() < 0.01 * scores.std()
    with torch.inference_mode():
        alone = wide(estimator.explain(X[5])).select(parts.columns)
    np.testing.assert_allclose(alone, parts[5], atol=1e-3)
    with pytest.raises(fw.FieldwiseError, match="'gradients' for this model"):
        estimator.explain(X, method="shapley")


def test_each_columns_share_equals_finite_differences_along_the_path(monkeypatch):
    """Unscaled numbers make the path between embeddings one between raw rows."""
    rng = np.random.default_rng(0)
    X = pl.DataFrame(rng.normal(size=(200, 3)), ["a", "b", "c"])
    columns = dict.fromkeys(X.columns, fw.Numeric(scale=False))
    estimator = fw.DeepFMRegressor(**SMALL | {"max_epochs": 15}, hidden_units=[8], columns=columns)
    estimator.fit(X, X["a"] * X["b"] + X["c"].abs())
    row = pl.DataFrame({"a": 1.5, "b": -1.0, "c": 2.0})
    monkeypatch.setattr(gradients, "N_STEPS", 400)
    start, end = X.to_numpy().mean(0), row.to_numpy()[0]
    path, steps = start + (np.arange(100) + 0.5)[:, None] / 100 * (end - start), np.diag(end - start) / 200
    expected = [(estimator.predict(path + step) - estimator.predict(path - step)).sum() for step in steps]
    parts = wide(estimator.explain(row))
    np.testing.assert_allclose(parts.select(X.columns).row(0), expected, atol=5e-3)
    assert parts["<baseline>"].item() == pytest.approx(estimator.predict(start[None])[0], abs=1e-5)
    assert np.abs(expected).min() > 0.05


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_deepfm_without_its_mlp_has_the_shapley_values_of_its_fm(is_sparse):
    """Against one background row, that is; for sparse rows an empty one."""
    X, y = task_for(fw.FMRegressor(), 128)
    X = every_kind(X)[0].select("user", "price", "tags")
    other = X[7]
    if is_sparse:
        X, other = (
            scipy.sparse.random_array((128, 9), density=0.4, random_state=np.random.default_rng(0)).tocsr(),
            scipy.sparse.csr_array((1, 9)),
        )
    estimator = fw.DeepFMRegressor(**SMALL, hidden_units=[4]).fit(X, y)
    model, network = estimator._model, estimator._model.scorer
    for parameter in network.network.body.mlp.parameters():
        parameter.zero_()
    model.background = model.encoder.encode(next(model.batches(other)))
    found = wide(estimator.explain(X))
    model.scorer = fm = Factorization.zeros(network.n_features, 4)
    fm.bias[:], fm.weights[0], fm.factors[0, :, 0, :4] = network.parameters["bias"], network.weights, network.vectors
    expected = wide(pl.concat(Explainer(model).frames(X))).drop("<absent>", strict=False)
    np.testing.assert_allclose(found.select(expected.columns), expected, atol=1e-4)
    np.testing.assert_allclose(found["<residual>"], 0, atol=1e-4)
