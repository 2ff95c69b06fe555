"""No run loses an input, another run's work or its own."""

import io
import os
import pty
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import polars as pl
import pytest
from support import QUICK, clicks

import fieldwise as fw
from fieldwise import files
from fieldwise.models import archive
from fieldwise.streams import Expendable
from fieldwise.tables.output import write_frames
from fieldwise.training import checkpoints, fit

TABLE = clicks(100).drop("score")
FIT = ["rows.csv", "--target", "clicked", "--factors", 2, "--learning-rate", 0.1, "--l2", 0.1, "--epochs", 2]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("rows.csv")
    Path("cities.csv").write_text("city,size\nOslo,small\nLima,large\nPune,large\n")
    Path("side.toml").write_text('[columns]\ntown = { kind = "sidetable", data = "cities.csv", key = "city" }\n')
    model = fw.FMClassifier(**QUICK, columns={"town": fw.SideTable("cities.csv", "city")})
    model.fit("rows.csv", "clicked").save("model.fw")
    return model


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", *FIT, "--config", "side.toml", "-o", "cities.csv"],
        ["compare", *FIT, "--config", "side.toml", "-o", "cities.csv"],
        ["train", *FIT, "--model", "deepfm", "--init", "model.fw", "-o", "model.fw"],
        ["train", *FIT, "-o", "link.csv"],
        ["train", *FIT, "--checkpoint", "new.fw", "-o", "./new.fw"],
        ["train", *FIT, "--checkpoint", "rows.csv", "-o", "new.fw"],
        ["train", *FIT, "--checkpoint", "model.fw", "-o", "new.fw"],
        ["update", "model.fw", "row*.csv", "-o", "rows.csv"],
        ["predict", "model.fw", "rows.csv", "-o", "model.fw"],
        ["export", "model.fw", "rows.csv", "--format", "libsvm", "-o", "rows.csv"],
    ],
    ids=lambda arguments: " ".join(map(str, [arguments[0], *arguments[-4:]])),
)
def test_no_command_writes_over_its_input(cli, arguments):
    Path("link.csv").symlink_to("rows.csv")
    before = contents()
    assert re.search("would be lost|both the output", cli(*arguments, status=2).err)
    assert contents() == before


def test_no_method_writes_over_its_input(model):
    TABLE.write_csv("more.csv")
    before, loaded = contents(), fw.load("model.fw")
    for write in (
        lambda: model.save("rows.csv"),
        lambda: model.export("cities.csv", format="embeddings"),
        lambda: loaded.export("model.fw", format="embeddings"),
        lambda: loaded.export("rows.csv", "row*.csv", format="libsvm"),
        lambda: loaded.partial_fit("more.csv", "clicked").save("more.csv"),
    ):
        with pytest.raises(fw.FieldwiseError, match="also an input"):
            write()
    assert contents() == before


def test_stdout_may_not_append_to_an_input(cli, monkeypatch):
    with Path("rows.csv").open("a") as appending, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", appending)
        assert "also an input" in cli("predict", "model.fw", "rows.csv", status=2).err


def test_an_open_descriptor_is_appended_to(model):
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log:
        write_frames([pl.DataFrame({"x": [1]})], f"/dev/fd/{log.fileno()}")
        model.save(f"/dev/fd/{log.fileno()}")
    assert Path("log").read_bytes() == b"earlier\nx\n1\n" + Path("model.fw").read_bytes()


def test_a_terminal_is_shown_escapes_and_does_not_act_on_them():
    reader, terminal = pty.openpty()
    write_frames([pl.DataFrame({"ad": ["a\x1b]0;title\x07"]})], f"/dev/fd/{terminal}")
    assert os.read(reader, 100).split() == [b"ad", rb"a\x1b]0;title\x07"]
    os.close(reader), os.close(terminal)


def test_sigterm_ends_the_process_and_leaves_no_unfinished_file():
    script = "import signal, fieldwise.files as f\nwith f.replacing('rows.csv'): signal.raise_signal(signal.SIGTERM)"
    before = contents()
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGTERM
    assert contents() == before


