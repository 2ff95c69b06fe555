import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from estimator_suite import EstimatorSuite, every_kind
from scipy import sparse
from scipy.special import ndtr
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from support import raw_scores, task_for

import fieldwise as fw
from fieldwise import limits
from fieldwise.training import checkpoints
from fieldwise.training.solvers.gibbs import design as gibbs_design
from fieldwise.training.solvers.gibbs import solver as gibbs

BOTH = [fw.FMRegressor, fw.FMClassifier]


def sampler(kind=fw.FMRegressor, **changes):
    return kind(**{"n_factors": 4, "solver": "gibbs", "max_epochs": 20} | changes)


class TestGibbs(EstimatorSuite):
    @pytest.fixture(params=BOTH)
    def estimator(self, request):
        return sampler(request.param)


class TestALS(EstimatorSuite):
    @pytest.fixture(params=BOTH)
    def estimator(self, request):
        return request.param(4, solver="als", l2=2.0, max_epochs=10, early_stopping=False)

    def test_an_update_is_the_same_after_a_save_and_load(self, estimator):
        X, y = task_for(estimator, 200)
        before = raw_scores(estimator.fit(X, y), X)
        with pytest.raises(fw.FieldwiseError, match="als cannot be updated"):
            estimator.partial_fit(X, y)
        np.testing.assert_array_equal(raw_scores(estimator, X), before)


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize("solver", ["gibbs", "als"])
def test_threads_change_no_byte_of_the_file(kind, solver, monkeypatch, tmp_path):
    monkeypatch.setattr(gibbs_design, "ENTRIES_PER_THREAD", 16)
    X, y = task_for(kind(), 300)
    X, columns = every_kind(X)
    for n_jobs in 1, 3:
        sampler(kind, solver=solver, max_epochs=10, columns=columns, n_jobs=n_jobs).fit(X, y).save(
            tmp_path / f"{n_jobs}"
        )
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()


