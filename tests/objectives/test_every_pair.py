"""One behavioural suite over every pair of a model and a loss."""

import json
import pickle
from functools import cache

import numpy as np
import polars as pl
import pytest
from losses_support import FEATURES, JOBS, estimator_for, fitted, outputs, table_for
from onnx_support import columns_for, exported, predictions

import fieldwise as fw
from fieldwise.explain.report.page import report
from fieldwise.networks.bodies import BODIES
from fieldwise.serving import answers, live, openapi
from fieldwise.training import checkpoints
from fieldwise.training.data import dataset
from fieldwise.training.loop import Run
from fieldwise.training.solvers.sgd import solver

KERNEL_MODELS = ["linear", "fm", "ffm"]
NETWORKS = [name for name in BODIES if name != "custom"]


def pairs(models, losses=JOBS):
    return pytest.mark.parametrize(("model", "loss"), [(model, loss) for model in models for loss in losses])


every_pair = pairs([*KERNEL_MODELS, *NETWORKS])
# The networks differ only in their bodies, so one of them stands for all where the body plays no part.
every_solver = pairs(["fm", "ffm", "deepfm"])
shared = cache(fitted)  # Tests that use it leave the estimator as it is.


def loss_on(estimator, loss, rows):
    value = estimator.evaluate(rows)[JOBS[loss].metric]
    return 1 - value if loss == "lambdarank" else value


@cache
def loss_without_features(loss):
    train, test = (table_for(loss, seed=seed).drop(FEATURES).with_columns(same=pl.lit("x")) for seed in (0, 1))
    return loss_on(fitted("linear", loss, train), loss, test)


@every_pair
def test_it_learns_and_scores_alike_from_a_file_a_pickle_and_dicts(model, loss, tmp_path):
    estimator, rows = shared(model, loss), table_for(loss, seed=1)
    assert loss_on(estimator, loss, rows) < 0.9 * loss_without_features(loss)
    expected = outputs(estimator, rows)
    estimator.save(tmp_path / "model.fw")
    loaded = fw.load(tmp_path / "model.fw")
    assert getattr(loaded, "loss", None) == getattr(estimator, "loss", None)
    for copy in loaded, pickle.loads(pickle.dumps(estimator)):
        np.testing.assert_array_equal(outputs(copy, rows), expected)
    records, tolerance = rows.drop("y").head(5).to_dicts(), 0 if model in KERNEL_MODELS else 1e-5
    np.testing.assert_allclose(outputs(loaded, records), expected[:5], tolerance, tolerance)
    np.testing.assert_allclose(outputs(loaded, records[3]), expected[3:4], tolerance, tolerance)


@pytest.mark.parametrize(
    ("model", "loss"),
    [(model, loss) for model in [*KERNEL_MODELS, "deepfm"] for loss in JOBS]
    + [(model, "softmax") for model in NETWORKS if model != "deepfm"],
)
def test_the_parts_of_an_explanation_add_up_to_the_raw_score(model, loss):
    estimator, rows = shared(model, loss), table_for(loss, seed=1).head(6)
    if hasattr(estimator, "decision_function"):
        raw = estimator.decision_function(rows)
    else:
        links = {"poisson": np.log, "tweedie": np.log, "log_loss": lambda p: np.log(p / (1 - p))}
        raw = links.get(loss, np.array)(estimator.predict(rows))
    for method in ["shapley", "terms"] if model in KERNEL_MODELS else ["auto"]:
        parts = estimator.explain(rows, method=method)
        keys = ["row", "class"] if loss == "softmax" else ["row"]
        totals = parts.group_by(keys, maintain_order=True).agg(pl.sum("contribution"))["contribution"]
        np.testing.assert_allclose(totals, raw.ravel(), atol=1e-4)
        assert np.abs(parts.filter(part="<residual>")["contribution"].to_numpy()).max(initial=0) < 0.1
        assert {f"<{role}>" for role in JOBS[loss].roles if role != "group"} <= set(parts["part"])


@pytest.mark.parametrize(
    ("model", "loss"),
    [(model, loss) for model in KERNEL_MODELS for loss in JOBS] + [("hofm", "softmax"), ("fwfm", "tweedie")],
)
def test_onnx_predicts_the_same(model, loss, tmp_path):
    estimator, rows = shared(model, loss), table_for(loss, seed=1)
    session = exported(estimator, tmp_path)
    np.testing.assert_allclose(predictions(session, columns_for(session, rows)), outputs(estimator, rows), 1e-4, 1e-5)
    if loss == "softmax":
        assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(estimator.classes_)


