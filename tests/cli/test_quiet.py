import io

import numpy as np
import polars as pl
import pytest

import fieldwise as fw
from fieldwise import console

TRAIN = "train", "rows.csv", "--target", "y", "-o", "my model.fw", "--factors", 2, "--learning-rate", 0.05, "--l2", 1


def rows(n_columns, is_noise=False):
    X = np.random.default_rng(0).normal(size=(3000, n_columns + 1)).round(2)
    return pl.DataFrame(X[:, 1:]).with_columns(y=X[:, 0] + (0 if is_noise else X[:, 1]) > 0)


def test_a_log_is_short_and_ends_in_what_to_do_next(cli):
    rows(40).write_csv("rows.csv")
    flags = *TRAIN, "--epochs", 40, "--patience", 40, "--eval-metric", "auc"
    quiet, verbose = cli(*flags), cli(*flags, "--verbose")
    assert len((quiet.err + quiet.out).splitlines()) <= 30 and quiet.err.count("epoch ") == 1
    assert all(text in quiet.out for text in ("for a constant", "\nauc", "fieldwise evaluate 'my model.fw'"))
    assert "no better" not in quiet.out
    assert verbose.err.count("valid auc") == 40 and "column_39" in verbose.err


def test_a_model_of_noise_says_that_it_is_no_better_than_a_constant(cli):
    rows(3, is_noise=True).write_csv("rows.csv")
    assert "no better than a constant" in cli(*TRAIN).out
    with pytest.warns(fw.FieldwiseWarning, match="no better than a constant"):
        fw.FMClassifier(2, learning_rate=0.05, l2=1).fit("rows.csv", "y")


def test_a_long_fit_shows_ever_fewer_epochs_in_a_log(monkeypatch):
    seconds = iter(range(0, 36_001, 10))
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": lambda: next(seconds)}))
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    progress = console.ConsoleProgress()
    for epoch in range(1, 3601):
        progress.epoch({"epoch": epoch, "train_loss": 0.5})
    assert [int(line.split()[1]) for line in log.getvalue().splitlines()] == [1, 4, 16, 64, 256, 1024]
