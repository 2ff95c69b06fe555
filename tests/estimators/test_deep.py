import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import scipy.sparse
import torch
from estimator_suite import EstimatorSuite, every_kind
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import QUICK, clicks, raw_scores, task_for
from torch import nn

import fieldwise as fw
from fieldwise.models.factorization import Factorization
from fieldwise.training import checkpoints
from fieldwise.training.data import dataset
from fieldwise.training.solvers.deep import devices
from fieldwise.training.solvers.deep.solver import DeepSolver
from fieldwise.training.solvers.deep.updates import LazyVectors

TABLES = {"n_factors": 4, "learning_rate": 0.003, "l2": 1.0, "max_epochs": 2, "batch_size": 64, "n_jobs": 1}
TABLES |= {"early_stopping": False, "device": "cpu"}
SMALL = TABLES | {"hidden_units": (16,)}
NETWORKS = ["mlp", "nfm", "xdeepfm", "dcnv2", "finalmlp", "fm", "ffm"]


class Product(nn.Module):
    def __init__(self, n_fields, n_factors):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.LazyLinear(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1))
        self.unused = nn.Parameter(torch.ones(n_fields))
        self.scale = torch.ones(n_factors)  # in no state_dict

    def forward(self, e):
        return self.layers(e) + (e[:, 0] * e[:, 1] * self.scale).sum(1, keepdim=True)


def deep(network, kind=fw.DeepClassifier, **settings):
    return kind(network, **(TABLES if network in ("fm", "ffm", Product) else SMALL) | settings)


class TestSuite(EstimatorSuite):
    tolerance = 1e-5

    @pytest.fixture(
        params=[
            fw.DeepFMClassifier(**SMALL),
            fw.DeepFMRegressor(**SMALL, batch_norm=False),
            fw.WideDeepClassifier(**SMALL),
            fw.WideDeepRegressor(**SMALL),
            deep("nfm"),
            deep("ffm", fw.DeepRegressor),
        ],
        ids=lambda estimator: type(estimator).__name__,
    )
    def estimator(self, request):
        return clone(request.param)


def expected_failures(_):
    stochastic = "a weight of 2 makes one large step, where a repeated row makes two small ones"
    return {
        "check_sample_weight_equivalence_on_dense_data": stochastic,
        "check_sample_weight_equivalence_on_sparse_data": stochastic,
    }