def test_a_fit_removes_only_the_checkpoint_that_it_used(model, monkeypatch):
    archive.write("run", "checkpoint", {"identity": "another run"})
    with pytest.warns(fw.FieldwiseWarning, match="other data or settings"):
        model.set_params(checkpoint="run").fit("rows.csv", "clicked")
    assert archive.read("run", "checkpoint") == {"identity": "another run"}
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    model.set_params(checkpoint="own").fit("rows.csv", "clicked")
    assert not Path("own").exists()


def test_a_file_that_appears_at_the_checkpoint_s_place_is_kept(monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    with checkpoints.removed_on_success("run"):
        checkpoint = checkpoints.Checkpoint(Path("run"))
        Path("run").write_text("notes")
        with pytest.warns(fw.FieldwiseWarning, match="goes on without"):
            checkpoint.save("first", dict)
    assert Path("run").read_text() == "notes"


def test_a_full_disk_costs_neither_the_fit_nor_its_model(cli, monkeypatch, tmp_path):
    def fsync(descriptor):
        if "full" in Path(f"/proc/self/fd/{descriptor}").readlink().parts:
            raise OSError(28, "No space left on device")

    Path("full").mkdir()
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    said = cli("train", *FIT, "-o", "full/new.fw", status=2).err
    assert said.count("goes on without a new checkpoint") == 1 and not any(Path("full").iterdir())
    cli("train", *FIT, "-o", "new.fw")
    assert Path(re.search(r"model is in (.*)\.$", said)[1]).read_bytes() == Path("new.fw").read_bytes()


def test_a_command_trains_with_its_streams_closed():
    command = [sys.executable, "-m", "fieldwise", "train", *map(str, FIT), "-o", "new.fw"]
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *command]).returncode == 0
    assert fw.load("new.fw").n_iter_


def test_a_verbose_fit_outlives_its_stderr(model, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    expected = model.coef_.tolist()
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as broken:
        for stderr in broken, None:
            monkeypatch.setattr(sys, "stderr", stderr)
            assert model.set_params(verbose=True).fit("rows.csv", "clicked").coef_.tolist() == expected


def test_signs_are_respelled_for_a_narrow_encoding():
    stream = io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True)
    Expendable(stream).write("x − 1 × é 東")
    assert written.getvalue().decode("cp1252") == r"x - 1 × é \u6771"


def with_user(name):
    return TABLE.with_columns(user=pl.lit(name))


def test_an_update_does_not_undo_one_that_was_saved_meanwhile():
    first, second = (fw.load("model.fw").partial_fit(with_user(name), "clicked") for name in ("first", "second"))
    first.save("model.fw")
    with pytest.raises(fw.FieldwiseError, match="changed since this update read it"):
        second.save("model.fw")
    first.partial_fit(with_user("third"), "clicked").save("model.fw")
    assert {"user=first", "user=third"} <= set(fw.load("model.fw").feature_names_)


def test_the_command_keeps_an_update_whose_file_was_replaced(cli, monkeypatch, tmp_path):
    def overtaken(*arguments, update=fit.update, **options):
        fw.FMClassifier(**QUICK).fit(with_user("retrained"), "clicked")._model.save("model.fw")
        return update(*arguments, **options)

    monkeypatch.setattr(fit, "update", overtaken)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert "The trained model is in" in cli("update", "model.fw", "rows.csv", "-o", "model.fw", status=2).err
    assert "user=retrained" in fw.load("model.fw").feature_names_


def test_a_second_writer_waits_and_then_holds_the_new_file():
    path, is_waiting, seen = Path("rows.csv"), threading.Event(), []

    def second():
        with files.exclusive(path, is_waiting.set):
            seen.append(path.read_text())

    with files.exclusive(path):
        (thread := threading.Thread(target=second)).start()
        assert is_waiting.wait(30)
        with files.replacing(path) as unfinished:
            unfinished.write_text("first")
    thread.join()
    assert seen == ["first"]