@pytest.mark.parametrize(("kind", "solver"), [(BOTH[0], "gibbs"), (BOTH[1], "gibbs"), (BOTH[0], "als")])
def test_a_killed_fit_goes_on_to_the_same_file(kind, solver, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    (X, y), valid = task_for(kind(), 200), task_for(kind(), 50, seed=1)
    estimator = sampler(kind, solver=solver, max_epochs=12, early_stopping=False)
    clone(estimator).fit(X, y, eval_set=valid).save(tmp_path / "whole.fw")
    solver_class, numbers = gibbs.GibbsSolver if solver == "gibbs" else gibbs.ALSSolver, []
    epoch = solver_class.epoch

    def killed_once(self, number, progress):
        numbers.append(number)
        if numbers == [*range(1, 11)]:
            raise KeyboardInterrupt
        return epoch(self, number, progress)

    monkeypatch.setattr(solver_class, "epoch", killed_once)
    with pytest.raises(KeyboardInterrupt):
        estimator.set_params(checkpoint=tmp_path / "checkpoint").fit(X, y, eval_set=valid)
    estimator.fit(X, y, eval_set=valid).save(tmp_path / "resumed.fw")
    assert numbers[10:] == [10, 11, 12]
    assert (tmp_path / "whole.fw").read_bytes() == (tmp_path / "resumed.fw").read_bytes()


def test_linear_als_is_ridge_regression():
    rng = np.random.default_rng(0)
    X, weights = rng.uniform(-1, 1, (100, 5)), rng.uniform(0.5, 1.5, 100)
    y = 10 + 4 * X @ rng.normal(size=5) + rng.normal(size=100)
    als = fw.FMRegressor(0, solver="als", l2=7, early_stopping=False).fit(sparse.csr_array(X), y, weights)
    ridge = Ridge(7).fit(X, y, weights / weights.mean())
    np.testing.assert_allclose(als.predict(sparse.csr_array(X)), ridge.predict(X), atol=1e-4)


@pytest.mark.parametrize("kind", BOTH)
def test_als_without_l2_never_raises_the_loss_and_leaves_a_zero_column_zero(kind):
    X, y = task_for(kind())
    als = kind(2, solver="als", l2=0, max_epochs=15, early_stopping=False, columns={"none": fw.Numeric()})
    als.fit(X.with_columns(none=0.0), y)
    assert (np.diff([record["train_loss"] for record in als.history_]) < 1e-6).all()
    none = als.feature_names_.index("none")
    assert als.coef_[none] == 0 and not als.factors_[none].any()


@pytest.mark.parametrize("solver", ["gibbs", "als"])
def test_the_defaults_find_the_planted_pairs(solver):
    X, y = task_for(fw.FMRegressor(), 2000)
    assert fw.FMRegressor(4, solver=solver).fit(X, y).score(*task_for(fw.FMRegressor(), seed=1)) > 0.95


@pytest.mark.parametrize("kind", BOTH)
def test_the_saved_model_is_close_to_the_mean_of_its_draws(kind):
    estimator = sampler(kind, max_epochs=100).fit(*task_for(kind(), 1000), eval_set=task_for(kind(), 1000, seed=1))
    mean_of_draws, saved = (record["valid_loss"] for record in estimator.history_[-2:])
    assert saved == pytest.approx(mean_of_draws, rel=0.02)


def test_with_many_rare_ids_no_other_scale_gives_much_better_probabilities():
    rng = np.random.default_rng(0)
    X = pl.DataFrame({name: [f"id{i}" for i in rng.integers(400, size=9000)] for name in "ab"})
    effects = dict(zip([f"id{i}" for i in range(400)], rng.normal(size=400), strict=True))
    chances = ndtr(sum(X[name].replace_strict(effects).to_numpy() for name in "ab") - 0.5)
    y = rng.random(9000) < chances
    scores = sampler(fw.FMClassifier, max_epochs=100).fit(X[:3000], y[:3000]).decision_function(X[3000:])
    losses = [log_loss(y[3000:], 1 / (1 + np.exp(-scale * scores))) for scale in (1, 0.7, 0.8, 0.9, 1.1)]
    assert losses[0] < 1.01 * min(losses)


def test_weights_trials_and_a_sampling_rate_give_the_true_share():
    X, y = pl.DataFrame({"site": ["a"] * 109}), np.arange(109) < 10
    estimator = sampler(fw.FMClassifier, max_epochs=300)
    fits = [
        clone(estimator).fit(X, y, np.where(y, 1, 10)),
        clone(estimator).set_params(negative_sampling_rate=0.1).fit(X, y),
        clone(estimator).fit(X[:2], [4, 6], trials=[400, 600]),
    ]
    for fitted in fits:
        assert 0.004 < fitted.predict_proba(X[:1])[0, 1] < 0.025


def test_rows_whose_class_weighs_nothing_are_left_out():
    estimator = sampler(fw.FMClassifier, class_weight={0: 0, 1: 1})
    X, y = task_for(estimator, 100)
    assert (estimator.fit(X, y).predict_proba(X)[:, 1] > 0.5).all()


@pytest.mark.parametrize("solver", ["gibbs", "als"])
def test_empty_rows_and_a_constant_target_stay_finite(solver):
    estimator = sampler(solver=solver, early_stopping=False)
    for X, y in (sparse.csr_array((4, 3)), [1, 2, 3, 4]), (sparse.csr_array(np.eye(4, 3)), [2.5] * 4):
        np.testing.assert_allclose(estimator.fit(X, y).predict(X), 2.5, atol=0.5)


def test_numbers_too_large_to_sweep_are_an_error():
    X, y = task_for(fw.FMRegressor(), 100)
    with pytest.raises(fw.FieldwiseError, match="Scale down"):
        sampler(columns={"price": fw.Numeric(scale=False)}).fit(X.with_columns(pl.col("price") * 1e30), y)


def test_a_new_id_is_scored_as_a_typical_one():
    rng = np.random.default_rng(0)
    ids = np.arange(600) % 60
    X, y = pl.DataFrame({"user": [f"u{i}" for i in ids]}), rng.normal(size=60)[ids] + rng.normal(0, 0.3, 600)
    assert sampler(max_epochs=300).fit(X, y).predict([{"user": "new"}])[0] == pytest.approx(y.mean(), abs=0.05)


def test_the_file_does_not_grow_with_the_sweeps_and_needs_no_training_rows(tmp_path):
    X, y = task_for(fw.FMRegressor(), 200)
    sizes = []
    for n_sweeps in 40, 120:
        estimator = sampler(max_epochs=n_sweeps).fit(X, y)
        estimator._model.history.clear()
        estimator.save(tmp_path / "model.fw")
        sizes.append((tmp_path / "model.fw").stat().st_size)
    assert sizes[1] == pytest.approx(sizes[0], abs=64)
    X.write_csv(tmp_path / "rows.csv")
    command = [sys.executable, "-m", "fieldwise", "predict", "model.fw", "rows.csv"]
    written = pl.read_csv(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    np.testing.assert_array_equal(written["prediction"], estimator.predict(X))


def test_an_update_keeps_what_was_learnt():
    estimator = sampler(max_epochs=60).fit(*task_for(fw.FMRegressor(), 2000))
    assert estimator.partial_fit(*task_for(estimator, seed=2)).score(*task_for(estimator, seed=1)) > 0.95


@pytest.mark.parametrize("name", ["learning_rate", "l2", "linear_l2", "l1", "dropout"])
def test_settings_that_sampling_has_no_use_for_are_refused(name):
    with pytest.raises(fw.FieldwiseError, match=f"{name} does not apply to the gibbs solver"):
        sampler(**{name: 0.1}).fit(task_for(fw.FMRegressor(), 20)[0], np.arange(20))


def test_the_chosen_settings_repeat_the_fit():
    X, y = task_for(fw.FMRegressor(), 100)
    first = sampler().fit(X, y)
    np.testing.assert_array_equal(fw.FMRegressor(**first.best_params_).fit(X, y).predict(X), first.predict(X))


def test_what_cannot_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "physical_memory", lambda: 100_000)
    with pytest.raises(fw.FieldwiseError, match=r"gibbs solver, on 600 rows.* bytes.*adagrad"):
        sampler().fit(*task_for(fw.FMRegressor()))
