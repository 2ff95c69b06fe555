"""A forked child gives its result or a message, and never hangs."""

import multiprocessing
import threading
import time

import numpy as np
import pytest
from support import QUICK, clicks

import fieldwise as fw
from fieldwise import forks

pytestmark = [
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
TABLE = clicks(100).drop("score")


def in_a_fork(work):
    def run():
        try:
            sender.send(work())
        except fw.FieldwiseError as error:
            sender.send(str(error))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    (child := context.Process(target=run)).start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    return receiver.recv()


def test_rows_in_memory_are_scored_and_files_and_fits_are_refused(tmp_path):
    TABLE.write_csv(path := tmp_path / "rows.csv")
    model, row = fw.FMClassifier(**QUICK).fit(path, "clicked"), TABLE.row(0, named=True)
    expected = model.decision_function(row).tolist()
    assert in_a_fork(lambda: model.decision_function(row).tolist()) == expected
    X = np.random.default_rng(0).normal(size=(100, 3))
    on_array = fw.FMClassifier(**QUICK).fit(X, TABLE["clicked"])
    expected = on_array.decision_function(X).tolist()
    assert in_a_fork(lambda: on_array.decision_function(X).tolist()) == expected
    for work in lambda: model.predict(path), lambda: model.fit(TABLE, "clicked"):
        assert "spawn" in in_a_fork(work)


def test_work_that_stalls_is_refused_and_slow_work_is_not(monkeypatch):
    def slow():
        until = time.process_time() + 0.7
        while time.process_time() < until:
            pass
        return "done"

    monkeypatch.setattr(forks, "_SECONDS_STALLED", 0.3)
    monkeypatch.setattr(forks, "_had_threads", True)
    assert "spawn" in in_a_fork(forks.watched_after_fork(threading.Event().wait))
    assert in_a_fork(forks.watched_after_fork(slow)) == "done"
