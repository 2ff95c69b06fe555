"""On a real local Ray. By hand: python benchmarks/isolated.py pytest tests/distributed/ray_cases.py"""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import ray
import torch
from sklearn.metrics import log_loss
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.distributed import cluster, pool, scoring
from fieldwise.distributed.dispatch import fit_anywhere
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings

FLAGS = "--target clicked --factors 4 --learning-rate 0.1 --l2 0.01 --no-early-stopping --workers 2"
SLOW = pytest.mark.skipif(
    "FIELDWISE_SLOW" not in os.environ, reason="a Ray Train run takes a minute; set FIELDWISE_SLOW=1"
)
VALID = clicks(2000, 9).drop("score")


@pytest.fixture(autouse=True, scope="module")
def inside(isolated):
    isolated.require_inside()


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """Three files for two workers, under a relative path."""
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    for day in range(3):
        clicks(1001, day).drop("score").write_parquet(f"logs/{day}.parquet")
    return "logs/*.parquet"


def own_processes(title):
    return [child for child in psutil.Process().children(recursive=True) if title in " ".join(child.cmdline()[:1])]


def assert_same_weights(model, expected):
    np.testing.assert_equal(model.scorer.state(), expected.scorer.state())
    np.testing.assert_equal(model.optimizer, expected.optimizer)


def test_the_command_starts_a_local_ray_and_stops_it(cli, logs, fit_on):
    result = cli("train", logs, *FLAGS.split(), "--epochs", 3, "--model", "ffm", "-o", "ads.fw")
    assert "Workers: 2" in result.err
    assert not ray.is_initialized()
    assert not own_processes("raylet")
    assert_same_weights(Model.load("ads.fw"), fit_on(2, logs, model="ffm"))


