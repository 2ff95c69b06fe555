import json
import os
import resource
import signal

import numpy as np
import pytest
import safetensors
from support import QUICK, clicks

import fieldwise as fw
from fieldwise.models import archive

TABLE = clicks(100).drop("score")


@pytest.fixture(scope="module")
def model():
    return fw.FMClassifier(**QUICK).fit(TABLE, "clicked")


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.fw")
    return tmp_path / "model.fw"


def test_it_is_safetensors_with_one_json_key(model, path):
    with safetensors.safe_open(path, "numpy") as file:
        ((key, text),) = file.metadata().items()
        header = json.loads(text)
        weights = file.get_tensor(header["model"]["scorer"]["weights"]["$tensor"])
    assert key == "fieldwise" and header["format_version"] == 2
    np.testing.assert_array_equal(weights[0], model.coef_)


def test_any_flipped_byte_or_cut_is_detected(path):
    whole = path.read_bytes()
    places = [*range(0, 120), *np.random.default_rng(0).integers(len(whole), size=60), len(whole) - 1]
    damaged = [whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in places]
    for content in [*damaged, whole[: len(whole) // 2], whole + b"\0", b""]:
        path.write_bytes(content)
        with pytest.raises(fw.FieldwiseError, match="damaged"):
            fw.load(path)


def test_a_full_disk_leaves_the_old_file(model, path):
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(fw.FieldwiseError, match="unchanged"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_a_missing_folder_is_named(model, tmp_path):
    with pytest.raises(fw.FieldwiseError, match="does not exist"):
        model.save(tmp_path / "absent" / "model.fw")


def test_the_file_has_the_permissions_of_any_new_file(path):
    (path.parent / "other").touch()
    assert os.stat(path).st_mode == os.stat(path.parent / "other").st_mode  # noqa: PTH116


def test_a_newer_format_asks_for_an_upgrade(model, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 3)
        model.save(path)
    with pytest.raises(fw.FieldwiseError, match="Upgrade"):
        fw.load(path)


def test_parameters_that_do_not_fit_the_encoder_are_refused(path):
    state = archive.read(path, "model")
    state["scorer"] |= {name: state["scorer"][name][:, :-1] for name in ("weights", "factors")}
    archive.write(path, "model", state)
    with pytest.raises(fw.FieldwiseError, match="the weights should have the shape"):
        fw.load(path)
