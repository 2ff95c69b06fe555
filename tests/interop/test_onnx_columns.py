"""Words, hashed ids, histories, times and spellings give in a graph what they give in the model."""

import unicodedata
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from onnx_support import assert_same_predictions, columns_for, exported, predictions
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import QUICK

import fieldwise as fw
from fieldwise.tables.times import DIGIT_FORMATS

SENTENCES = ["Red wool hat, red!", "Café Zürich: ﬁne…", "ΟΔΟΣ οδός", "红色的鞋 がんばって x2", "좋은 신발", "I ❤️ it_2"]
SENTENCES += ["none of it", "İstanbul ＲＥＤ ½", "नमस्ते दुनिया", "None", "", "7.0", "don't\tstop\n"]


def random_model(rows, **columns):
    """With random parameters, so that every feature counts."""
    columns = dict.fromkeys(rows.columns, fw.Ignore()) | columns
    model = fw.FMRegressor(**QUICK, columns=columns).fit(rows, np.arange(len(rows)) % 3)
    scorer, rng = model._model.scorer, np.random.default_rng(0)
    scorer.weights[:] = rng.normal(0, 0.3, scorer.weights.shape)
    scorer.factors[..., : scorer.n_factors] = rng.normal(0, 0.1, (*scorer.factors.shape[:3], scorer.n_factors))
    return model


@pytest.fixture(scope="module", params=[False, True], ids=["words", "pairs"])
def words(request, tmp_path_factory):
    model = random_model(pl.DataFrame({"x": SENTENCES}), x=fw.Text(min_count=1, word_pairs=request.param))
    return model, exported(model, tmp_path_factory.mktemp("onnx"))


@given(
    st.lists(st.lists(st.sampled_from([*SENTENCES, " ", "-", "new", "新", "é"]), max_size=3).map("".join), min_size=1)
)
@example(SENTENCES)
@example([unicodedata.normalize("NFD", text) for text in SENTENCES])
@example([text.upper() for text in SENTENCES])
@example([""])
def test_words_match(words, texts):
    assert_same_predictions(*words, pl.DataFrame({"x": texts}))


def test_there_may_be_no_texts(words):
    assert predictions(words[1], {"x": np.array([], object)}).shape == (0,)


def test_a_default_model_of_sentences_is_exported(tmp_path):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"x": [" ".join(rng.choice(["Good", "bad,", "the", "box", "came"], 9)) for _ in range(99)]})
    model = fw.FMClassifier(**QUICK).fit(rows, rows["x"].str.count_matches("Good") > 1)
    assert isinstance(model.columns_["x"], fw.Text)
    assert_same_predictions(model, exported(model, tmp_path), rows)


def test_hashed_ids_match(tmp_path):
    ids = ["", "NA", " 7.0", "Zürich", "東京", "4.50", *("abcdefghijklmnopq"[:n] for n in range(18)), "x" * 128]
    rows = pl.DataFrame({"x": ids, "seen": ["|".join(ids[i : i + 3]) for i in range(len(ids))]})
    model = random_model(rows, x=fw.Categorical(hash_size=997), seen=fw.Sequence(vocabulary="x"))
    session = exported(model, tmp_path)
    assert_same_predictions(model, session, rows)
    for cell in "x" * 129, "🙂", "1e-06", "Zu\u0308rich":
        with pytest.raises(InvalidArgument, match="column 'x'.*hash"):
            predictions(session, columns_for(session, rows.with_columns(x=pl.lit(cell))))


@pytest.mark.parametrize("options", [{"max_length": 2}, {"normalize": "sqrt"}, {"mode": "all"}])
def test_a_history_in_time_matches(options, tmp_path):
    rng = np.random.default_rng(0)

    def events(n_users):
        times = 1.7e9 + rng.integers(-3, 80, 300)
        items = np.where(rng.random(300) < 0.9, 0, rng.integers(9, size=300))  # so that the look back runs out
        return pl.DataFrame({"user": rng.integers(n_users, size=300), "item": items, "t": times})

    model, later = random_model(events(3), past=fw.History("user", "item", "t", **options)), events(4)
    session = exported(model, tmp_path)
    assert_same_predictions(model, session, later.with_columns(later["t"].scatter([0, 1], None)))
    assert_same_predictions(model, session, later.with_columns(pl.col("t") * 1000))
    assert_same_predictions(model, session, later[:1].with_columns(user=pl.lit("stranger")))


@pytest.mark.parametrize("form", [*DIGIT_FORMATS, 1, 10**3, 10**6, 10**9])
def test_times_match_as_digits_and_in_any_unit(form, tmp_path):
    times = pl.Series([datetime(1975, 1, 1) + timedelta(days=173.37 * n) for n in range(199)])
    numbers = times.dt.strftime(form).cast(int) if form in DIGIT_FORMATS else times.dt.epoch("s") * form
    rows = pl.DataFrame({"at": numbers.scatter([0], None)})
    model = random_model(rows, at=fw.Timestamp(format=form if form in DIGIT_FORMATS else None))
    assert_same_predictions(model, exported(model, tmp_path), rows)


def test_milliseconds_near_1970_match(tmp_path):
    days = pl.DataFrame({"at": [datetime(1960, 1, 1) + timedelta(days=97 * n) for n in range(99)]})
    model = random_model(days, at=fw.Timestamp())
    assert_same_predictions(model, exported(model, tmp_path), days.select(pl.col("at").dt.epoch("ms")))


def test_common_spellings_of_a_value_match(tmp_path):
    known = [
        "NA",
        "",
        "DE",
        "FR",
        "US",
        "GB",
        "ZA",
        "BW",
        "IT",
        "AT",
        "BE",
        "a b c",
        "Zürich",
        "0.000001",
        "1e+16",
        "1.05",
        "2024-03-01",
    ]
    others = [
        "n/a",
        "a\xa0b c",
        "a\xa0b\xa0c",
        "Zu\u0308rich",
        "1e-06",
        "1e-6",
        "1.0E-6",
        "1e+16",
        "1.050",
        "2024-03-01 00:00:00.000000",
    ]
    model = random_model(pl.DataFrame({"x": known}), x=fw.Categorical())
    rows = pl.DataFrame({"x": known + others})
    assert "x=<rare>" not in model.encode(rows)["feature"] and "x=NA" in model.feature_names_
    assert_same_predictions(model, exported(model, tmp_path), rows)


def test_float32_values_fall_in_the_bins_of_their_text(tmp_path):
    rows = pl.DataFrame({"x": np.arange(1, 60) % 20 / 10})
    model = random_model(rows, x=fw.Binned(n_bins=30))
    session = exported(model, tmp_path)
    for table in rows, rows.cast(pl.Float32):
        np.testing.assert_allclose(predictions(session, columns_for(session, table)), model.predict(rows), atol=1e-5)