class TestOnARunningRay:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def running(cls, inside):
        ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
        yield
        ray.shutdown()

    @pytest.fixture(autouse=True)
    def frees_its_cpus(self, running):
        yield
        group = ray.util.placement_group([{"CPU": 2}])
        is_free = group.wait(30)
        ray.util.remove_placement_group(group)
        if not is_free:
            pytest.exit("A fit has left CPUs reserved, so later ones would wait for ever.", 1)

    def test_a_worker_killed_in_mid_epoch(self, logs, fit_on):
        class Killing(Progress):
            def stage(self, name, total=None):
                self.name, self.n_rows = name, 0

            def advance(self, n_rows):
                self.n_rows += n_rows
                if self.name == "Epoch 2" and 500 < self.n_rows < 2500 and not events:
                    own_processes("ray::_Worker")[0].kill()
                    events.append("killed")

            def note(self, text):
                events.extend(["replaced"] * ("A worker was lost" in text))

        events = []
        model = fit_anywhere(Labelled.of(logs, "clicked"), Settings(**QUICK, workers=2), None, Killing())
        assert events == ["killed", "replaced"]
        assert_same_weights(model, fit_on(2, logs))

    def test_a_killed_driver_goes_on_from_its_checkpoint(self, cli, logs, fit_on):
        driver = """
import os, sys
from fieldwise.cli.app import run
from fieldwise.training import checkpoints
from fieldwise import console
checkpoints.SECONDS_BETWEEN = 0
console.ConsoleProgress.epoch = lambda _, record: record["epoch"] < 3 or os.kill(os.getpid(), 9)
run(sys.argv[1:])
"""
        arguments = ["train", logs, *FLAGS.split(), "--epochs", "4", "-o", "ads.fw"]
        address = ["--ray-address", ray.get_runtime_context().gcs_address]
        assert subprocess.run([sys.executable, "-c", driver, *arguments, *address]).returncode == -signal.SIGKILL
        assert Path("ads.fw.checkpoint").exists() and not Path("ads.fw").exists()
        assert "Going on after epoch 2" in cli(*arguments).err
        assert not Path("ads.fw.checkpoint").exists()
        assert_same_weights(Model.load("ads.fw"), fit_on(2, logs, max_epochs=4))

    def test_an_estimator_at_its_defaults_on_a_frame(self):
        train = clicks(3000).drop("score")
        shared = fw.FMClassifier(workers=2).fit(train.drop("clicked"), train["clicked"])
        alone = fw.FMClassifier(solver="adagrad").fit(train, "clicked")
        losses = [log_loss(VALID["clicked"], model.predict_proba(VALID)) for model in (shared, alone)]
        assert losses[0] < losses[1] + 0.01
        assert ray.is_initialized()

    @pytest.mark.parametrize("model", ["fm", pytest.param("deepfm", marks=SLOW)])
    def test_a_mistake_on_a_worker_is_one_plain_message(self, cli, logs, model):
        clicks(1001).with_columns(clicked=pl.Series([1] * 1000 + [None])).write_parquet("logs/1.parquet")
        error = cli("train", logs, *FLAGS.split(), "--model", model, "-o", "ads.fw", status=2).err
        assert error.splitlines()[-1].startswith("error: logs/1.parquet, row 1001")
        assert "Traceback" not in error

    def test_more_workers_than_the_cluster_has_room_for(self, logs, monkeypatch):
        monkeypatch.setattr(cluster, "SECONDS_TO_GROW", 1)
        with pytest.raises(fw.FieldwiseError, match="3 workers need 1 CPU each"):
            fw.FMClassifier(workers=3).fit(logs, "clicked")

    def test_predictions_are_written_in_parallel_and_outlive_a_worker(self, cli, logs, monkeypatch):
        writer, estimator = scoring._writer, fw.FMClassifier(**QUICK).fit(logs, "clicked")
        estimator.save("ads.fw")

        def dying_once(write, job):
            if job[1].name == "1.parquet" and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            write(job)

        monkeypatch.setattr(scoring, "_writer", lambda *given: partial(dying_once, writer(*given)))
        cli("predict", "ads.fw", logs, "--workers", 2, "--keep", "user", "-o", "scores")
        assert Path("died").exists()
        for day in range(3):
            table, written = (pl.read_parquet(f"{folder}/{day}.parquet") for folder in ("logs", "scores"))
            assert written["user"].equals(table["user"])
            np.testing.assert_array_equal(written["prediction"], estimator.predict_proba(table)[:, 1])

    def test_after_an_error_the_items_begun_are_finished_and_no_more(self, logs, monkeypatch):
        cause_of = cluster.cause_of

        def work(name):
            if name == "bad":
                raise fw.FieldwiseError("a bad item")
            while not Path("noticed").exists():
                time.sleep(0.05)
            time.sleep(0.5)
            Path(name).touch()

        def noticing(error):
            Path("noticed").touch()
            return cause_of(error)

        monkeypatch.setattr(cluster, "cause_of", noticing)
        with pytest.raises(fw.FieldwiseError, match="a bad item"):
            pool.work_through(["bad", "begun", "later"], lambda: work, n_workers=2, n_cpus=1)
        assert Path("begun").exists() and not Path("later").exists()

    def test_workers_take_turns_where_there_is_room_for_one(self, logs):
        pool.work_through(["a", "b", "c"], lambda: lambda name: Path(name).touch(), n_workers=2, n_cpus=2)
        assert all(Path(name).exists() for name in "abc")

    @SLOW
    def test_ray_train_replaces_a_killed_worker(self, logs, capfd):
        class Dying(torch.nn.Module):
            """The second worker dies in the third epoch, the first time."""

            def __init__(self, n_fields, n_factors):
                super().__init__()
                self.linear, self.n_steps = torch.nn.Linear(n_fields * n_factors, 1), 0
                if torch.distributed.is_initialized():
                    from fieldwise.training import checkpoints

                    checkpoints.SECONDS_BETWEEN = 0

            def forward(self, vectors):
                self.n_steps += self.training
                is_second = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
                if is_second and self.n_steps == 60 and not Path("died").exists():
                    Path("died").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                return self.linear(vectors.flatten(1))[:, 0] + (vectors[:, 0] * vectors[:, 1]).sum(1)

        settings = QUICK | {"network": Dying, "learning_rate": 0.003, "max_epochs": 6, "batch_size": 128}
        shared = fw.DeepClassifier(**settings, workers=2, checkpoint="progress", verbose=True).fit(logs, "clicked")
        notes = capfd.readouterr().err
        assert "A worker was lost" in notes and "Going on after epoch 2" in notes
        assert not Path("progress").exists()
        alone = fw.DeepClassifier(**settings).fit(logs, "clicked")
        losses = [log_loss(VALID["clicked"], model.predict_proba(VALID)) for model in (shared, alone)]
        assert losses[0] < min(losses[1] + 0.01, 0.55)
        shared.save("deep.fw")
        np.testing.assert_array_equal(fw.load("deep.fw", network=Dying).predict(VALID), shared.predict(VALID))
