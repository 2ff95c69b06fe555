"""Streaming, checkpoints and Ctrl-C."""

import signal
import subprocess
import sys
import time
import traceback
from contextlib import nullcontext

import numpy as np
import pytest
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.rows import Rows
from fieldwise.tables import text
from fieldwise.training import checkpoints
from fieldwise.training.data import dataset
from fieldwise.training.data.dataset import Dataset, Examples, Store
from fieldwise.training.solvers.sgd import solver as gradient


@pytest.fixture
def streaming(monkeypatch):
    for name, value in {"RESIDENT_BYTES": 0, "BUFFER_BYTES": 60_000, "_PIECE_ENTRIES": 100, "_SPOOL_BYTES": 1}.items():
        monkeypatch.setattr(dataset, name, value)
    monkeypatch.setattr(text, "CHUNK_LENGTH", 5000)


def test_an_epoch_visits_every_row_once_in_bounded_chunks(streaming):
    store, numbers = Store(), np.arange(5000)
    data = Dataset(store, store.write(Examples(Rows.of(numbers), numbers, np.ones(5000))))
    chunks = list(data.shuffled(np.random.default_rng(0)))
    visited = np.concatenate([chunk.rows.features[order] for chunk, order in chunks])
    assert sorted(visited) == list(numbers) and abs(np.corrcoef(visited, numbers)[0, 1]) < 0.25
    assert all((chunk.targets == chunk.rows.features).all() and len(chunk) < 1300 for chunk, _ in chunks)


@pytest.mark.parametrize("odd_one", [None, "fields", "values", "offsets"])
def test_stored_rows_come_back_whether_or_not_they_repeat_a_pattern(streaming, odd_one):
    given = {
        "features": np.arange(900),
        "values": np.tile([1, 0.5, 2], 300),
        "offsets": np.arange(301) * 3,
        "fields": np.tile([0, 1, 3], 300),
    }
    if odd_one:
        given[odd_one][200] -= 1
    store = Store()
    pieces = store.write(Examples(Rows.of(**given), np.zeros(300), np.ones(300)))
    assert {piece.period for piece in pieces} == ({0, 3} if odd_one else {3})
    np.testing.assert_equal(store.read(pieces).rows.state(), given)


def test_a_streamed_file_sorted_by_label_trains_as_well_as_a_shuffled_frame(tmp_path, request):
    table, new = (clicks(n, seed).drop("score") for n, seed in ((6000, 0), (2000, 1)))
    columns = {"rated": fw.History("user", "item", mode="all")}
    in_memory = fw.FMClassifier(**QUICK, columns=columns).fit(table, "clicked").score(new, new["clicked"])
    request.getfixturevalue("streaming")
    table.sort("clicked").write_csv(tmp_path / "sorted.csv")
    streamed = fw.FMClassifier(**QUICK, columns=columns).fit(tmp_path / "sorted.csv", "clicked")
    assert streamed.score(new, new["clicked"]) > in_memory - 0.03


def test_files_of_one_name_and_changed_files_share_nothing(tmp_path):
    table = clicks(400).drop("score")
    for folder, rows in ("train", table), ("valid", table.with_columns(1 - table["clicked"])):
        (tmp_path / folder).mkdir()
        rows.write_csv(tmp_path / folder / "data")
    model = fw.FMClassifier(**QUICK).fit(tmp_path / "train/data", "clicked", eval_set=tmp_path / "valid/data")
    assert model.history_[-1]["valid_loss"] > 0.69 > model.history_[-1]["train_loss"]
    (tmp_path / "valid/data").replace(tmp_path / "train/data")
    assert model.fit(tmp_path / "train/data", "clicked").score(table, table["clicked"]) < 0.4


KILLED_RUN = """
import os, signal, sys
from fieldwise.cli.app import run
from fieldwise.training import checkpoints
from fieldwise.training.solvers.sgd import solver as gradient
checkpoints.SECONDS_BETWEEN, epoch, calls = 0, gradient.GradientSolver.epoch, []
def dying(*arguments):
    calls.append(loss := epoch(*arguments))
    return loss if len(calls) < int(sys.argv[1]) else os.kill(os.getpid(), signal.SIGKILL)
gradient.GradientSolver.epoch = dying
run(sys.argv[2:])
"""


@pytest.mark.parametrize(("model", "valid", "fatal_epoch"), [("ffm", ["--valid", "valid.csv"], 3), ("fm", [], 7)])
def test_a_killed_run_goes_on_to_the_same_bits(cli, tmp_path, model, valid, fatal_epoch):
    clicks(8000).drop("score").write_csv("train.csv")
    clicks(300, seed=1).drop("score").write_csv("valid.csv")
    command = ["train", "train.csv", "--target", "clicked", "--model", model, "--dropout", "0.1", *valid]
    command += ["--factors", "4", "--learning-rate", "0.03", "--l2", "0.01", "--epochs", "4", "-o"]
    cli(*command, "unbroken.fw")
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, str(fatal_epoch), *command, "resumed.fw"])
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "resumed.fw").exists()
    assert "Going on after epoch 2" in cli(*command, "resumed.fw").err
    assert (tmp_path / "resumed.fw").read_bytes() == (tmp_path / "unbroken.fw").read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))


def test_a_checkpoint_of_other_rows_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "removed_on_success", nullcontext)
        model = fw.FMRegressor(**QUICK, checkpoint=tmp_path / "run").fit(clicks(100), "score")
    with pytest.warns(fw.FieldwiseWarning, match="other data or settings"):
        model.fit(clicks(100, seed=1), "score")
    np.testing.assert_array_equal(model.coef_, fw.FMRegressor(**QUICK).fit(clicks(100, seed=1), "score").coef_)


def test_ctrl_c_ends_a_fit_inside_an_epoch_and_leaves_no_thread_at_work(monkeypatch, request):
    table, calls, run = clicks(3000).drop("score"), [], gradient.GradientSolver._run

    def interrupted(*arguments):
        calls.append(len(arguments[1].rows.order))
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        run(*arguments)

    monkeypatch.setattr(gradient.GradientSolver, "_run", interrupted)
    monkeypatch.setattr(gradient, "_WORK_PER_CALL", 4000)
    monkeypatch.setattr(gradient, "_WORK_PER_START", 1)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        fw.FMClassifier(**QUICK, n_jobs=2).fit(table, "clicked")
    time.sleep(0.05)
    stacks = [traceback.extract_stack(frame) for frame in sys._current_frames().values()]
    assert sum(calls) < 400 and not any("solvers" in frame.filename for stack in stacks for frame in stack)
