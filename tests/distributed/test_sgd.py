"""Merged training, with workers simulated in turn."""

from collections import Counter
from itertools import count

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from support import clicks

import fieldwise as fw
from fieldwise.training import checkpoints
from fieldwise.training.progress import Progress
from fieldwise.training.solvers.sgd.solver import GradientSolver

TRAIN, VALID = (clicks(n_rows, seed).drop("score") for seed, n_rows in enumerate((6000, 3000)))
SOLVERS = [{}, {"model": "ffm"}, {"model": "linear", "n_factors": 0}, {"solver": "ftrl", "l1": 2.0}]


def best_loss(model):
    return min(record["valid_loss"] for record in model.history)


@pytest.mark.parametrize("settings", [*SOLVERS, {"solver": "sgd", "learning_rate": 0.02}], ids=str)
def test_eight_workers_keep_up_with_one_machine(fit_on, settings):
    alone, shared = (fit_on(n, TRAIN, valid=VALID, max_epochs=5, **settings) for n in (0, 8))
    assert best_loss(shared) < alone.history[2]["valid_loss"] + 0.005  # a plain mean of workers takes many more epochs


def test_the_metric_is_of_all_workers_validation_rows(fit_on):
    model = fit_on(3, TRAIN[:900], valid=VALID[:600], eval_metric="auc")
    expected = roc_auc_score(VALID["clicked"][:600], model.predict(next(model.batches(VALID[:600]))))
    assert model.history[-1]["valid_auc"] == pytest.approx(expected)


def test_regression(fit_on):
    train, valid = (clicks(4000, seed).drop("clicked") for seed in (0, 1))
    alone, shared = (fit_on(n, train, "score", valid, max_epochs=6) for n in (0, 8))
    assert best_loss(shared) < best_loss(alone) + 0.02 * valid["score"].std()


@pytest.mark.parametrize("column", ["user", "city", "clicked"])
def test_files_that_are_unlike_each_other(fit_on, tmp_path, column):
    for i, part in enumerate(TRAIN.sort(column, maintain_order=True).iter_slices(1500)):
        part.write_parquet(tmp_path / f"{i}.parquet")
    settings = {"max_epochs": 20, "columns": {"price": fw.Numeric()}}  # With bins, seeds differ by more than workers.
    alone, shared = (fit_on(n, tmp_path / "*.parquet", valid=VALID, **settings) for n in (0, 4))
    assert shared.optimizer["n_steps"] == 20 * 6000
    assert best_loss(shared) < best_loss(alone) + 0.005


def test_criteo_is_within_0002_of_one_machine(fit_on, real_data):
    train, valid = (real_data / "criteo" / f"{name}.csv.gz" for name in ("train", "valid"))
    settings = {"n_factors": 16, "learning_rate": 0.02, "l2": 1.0, "linear_l2": 10.0, "max_epochs": 2}
    alone, shared = (fit_on(n, train, "label", valid, **settings) for n in (0, 8))
    assert best_loss(shared) < best_loss(alone) + 0.002


@pytest.mark.parametrize("settings", SOLVERS, ids=str)
def test_all_workers_hold_the_drivers_parameters(fit_on, remote, settings):
    model = fit_on(workers := remote(3), TRAIN[:900], dropout=0.1, **settings)
    for shard in workers.shards:
        np.testing.assert_equal(shard.replica.solver.scorer().state(), model.scorer.state())
        np.testing.assert_equal(model.optimizer | shard.replica.solver.optimizer(), model.optimizer)


@pytest.mark.parametrize("solver", ["adagrad", "ftrl"])
def test_accumulators_are_the_sums_over_all_workers_rows(fit_on, solver):
    """With steps too small to matter, every row's slope is that of the constant model."""
    model = fit_on(5, TRAIN[:1000], solver=solver, model="linear", n_factors=0, learning_rate=1e-9, max_epochs=1)
    squares = TRAIN[:1000].with_columns(square=(pl.col("clicked") - pl.col("clicked").mean()) ** 2)
    sums = dict(zip(model.encoder.feature_names(), model.optimizer["weight_sums"], strict=True))
    for user, expected in squares.group_by("user").agg(pl.col("square").sum()).iter_rows():
        assert sums[f"user={user}"] == pytest.approx(1 + expected, rel=1e-4)
    assert model.optimizer["bias_sum"] == pytest.approx(1 + squares["square"].sum(), rel=1e-4)