@every_solver
def test_the_server_answers_the_same(model, loss):
    estimator, rows = shared(model, loss), table_for(loss, seed=1).drop("y").head(4)
    live.warm(estimator._model)
    answer = json.loads(json.dumps(answers.predict(estimator._model, {"rows": rows.to_dicts()})))
    np.testing.assert_allclose(answer.get("probabilities", answer["predictions"]), outputs(estimator, rows), 1e-5)
    if loss == "softmax":
        assert answer["predictions"] == list(estimator.predict(rows)) and answer["classes"] == ["low", "mid", "top"]
    row = openapi.describe(estimator._model, False)["components"]["schemas"]["Row"]
    assert set(row["required"]) == set(rows.columns) - {"query"}


@pairs(["fm", "deepfm"], [loss for loss in JOBS if loss != "softmax"])
def test_ranking_candidates_equals_predicting_them(model, loss):
    estimator, rows = shared(model, loss), table_for(loss, seed=1).drop("y").head(7).with_columns(user=pl.lit("u1"))
    for candidates in rows.drop("user"), rows.drop("user").to_dicts():
        ranked = estimator.rank({"user": "u1"}, candidates)
        np.testing.assert_allclose(ranked["prediction"], outputs(estimator, rows)[ranked["candidate"]], 1e-4, 1e-5)
        assert ranked["prediction"].is_sorted(descending=True)


@pairs(["fm", "ffm", "deepfm", "torch-fm"])
def test_an_update_learns_and_is_the_same_after_a_save(model, loss, tmp_path):
    estimator, new = pickle.loads(pickle.dumps(shared(model, loss))), table_for(loss, seed=2)
    new = new.with_columns(pl.col("city") + " West")
    estimator.save(tmp_path / "model.fw")
    before = loss_on(estimator, loss, new)
    assert loss_on(estimator.partial_fit(new), loss, new) < before
    again = fw.load(tmp_path / "model.fw").set_params(n_jobs=estimator.n_jobs).partial_fit(new)
    np.testing.assert_array_equal(outputs(again, new), outputs(estimator, new))


@pairs(["fm", "ffm"])
def test_any_number_of_threads_gives_the_same_bits(model, loss, monkeypatch):
    for name in "_WORK_PER_BARRIER", "_WORK_PER_START":
        monkeypatch.setattr(solver, name, 1)
    teams, run_together = set(), solver.run_together
    monkeypatch.setattr(solver, "run_together", lambda work, n: (teams.add(n), run_together(work, n)))
    monkeypatch.setattr("fieldwise.training.settings.thread_count", lambda n_jobs: n_jobs)
    rng = np.random.default_rng(0)
    table = table_for(loss, 120).with_columns(**{f"c{i}": rng.choice(["a", "b", "c"], 120) for i in range(30)})
    one, three = (outputs(fitted(model, loss, table, n_jobs=n, max_epochs=1), table) for n in (1, 3))
    assert teams == {1, 3}
    np.testing.assert_array_equal(one, three)


@every_solver
def test_rows_without_weight_count_for_nothing(model, loss):
    good, bad = table_for(loss), table_for(loss, seed=3)
    spoilt = bad.with_columns(pl.col("y").shuffle(0), *(pl.col(name) + 1000 for name in bad.columns if name == "query"))
    table, rows = pl.concat([good, spoilt]), table_for(loss, seed=1)
    weighted = fitted(model, loss, table, np.repeat([3.0, 1e-6], len(good)), max_epochs=4)
    clean, misled = (loss_on(fitted(model, loss, some, max_epochs=4), loss, rows) for some in (good, table))
    assert loss_on(weighted, loss, rows) < max(1.05 * clean, (clean + misled) / 2)


@every_solver
def test_streaming_from_disk_learns_as_well(model, loss, monkeypatch):
    rows = table_for(loss, seed=1)
    in_memory = loss_on(shared(model, loss), loss, rows)
    for name, value in {"RESIDENT_BYTES": 0, "BUFFER_BYTES": 30_000, "_PIECE_ENTRIES": 100}.items():
        monkeypatch.setattr(dataset, name, value)
    assert loss_on(fitted(model, loss), loss, rows) < 1.15 * in_memory + 0.01