@parametrize_with_checks(
    [fw.DeepFMClassifier(**SMALL | {"max_epochs": 5}), deep("dcnv2", fw.DeepRegressor, max_epochs=8)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("network", [*NETWORKS, Product])
def test_every_network_learns_from_every_kind_and_goes_on_after_a_load(network, tmp_path):
    estimator = deep(network, max_epochs=5)
    X, y = task_for(estimator, 1000)
    X, columns = every_kind(X)
    estimator.set_params(columns=columns).fit(X[:700], y[:700]).save(tmp_path / "model.fw")
    assert estimator.score(X[700:], y[700:]) > 0.62
    loaded = fw.load(tmp_path / "model.fw", network=None if isinstance(network, str) else network)
    copies = [loaded.set_params(n_jobs=estimator.n_jobs), pickle.loads(pickle.dumps(estimator))]
    expected = raw_scores(estimator.partial_fit(X[700:], y[700:]), X)
    for copy in copies:
        assert copy.network == network
        np.testing.assert_array_equal(raw_scores(copy.partial_fit(X[700:], y[700:]), X), expected)


def labelled(columns, scores, rng):
    X = pl.DataFrame(columns)
    return X, (rng.random(len(X)) < 1 / (1 + np.exp(-scores))).astype(int)


def held_out_loss(estimator, X, y):
    return log_loss(y[:1000], estimator.fit(X[1000:], y[1000:]).predict_proba(X[:1000]))


def test_deep_models_find_a_three_way_interaction_that_the_fm_cannot():
    rng = np.random.default_rng(0)
    ids = rng.integers(8, size=(4, 7000))
    X, y = labelled({f"id_{i}": ids[i] for i in range(4)}, 3 * np.prod(ids[:3] % 2 * 2 - 1, 0), rng)
    assert held_out_loss(fw.FMClassifier(**QUICK | {"max_epochs": 30, "early_stopping": True}), X, y) > 0.67
    for kind in fw.DeepFMClassifier, fw.WideDeepClassifier:
        assert held_out_loss(kind(hidden_units=(64, 32), early_stopping=False, n_jobs=1), X, y) < 0.35


def test_attention_finds_the_one_past_item_that_decides_the_click():
    rng = np.random.default_rng(0)
    items, seen = rng.integers(40, size=5000), rng.integers(40, size=(5000, 10))
    columns = {"item": items, "seen": seen.tolist()}
    X, y = labelled(columns, np.where((seen == items[:, None]).any(1), 3, -3), rng)
    columns = {"item": fw.Categorical(), "seen": fw.Sequence(vocabulary="item")}
    estimator = fw.DeepFMClassifier(hidden_units=(32,), columns=columns, early_stopping=False, n_jobs=1)
    attention, mean = (held_out_loss(estimator.set_params(pooling=pooling), X, y) for pooling in ("auto", "mean"))
    assert attention < 0.33 and mean > attention + 0.15


def test_a_candidate_is_the_shared_vocabulary_or_the_item_column():
    X, y = task_for(fw.DeepFMClassifier(), 100)
    X, columns = every_kind(X)
    columns |= {"own": fw.Sequence(source="seen")}
    for item, sequences in (None, {"seen", "past"}), ("item", {"seen", "past", "own"}):
        model = fw.DeepFMClassifier(**SMALL, columns=columns, user=item and "user", item=item).fit(X, y)
        pairs = {tuple(model.field_names_[i] for i in pair) for pair in model._model.scorer.architecture.attention}
        assert pairs == {(sequence, "item") for sequence in sequences}


def test_the_wide_part_alone_has_the_crosses_and_l1_makes_it_sparse():
    X, y = task_for(fw.WideDeepClassifier())
    dense, sparse = (fw.WideDeepClassifier(**SMALL, l1=l1).fit(X, y) for l1 in (0.0, 1.0))
    assert set(sparse.field_names_[4:]) == {"city×item", "city×user", "item×user"}
    crossed = np.array([" × " in name for name in sparse.feature_names_])
    assert len(sparse._model.scorer.vectors) == np.count_nonzero(~crossed)
    assert dense._model.scorer.weights[crossed].all()
    assert 0.05 < np.mean(sparse._model.scorer.weights[crossed] != 0) < 0.75
    named = fw.WideDeepClassifier(**SMALL, columns={"mine": fw.Cross("user", "city")}).fit(X, y)
    assert named.field_names_[4:] == ["mine"]


@pytest.mark.parametrize("kinds", [(fw.FMClassifier, fw.DeepFMClassifier), (fw.FMRegressor, fw.DeepFMRegressor)])
def test_deepfm_starts_as_the_fm_that_it_is_given(kinds, tmp_path):
    X, y = task_for(kinds[0]())
    X, columns = every_kind(X.drop("price").with_columns(price=9.0))
    columns = {name: columns[name] for name in ("item", "tags", "seen")} | {"at": fw.Ignore()}
    fm = kinds[0](**QUICK | {"n_factors": 3}, columns=columns).fit(X, y)
    fm.save(tmp_path / "fm.fw")
    still = {"learning_rate": 1e-12, "max_epochs": 1, "early_stopping": False, "columns": fm.columns_}
    for init in fm, tmp_path / "fm.fw":
        # Other rows number their features otherwise, and scale the target otherwise.
        started = clone(kinds[1](init=init, **still)).fit(X[:99:-1], y[:99:-1])
        assert started.best_params_["n_factors"] == 3
        np.testing.assert_allclose(raw_scores(started, X[100:]), raw_scores(fm, X[100:]), atol=1e-4)


def test_an_fm_that_does_not_suit_is_refused():
    X, y = task_for(fw.FMClassifier(), 100)
    fm = fw.FMClassifier(**QUICK).fit(X, y)
    for estimator, table, message in [
        (fw.DeepFMClassifier(init=fw.FMClassifier()), X, "not fitted"),
        (fw.DeepFMClassifier(init=fw.FFMClassifier(**QUICK).fit(X, y)), X, "must be a fitted FM"),
        (fw.DeepFMClassifier(8, init=fm), X, "the FM in init has 4"),
        (fw.DeepFMRegressor(init=fm), X, "but this fit is for the loss squared_error"),
        (fw.DeepFMClassifier(init=fm), X.rename(str.upper), "none of this table's features"),
        (fw.DeepClassifier("mlp", init=fm), X, "does not apply to mlp"),
    ]:
        with pytest.raises(fw.FieldwiseError, match=message):
            estimator.fit(table, y)


class Unpooled(nn.Module):
    def __init__(self, n_fields, n_factors):
        super().__init__()

    def forward(self, e):
        return e


def test_a_file_with_a_users_network_needs_its_class(tmp_path, cli):
    X, y = task_for(fw.DeepClassifier(), 100)
    deep(Product).fit(X, y).save(path := tmp_path / "own.fw")
    for network, message in (None, "own network, 'Product'"), (Unpooled, "Pass the class Product"), ("mlp", "subclass"):
        with pytest.raises(fw.FieldwiseError, match=f"{message}|returned shape"):
            fw.load(path, network=network)
    X.write_csv("rows.csv")
    assert "network=TheClass" in cli("predict", path, "rows.csv", status=2).err
    assert "custom" in cli("inspect", path).out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "resnet"}, "network must be"),
        ({"network": Product(2, 2)}, "not an instance"),
        ({"network": nn.ReLU}, r"__init__\(self, n_fields, n_factors\)"),
        ({"network": Unpooled}, r"returned shape \(2, 4, 16\)"),
        ({"network": "fm", "hidden_units": (8,)}, "hidden_units does not apply"),
        ({"l1": 1.0}, "l1 does not apply"),
        ({"n_factors": 0}, "at least 1 factor"),
        ({"hidden_units": 64}, "hidden_units must list"),
        ({"hidden_units": ()}, "hidden_units must list"),
        ({"hidden_units": (8, 0)}, "Each of hidden_units"),
        ({"hidden_units": (2**16,) * 64}, "bytes"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_norm": "yes"}, "batch_norm"),
        ({"pooling": "max"}, "pooling must be"),
        ({"pooling": "attention"}, "needs a sequence"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"learning_rate": 1000.0, "l2": 0.0}, "diverged.*Lower it"),
    ],
)
def test_bad_settings_name_their_remedy(settings, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.DeepClassifier(**settings).fit(*task_for(fw.DeepClassifier(), 100))


@pytest.mark.parametrize("network", ["deepfm", "widedeep", "ffm"])
def test_empty_rows_and_unknown_ids_score_as_a_row_of_zeros(network):
    X = scipy.sparse.csr_array(np.array([[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 2, 0], [0, 0, 0, 0]] * 5, float))
    estimator = deep(network, batch_size=1).fit(X, [1, 0, 1, 1] * 5)
    scores = raw_scores(estimator, scipy.sparse.csr_array(np.array([[0, 0, 0, 0], [0, 3.0, 0, 1]])))
    assert np.isfinite(scores).all() and scores[0] == pytest.approx(scores[1], abs=1e-6)


def test_weights_and_the_sampling_rate_undo_sampling():
    X, y = pl.DataFrame({"city": ["Oslo"] * 109}), np.arange(109) < 10
    weighted = fw.DeepFMClassifier(hidden_units=(8,), early_stopping=False).fit(X, y, np.where(y, 1, 10))
    sampled = fw.DeepFMClassifier(hidden_units=(8,), early_stopping=False, negative_sampling_rate=0.1).fit(X, y)
    for estimator in weighted, sampled:
        assert estimator.predict_proba(X[:1])[0, 1] == pytest.approx(0.01, abs=0.003)


def test_an_fm_trained_on_pytorch_is_a_plain_fm():
    X, y = task_for(fw.DeepClassifier())
    estimator = deep("fm", early_stopping=True).fit(X, y, eval_set=(X, y))
    assert isinstance(estimator._model.scorer, Factorization)
    best = min(record["valid_loss"] for record in estimator.history_)
    assert log_loss(y, estimator.predict_proba(X)) == pytest.approx(best, abs=1e-6)


def test_the_chosen_settings_repeat_the_fit():
    X, y = task_for(fw.DeepFMClassifier(), 300)
    first = fw.DeepFMClassifier(hidden_units=(8,), max_epochs=6, n_jobs=1).fit(X, y)
    again = clone(first).set_params(**first.best_params_, columns=first.columns_).fit(X, y)
    assert first.best_params_["max_epochs"] > 2
    np.testing.assert_array_equal(raw_scores(again, X), raw_scores(first, X))


def test_a_killed_fit_goes_on_from_its_checkpoint_to_the_same_bits(tmp_path, monkeypatch):
    X, y = task_for(fw.DeepFMClassifier(), 400)
    monkeypatch.setattr("fieldwise.training.solvers.deep.solver.Vectors", LazyVectors)
    monkeypatch.setattr("fieldwise.training.solvers.deep.schedule._STEPS_TO_START", 100)
    settings = SMALL | {"max_epochs": 12, "batch_size": 8, "early_stopping": True}
    estimator, valid = fw.WideDeepClassifier(**settings), task_for(fw.DeepFMClassifier(), 100, seed=1)
    expected, epoch, seen = clone(estimator).fit(X, y, eval_set=valid), DeepSolver.epoch, []

    def killed_once(solver, number, progress):
        seen.append((number, solver.rate_share))
        if len(seen) == expected.n_iter_:
            raise KeyboardInterrupt
        return epoch(solver, number, progress)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    monkeypatch.setattr(DeepSolver, "epoch", killed_once)
    with pytest.raises(KeyboardInterrupt):
        estimator.set_params(checkpoint=tmp_path / "checkpoint").fit(X, y, eval_set=valid)
    estimator.fit(X, y, eval_set=valid)
    assert seen[-1] == seen[-2] and seen[-1][1] < 1
    assert estimator.history_ == expected.history_
    np.testing.assert_array_equal(raw_scores(estimator, X), raw_scores(expected, X))


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_streamed_and_resident_rows_are_each_learnt_once_an_epoch(as_on_a_gpu, monkeypatch):
    """On the CPU, this also runs what a GPU would: chunks that stay, and bfloat16."""
    for name, value in {"RESIDENT_BYTES": 0, "BUFFER_BYTES": 2**14, "_PIECE_ENTRIES": 256}.items():
        monkeypatch.setattr(dataset, name, value)
    monkeypatch.setattr(devices, "room_for_rows", lambda device: 2**30 * as_on_a_gpu)
    monkeypatch.setattr(devices, "mixed_precision", lambda device: torch.autocast("cpu", torch.bfloat16, as_on_a_gpu))
    gradients, targets, solvers = DeepSolver.gradients, [], set()

    def noted(solver, batch):
        targets.extend(batch.targets.tolist())
        solvers.add(solver)
        return gradients(solver, batch)

    monkeypatch.setattr(DeepSolver, "gradients", noted)
    X, y = task_for(estimator := fw.DeepFMRegressor(**SMALL), 1000)
    assert estimator.fit(X, y).score(X, y) > 0.5
    assert (len(solvers.pop().feed.resident) > 1) == as_on_a_gpu
    for epoch in targets[:1000], targets[1000:]:
        np.testing.assert_allclose(np.sort(epoch), np.sort((y - y.mean()) / y.std()), atol=1e-5)
    assert targets[:1000] != targets[1000:]


def test_a_model_from_a_gpu_that_is_not_there_predicts_and_updates(tmp_path):
    X, y = task_for(fw.DeepFMClassifier(), 100)
    estimator = fw.DeepFMClassifier(**SMALL).fit(X, y)
    estimator._model.settings["device"] = "cuda:99"
    estimator.save(tmp_path / "model.fw")
    assert fw.load(tmp_path / "model.fw").partial_fit(X, y).score(X, y) > 0.5


@pytest.mark.parametrize("network", ["deepfm", Product])
def test_threads_agree_and_the_users_torch_state_is_left_alone(network):
    X, y = task_for(fw.DeepClassifier(), 200)
    n_threads, generator = torch.get_num_threads(), torch.get_rng_state()
    with torch.no_grad():
        expected = raw_scores(estimator := deep(network).fit(X, y), X)
    raw_scores(pickle.loads(pickle.dumps(estimator)).set_params(n_jobs=n_threads + 1), X)
    fresh = pickle.loads(pickle.dumps(estimator))
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(lambda i: raw_scores(deep(network).fit(X, y) if i % 2 else fresh, X), range(6)):
            np.testing.assert_array_equal(scores, expected)
    assert torch.get_num_threads() == n_threads and torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("model", ["deepfm", "widedeep"])
def test_the_commands_train_repeat_update_and_predict(model, cli, tmp_path):
    clicks(300).drop("score").write_csv("rows.csv")
    flags = "--target", "clicked", "--model", model, "--hidden-units", 8, 4, "--epochs", 3, "--threads", 1
    cli("train", "rows.csv", *flags, "-o", "first.fw")
    assert fw.load("first.fw").l1 == type(fw.load("first.fw"))().l1
    (tmp_path / "again.toml").write_text(cli("inspect", "first.fw", "--config").out)
    cli("train", "rows.csv", "--config", "again.toml", "--threads", 1, "-o", "again.fw")
    predictions = cli("predict", "first.fw", "rows.csv").out
    assert cli("predict", "again.fw", "rows.csv").out == predictions
    cli("update", "first.fw", "rows.csv", "-o", "first.fw")
    assert cli("predict", "first.fw", "rows.csv").out != predictions


def test_without_pytorch_a_model_can_be_inspected_and_one_message_says_what_to_install(tmp_path):
    table = clicks(100).drop("score")
    table.write_csv(tmp_path / "rows.csv")
    fw.DeepFMClassifier(**SMALL).fit(table, "clicked").save(tmp_path / "deep.fw")
    deep("ffm").fit(table, "clicked").save(tmp_path / "ffm.fw")
    script = """if True:
        import sys
        sys.modules["torch"] = None
        from fieldwise.cli.app import run
        train = "train rows.csv --target clicked --model deepfm -o new.fw"
        commands = "inspect deep.fw", "predict ffm.fw rows.csv", "predict deep.fw rows.csv", train
        print([run(command.split()) for command in commands])"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.endswith("[0, 0, 2, 2]\n")
    assert result.stderr.count("pip install 'fieldwise[deep]'") == 2


@pytest.mark.parametrize("kind", [fw.DeepFMClassifier, fw.WideDeepClassifier])
def test_the_criteo_sample_trains(kind, real_data):
    path = real_data / "formats" / "criteo_sample.txt"
    estimator = kind(hidden_units=(32,), max_epochs=10, n_jobs=1).fit(path, "label")
    y = pl.read_csv(path)["label"].to_numpy()
    assert log_loss(y, estimator.predict_proba(path)) < log_loss(y, np.full(len(y), y.mean()))