def test_threads_change_no_bit(fit_on, remote):
    one, two = (fit_on(remote(3, n_threads=n), TRAIN[:900], solver="ftrl") for n in (1, 2))
    np.testing.assert_equal(one.state(), two.state())


def test_l1_leaves_exact_zeros(fit_on):
    settings = {"model": "linear", "n_factors": 0, "solver": "ftrl", "l1": 40.0}
    alone, shared = (fit_on(n, TRAIN, **settings).scorer.weights[0] for n in (0, 4))
    assert np.count_nonzero(shared) == pytest.approx(np.count_nonzero(alone), abs=4)
    assert 3 <= np.count_nonzero(shared) < 0.7 * len(shared)
    np.testing.assert_allclose(shared, alone, atol=0.15)


@pytest.mark.parametrize(("n_rows", "n_workers"), [(3, 8), (1001, 3), (1001, 1)])
def test_each_epoch_steps_on_each_row_once(fit_on, monkeypatch, n_rows, n_workers):
    stepped, learn = Counter(), GradientSolver.learn

    def counting(solver, chunk, order, *rest):
        stepped.update(chunk.rows.take(order).features.tolist())
        return learn(solver, chunk, order, *rest)

    monkeypatch.setattr(GradientSolver, "learn", counting)
    table = {"row": np.arange(n_rows), "clicked": np.arange(n_rows) % 2}
    fit_on(n_workers, table, columns={"row": fw.Categorical(min_count=1)}, max_epochs=2)
    assert stepped == dict.fromkeys(range(1, n_rows + 1), 2)


def test_validation_loss_is_over_all_workers_rows(fit_on):
    model = fit_on(3, TRAIN[:600], valid=VALID[:100])
    chances, clicked = model.predict(next(model.batches(VALID[:100]))), VALID[:100]["clicked"].to_numpy()
    assert model.history[-1]["valid_loss"] == pytest.approx(-np.log(np.where(clicked, chances, 1 - chances)).mean())


@pytest.mark.parametrize("valid", [None, VALID[:50]], ids=["split", "given"])
def test_a_worker_lost_at_any_call_changes_no_bit(fit_on, remote, valid):
    table, calls = TRAIN[:200].select("user", "city", "clicked"), []
    settings = {"valid": valid, "max_epochs": 2, "early_stopping": True}
    expected = fit_on(remote(2, lambda *call: calls.append(call)), table, **settings)
    moments = {*(calls.index(call) for call in calls), *(len(calls) - 1 - calls[::-1].index(call) for call in calls)}
    assert len(moments) > 30
    for moment in moments:
        numbers = count()
        model = fit_on(remote(2, lambda *_: next(numbers) == moment), table, **settings)  # noqa: B023
        np.testing.assert_equal(model.state(), expected.state(), err_msg=str(calls[moment]))


def test_workers_that_are_lost_for_ever_end_the_fit(fit_on, remote):
    with pytest.raises(fw.FieldwiseError, match="Workers were lost 11 times"):
        fit_on(remote(2, lambda _, method: method == "merge"), TRAIN[:100])


def test_a_stopped_driver_goes_on_from_its_checkpoint(fit_on, tmp_path, monkeypatch):
    class Stopping(Progress):
        def epoch(self, record):
            epochs.append(record["epoch"])
            if epochs == [1, 2, 3]:
                raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    epochs, settings = [], {"max_epochs": 4, "checkpoint": tmp_path / "progress", "progress": Stopping()}
    with pytest.raises(KeyboardInterrupt):
        fit_on(3, TRAIN[:600], **settings)
    np.testing.assert_equal(fit_on(3, TRAIN[:600], **settings).state(), fit_on(3, TRAIN[:600], max_epochs=4).state())
    assert epochs == [1, 2, 3, 3, 4]


def test_divergence_is_an_error(fit_on):
    with pytest.raises(fw.FieldwiseError, match="diverged"):
        fit_on(2, clicks(600).drop("clicked"), "score", solver="sgd", learning_rate=1000.0)


def test_the_result_is_an_ordinary_model_file(fit_on, tmp_path):
    fit_on(2, TRAIN, solver="ftrl").save(tmp_path / "model.fw")
    estimator = fw.load(tmp_path / "model.fw").partial_fit(TRAIN[:100], "clicked")
    assert estimator.score(VALID, VALID["clicked"]) > 0.75
