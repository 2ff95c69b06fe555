import numpy as np
import polars as pl
import pytest
from onnx_support import assert_same_predictions, exported
from sklearn.metrics import log_loss

import fieldwise as fw
from fieldwise.training.tuning.crosses import _PENALTIES, CrossFinder


def finder(codes, gradients, n_train=None):
    sizes = [int(own.max()) + 1 for own in codes]
    return CrossFinder(list(codes), sizes, gradients, np.ones_like(gradients), n_train or gradients.shape[1])


@pytest.mark.parametrize("n_values", [4, 1000], ids=["direct cells", "hashed cells"])
def test_the_gain_is_that_of_leaving_each_row_out_in_turn(n_values):
    rng = np.random.default_rng(0)
    codes = rng.choice([0, 1, 2, n_values - 1], (2, 1500))
    gradients = rng.normal(size=(2, 1500)) + (codes[0] == codes[1])
    curvatures = rng.uniform(0.1, 1, (2, 1500))
    gradients -= curvatures * gradients.sum(1, keepdims=True) / curvatures.sum(1, keepdims=True)
    others = (codes[:, :, None] == codes[:, None]).all(0) & ~np.eye(1500, dtype=bool)
    weights = [-(gradients @ others) / (curvatures @ others + penalty) for penalty in _PENALTIES]
    by_brute_force = max(-(gradients * e + curvatures * e**2 / 2).sum() for e in weights)
    verdict = CrossFinder(list(codes), [n_values] * 2, gradients, curvatures, 1500).verdict((0, 1))
    assert verdict.gain == pytest.approx(by_brute_force, rel=1e-4)


@pytest.mark.parametrize("planted", [(1, 4), (0, 2, 5), (1, 2, 3, 6)])
def test_a_parity_is_found_though_no_part_of_it_tells_anything(planted):
    rng = np.random.default_rng(1)
    codes = rng.integers(2, size=(7, 4000))
    gradients = rng.normal(size=(1, 4000)) + codes[list(planted)].sum(0) % 2 - 0.5
    assert finder(codes, gradients).find(8, 1e9)[0] == planted


def test_noise_gives_no_cross():
    rng = np.random.default_rng(2)
    assert finder(rng.integers(6, size=(10, 4000)), rng.normal(size=(1, 4000))).find(8, 1e9) == []


def test_a_cross_that_does_not_hold_in_later_rows_is_passed_over():
    rng = np.random.default_rng(3)
    codes, is_later = rng.integers(2, size=(4, 6000)), np.arange(6000) >= 5000
    lasting, passing = (codes[0] == codes[1]) - 0.5, ((codes[2] == codes[3]) - 0.5) * np.where(is_later, -2, 2)
    gradients = rng.normal(size=(1, 6000)) + lasting + passing
    assert finder(codes, gradients, 5000).find(1, 1e9) == [(0, 1)]


def planted_rows(n_rows, seed):
    """The label depends on each combination of three of five ids."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(0, 1.5, (4, 4, 4))
    ids = rng.integers(4, size=(5, n_rows))
    y = rng.random(n_rows) < 1 / (1 + np.exp(-effects[ids[0], ids[2], ids[3]]))
    return pl.DataFrame({name: np.char.add("v", own.astype(str)) for name, own in zip("abcde", ids, strict=True)}), y


FEW_OPEN = {"n_factors": 2, "dropout": 0, "learning_rate": 0.1, "linear_l2": 1}  # for a short search
(X, Y), (NEW_X, NEW_Y) = planted_rows(3000, 0), planted_rows(3000, 1)


@pytest.fixture(scope="module")
def model():
    return fw.FMClassifier(**FEW_OPEN, n_jobs=2).fit(X, Y)


def test_a_default_fit_finds_the_cross_and_gains_by_it(model):
    assert model.columns_["a×c×d"] == fw.Cross("a", "c", "d", order=3)
    without = fw.FMClassifier(**FEW_OPEN, crosses=None).fit(X, Y)
    assert without.field_names_ == list("abcde")
    assert log_loss(NEW_Y, model.predict_proba(NEW_X)) < 0.95 * log_loss(NEW_Y, without.predict_proba(NEW_X))


def test_the_choices_repeat_the_fit_and_threads_do_not_change_them(model):
    for again in fw.FMClassifier(**model.best_params_, columns=model.columns_), fw.FMClassifier(**FEW_OPEN, n_jobs=1):
        np.testing.assert_array_equal(again.fit(X, Y).factors_, model.factors_)


def test_the_model_saves_serves_exports_and_updates(model, tmp_path):
    model.save(tmp_path / "model.fw")
    loaded = fw.load(tmp_path / "model.fw")
    np.testing.assert_array_equal(loaded.predict_proba(NEW_X.row(0, named=True)), model.predict_proba(NEW_X[0]))
    assert_same_predictions(loaded, exported(loaded, tmp_path), NEW_X[:200])
    assert "a×c×d" in loaded.explain(NEW_X[0])["part"]
    before = log_loss(NEW_Y, loaded.predict_proba(NEW_X))
    assert log_loss(NEW_Y, loaded.partial_fit(NEW_X, NEW_Y).predict_proba(NEW_X)) < before


def test_an_fm_that_knows_its_users_and_items_keeps_their_vectors():
    model = fw.FMClassifier(**FEW_OPEN, user="a", item="c").fit(X, Y)
    assert len(model.similar_items(["v0"], top=2)) == 2