@every_solver
def test_a_fit_goes_on_from_its_checkpoint_to_the_same_bits(model, loss, tmp_path, monkeypatch):
    rows, steps, step = table_for(loss, seed=1), [], Run.step
    expected = outputs(shared(model, loss), rows)

    def dying(run, *arguments):
        steps.append(len(run.history))
        if len(steps) == 3:
            raise KeyboardInterrupt
        step(run, *arguments)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(Run, "step", dying)
    with pytest.raises(KeyboardInterrupt):
        fitted(model, loss, checkpoint=tmp_path / "checkpoint")
    np.testing.assert_array_equal(outputs(fitted(model, loss, checkpoint=tmp_path / "checkpoint"), rows), expected)
    assert steps[:4] == [0, 1, 2, 2]


@pytest.mark.parametrize("loss", JOBS)
def test_the_defaults_tune_themselves_and_can_be_repeated(loss):
    job, table, rows = JOBS[loss], table_for(loss), table_for(loss, seed=1)
    estimator = type(estimator_for("fm", loss))(effort="low", **job.parameters or {}).fit(table, "y", **job.roles)
    assert loss_on(estimator, loss, rows) < 0.8 * loss_without_features(loss)
    again = type(estimator)(**estimator.get_params() | estimator.best_params_ | {"columns": estimator.columns_})
    np.testing.assert_array_equal(outputs(again.fit(table, "y", **job.roles), rows), outputs(estimator, rows))


@pytest.mark.parametrize("loss", JOBS)
def test_compare_ranks_the_models_by_the_loss(loss):
    job, settings = (
        JOBS[loss],
        {"learning_rate": 0.1, "l2": 0.1, "n_factors": 4, "max_epochs": 20, "early_stopping": False},
    )
    found = fw.compare(
        table_for(loss, 2400), "y", models=["linear", "fm"], **job.roles, **job.parameters or {}, **settings
    )
    name = "ndcg_loss" if loss == "lambdarank" else job.metric
    assert found.table["model"].to_list() == ["fm", "linear"] and (found.table[f"{name}_margin"] > 0).all()
    assert loss_on(found.best, loss, table_for(loss, seed=1)) == pytest.approx(found.table[name][0], rel=0.35, abs=0.04)


@pytest.mark.parametrize(
    ("loss", "panel"),
    [("softmax", "Confusion"), ("tweedie", "Deviance"), ("quantile", "Coverage"), ("lambdarank", "MAP")],
)
def test_the_report_shows_what_suits_the_loss(loss, panel):
    model = shared("fm", loss)._model
    assert panel in report(model, model.labelled(table_for(loss, seed=1)), "model.fw", "rows.csv")


@pytest.mark.parametrize("loss", JOBS)
def test_the_commands_agree_with_python(loss, cli):
    job, table = JOBS[loss], table_for(loss)
    table.write_parquet("rows.parquet")
    flags = [f"--{name}={value}" for name, value in ((job.parameters or {}) | job.roles).items()]
    steps = ["--factors=4", "--learning-rate=0.1", "--l2=0.1", "--epochs=8", "--no-early-stopping"]
    cli("train", "rows.parquet", "--target", "y", *flags, *steps, "-o", "model.fw")
    estimator = shared("fm", loss)
    assert json.loads(cli("evaluate", "model.fw", "rows.parquet", "--json").out) == estimator.evaluate(table)
    written = pl.read_csv(cli("predict", "model.fw", "rows.parquet").out.encode())
    if loss == "softmax":
        assert written.columns == ["prediction", "probability_low", "probability_mid", "probability_top"]
        assert written.drop_in_place("prediction").to_list() == list(estimator.predict(table))
    np.testing.assert_allclose(written.to_numpy().squeeze(), outputs(estimator, table), 1e-12)

    with open("config.toml", "w") as file:  # noqa: PTH123
        file.write(cli("inspect", "model.fw", "--config").out)
    cli("train", "rows.parquet", "--config", "config.toml", "-o", "again.fw")
    cli("update", "again.fw", "rows.parquet", "-o", "again.fw")
    np.testing.assert_array_equal(
        outputs(fw.load("again.fw"), table), outputs(fw.load("model.fw").partial_fit(table), table)
    )
