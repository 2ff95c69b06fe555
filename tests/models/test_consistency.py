"""A model file with a right checksum is still refused if its arrays disagree."""

from pathlib import Path

import numpy as np
import pytest

import fieldwise as fw
from fieldwise.models import archive

MODELS = sorted((Path(__file__).parents[1] / "fixtures" / f"v{archive.FORMAT_VERSION}").glob("*.fw"))
CHECKED_ON_USE = ("scorer", "parameters"), ("extras", "interactions")
# A timestamp's edges count only if it has the part "elapsed", and the others may have any length.
FREE = "edges", "remembered"


def arrays_in(value, place=()):
    if isinstance(value, np.ndarray):
        yield place, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from arrays_in(item, (*place, key))


def with_array(value, place, array):
    if not place:
        return array
    copy = value.copy()
    copy[place[0]] = with_array(value[place[0]], place[1:], array)
    return copy


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)

    def call(state, place, array):
        archive.write(tmp_path / "model.fw", "model", with_array(state, place, array))
        return fw.load(tmp_path / "model.fw")

    return call


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_any_array_cut_short_is_refused(path, load):
    state, accepted = archive.read(path, "model"), []
    for place, array in arrays_in(state):
        if array.ndim and len(array) and place[:2] not in CHECKED_ON_USE and place[-1] not in FREE:
            try:
                load(state, place, array[:-1])
                accepted.append(place)
            except fw.FieldwiseError:
                pass
    assert accepted == []


@pytest.mark.parametrize(
    ("name", "place", "change"),
    [
        ("ffm", ("background", "features"), lambda features: features + 1000),
        ("ffm", ("background", "features"), lambda features: -features),
        ("ffm", ("background", "fields"), lambda fields: fields + 1),
        ("ffm", ("background", "fields"), lambda fields: fields[::-1]),
        ("ffm", ("background", "offsets"), lambda offsets: offsets[::-1]),
        ("ffm", ("scorer", "factors"), lambda factors: factors[:, :, :-1]),
        ("ffm", ("scorer", "factors"), lambda factors: factors[..., :-1]),
        ("ffm", ("optimizer", "duals"), lambda duals: duals[:, :1]),
        ("deepfm", ("scorer", "vectors"), lambda vectors: vectors.astype(np.float64)),
        ("gibbs", ("extras", "posterior", "draws", "weights"), lambda weights: weights[:, :-1]),
    ],
)
def test_indices_and_shapes_that_do_not_fit_are_refused(load, name, place, change):
    state = archive.read(MODELS[0].with_stem(name), "model")
    array = dict(arrays_in(state))[place]
    load(state, place, array)
    with pytest.raises(fw.FieldwiseError, match="does not hold a model"):
        load(state, place, change(array))


@pytest.mark.parametrize("name", ["widedeep", "ranker"])
def test_what_is_checked_on_use_is_refused_then(load, name):
    state = archive.read(MODELS[0].with_stem(name), "model")
    cut = [(place, a[:-1]) for place, a in arrays_in(state) if place[:2] in CHECKED_ON_USE and a.ndim and len(a)]
    assert cut
    for place, array in cut:
        with pytest.raises(fw.FieldwiseError):
            model = load(state, place, array)
            model.recommend("u1") if name == "ranker" else model.predict(MODELS[0].with_name("rows.parquet"))


def test_implicit_als_needs_a_weight_for_each_pair(load):
    rows = {"user": list("aabbcc"), "item": list("xyyzzx")}
    ranker = fw.FMRanker(2, solver="ials", l2=1.0, max_epochs=1, early_stopping=False, user="user", item="item")
    state, place = ranker.fit(rows, sample_weight=range(1, 7))._model.state(), ("optimizer", "pair_weights")
    load(state, place, weights := state["optimizer"]["pair_weights"])
    with pytest.raises(fw.FieldwiseError, match="do not fit the pairs"):
        load(state, place, weights[:-1])
