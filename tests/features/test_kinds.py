"""What each kind makes of its column."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support import QUICK, entries

import fieldwise as fw
from fieldwise.features.coders.histories import HistoryCoder
from fieldwise.features.vocabulary import Vocabulary, VocabularyPolicy, keys_of


def fitted(table, **columns):
    return fw.FMRegressor(**QUICK, columns=columns).fit(table, np.arange(len(pl.DataFrame(table))) % 3)


def encoded(values, kind, new=None):
    model = fitted({"x": values}, x=kind)
    return entries(model, pl.DataFrame({"x": values if new is None else new}))


def test_rare_and_unseen_values_share_a_feature():
    rows = encoded(["a", "a", "a", "b", None, None, ""], fw.Categorical(min_count=3), ["a", "b", "c", "NA"])
    assert rows == [{"x=a": 1}, {"x=<rare>": 1}, {"x=<rare>": 1}, {"x=<missing>": 1}]


def test_hashing_never_changes():
    rows = encoded(["a", "7", "a longer value"], fw.Categorical(hash_size=1000), ["a", " 7.0", "a longer value"])
    assert rows == [{"x#897": 1}, {"x#700": 1}, {"x#136": 1}]


def test_an_edge_starts_its_bin():
    rows = encoded([14.0, 15, 44.5, 45, None], fw.Binned(edges=[15, 20, 25, 30, 35, 45]))
    assert [name for row in rows for name in row] == [
        "x=[-inf, 15)",
        "x=[15, 20)",
        "x=[35, 45)",
        "x=[45, inf)",
        "x=<missing>",
    ]


def test_quantile_bins_are_equally_full_and_a_common_value_has_its_own():
    values = np.r_[np.zeros(600), np.random.default_rng(0).lognormal(size=400)]
    _, counts = np.unique([name for row in encoded(values, fw.Binned(n_bins=5)) for name in row], return_counts=True)
    assert sorted(counts) == [100, 100, 100, 100, 600]


def test_an_outlier_neither_dominates_nor_squashes_the_rest():
    values = np.r_[np.random.default_rng(0).normal(50, 10, 999), 1e12]
    scaled = np.array([row["x"] for row in encoded(values, fw.Numeric())])
    assert scaled[:-1].std() == pytest.approx(1, abs=0.1) and scaled[-1] < 30


def test_numbers_as_they_are_and_logged():
    assert encoded([-3.0, 5.0, None], fw.Numeric(scale=False)) == [{"x": -3}, {"x": 5}, {"x=<missing>": 1}]
    assert encoded([1 - np.e, np.e**2 - 1], fw.Numeric(log=True, scale=False)) == [{"x": -1}, {"x": 2}]


@pytest.mark.parametrize(
    "lists", [[["b", "a"], ["a"], [], None], ["a|b", " a ", "", None], ["['a', 'b']", '["a"]', "[]", "NA"]]
)
def test_lists_in_any_spelling(lists):
    assert encoded(lists, fw.MultiValued()) == [{"x=a": 0.5, "x=b": 0.5}, {"x=a": 1}, {}, {}]


def test_weighted_lists():
    table = pl.DataFrame({"apps": ["a,b", "b"], "hours": ["2,6", "1"]})
    model = fitted(table, apps=fw.MultiValued(separator=",", weights="hours", normalize="none"))
    assert entries(model, table) == [{"apps=a": 2, "apps=b": 6}, {"apps=b": 1}]
    with pytest.raises(fw.FieldwiseError, match="row 0, column 'hours'.*one weight for each"):
        model.predict(table.with_columns(hours=pl.lit("1")))


def test_a_list_past_the_limit_is_refused():
    with pytest.raises(fw.FieldwiseError, match="more than 100,000 items"):
        encoded(["a", "a|" * 100_001], fw.MultiValued())


def test_a_sequence_keeps_its_last_items_in_order_and_shares_a_vocabulary():
    table = pl.DataFrame({"item": ["a", "b"], "seen": ["a|c|b|a", "b"]})
    model = fitted(table, item=fw.Categorical(), seen=fw.Sequence(max_length=3, vocabulary="item"))
    first = model.encode(table).filter(row=0, field="seen")
    assert first["feature"].to_list() == ["item=c", "item=b", "item=a"]
    assert not any(name.startswith("seen") for name in model.feature_names_)


def test_words_and_character_ngrams():
    assert encoded(["Red, red SHOES now", "ｒｅｄ"], fw.Text()) == [
        {"x=red": 1, "x=shoes": 0.5, "x=now": 0.5},
        {"x=red": 1},
    ]
    with_pairs = encoded(["Red, hat", "red hat shop", "", "shop"], fw.Text(word_pairs=True))
    assert with_pairs[0] == pytest.approx(dict.fromkeys(["x=red", "x=hat", "x=red hat"], 3**-0.5))
    assert [len(row) for row in with_pairs] == [3, 5, 0, 1]
    assert set(encoded(["红色鞋", "鞋"], fw.Text(char_ngrams=2))[0]) == {"x=红", "x=色", "x=鞋", "x=红色", "x=色鞋"}


@pytest.mark.parametrize(
    "spelling",
    ["2024-03-15 14:30:00", "2024-03-15T14:30:00Z", "2024-03-15T16:30:00+02:00", "2024/03/15 14:30", "15.03.2024 14:30",
     "15/03/2024 14:30", "3/15/2024 2:30 PM", "15 March 2024 14:30", "Mar 15, 2024 14:30", "1710513000", 1710513000],
)  # fmt: skip
def test_spellings_of_one_time(spelling):
    assert set(encoded([spelling] * 2, fw.Timestamp(parts=["hour", "weekday", "month"]))[0]) == {
        "x.hour=14",
        "x.weekday=Fri",
        "x.month=3",
    }


def test_an_ambiguous_date_is_not_guessed():
    with pytest.raises(fw.FieldwiseError, match="day_first"):
        encoded(["01/02/2024", "03/04/2024"], fw.Timestamp())
    assert encoded(["01/02/2024"] * 2, fw.Timestamp(parts=["month"], day_first=True))[0] == {"x.month=2": 1}


def test_vectors():
    assert encoded([[0.5, 0.0], [1.0, -2.0], None], fw.Vector()) == [{"x[0]": 0.5}, {"x[0]": 1, "x[1]": -2}, {}]
    with pytest.raises(fw.FieldwiseError, match="row 1.*not a vector of 2"):
        encoded([[0.5, 0.0], [1.0]], fw.Vector())


def test_crosses_of_named_fields_and_of_all():
    table = pl.DataFrame({"a": ["p", "q"], "b": ["x|y", "x"], "c": [2.0, 3.0]})
    kinds = {"b": fw.MultiValued(), "c": fw.Numeric(scale=False)}
    assert entries(fitted(table, **kinds, ab=fw.Cross("a", "b")), table)[0]["a=p × b=y"] == 0.5
    every = entries(fitted(table, **kinds, pairs=fw.Cross()), table)[1]
    assert every == {"a=q": 1, "b=x": 1, "c": 3, "a=q × b=x": 1, "a=q × c": 3, "b=x × c": 3}


def test_a_side_table_is_joined_and_kept(tmp_path):
    (tmp_path / "items.csv").write_text("id,brand,tags\n1,acme,x|y\n2,zed,y\n3,acme,x\n")
    model = fitted({"item": [1, 2, 1]}, items=fw.SideTable(tmp_path / "items.csv", "id", source="item"))
    model.save(tmp_path / "model.fw")
    (tmp_path / "items.csv").unlink()
    cold, unknown = entries(fw.load(tmp_path / "model.fw"), pl.DataFrame({"item": [3, 4]}))
    assert cold == {"item=<rare>": 1, "items.brand=acme": 1, "items.tags=x": 1} and unknown == {"item=<rare>": 1}
    with pytest.raises(fw.FieldwiseError, match="row 1, column 'item'.*twice"):
        fitted({"item": [1, 2]}, items=fw.SideTable({"item": [1, 1], "brand": ["a", "b"]}, "item"))


def test_a_history_has_only_strictly_earlier_rows_also_after_loading(tmp_path):
    table = pl.DataFrame({"user": list("uuuuv"), "item": list("cabda"), "t": [2, 1, 2, 3, 1]})
    fitted(table, t=fw.Ignore(), past=fw.History("user", "item", "t", normalize="none")).save(tmp_path / "model.fw")
    later = pl.DataFrame({"user": ["u", "w"], "item": ["a", "a"], "t": [9, 9]})
    rows = entries(fw.load(tmp_path / "model.fw"), pl.concat([table, later]))
    sets = ["".join(sorted(name[-1] for name in row if name.startswith("past="))) for row in rows]
    assert sets == ["a", "", "a", "abc", "", "abcd", ""]
    assert "past.previous=d" in rows[5]


def test_a_whole_history_keeps_a_users_latest_items_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(HistoryCoder, "_most_items", 2)
    table = pl.DataFrame({"user": list("uuuuv"), "item": list("abcac"), "t": [1, 2, 3, 4, 5]})
    rows = fitted(table, past=fw.History("user", "item", "t", mode="all")).encode(table[3:]).filter(field="past")
    assert sorted(rows.select("row", "feature").rows()) == [(0, "past=a"), (0, "past=c"), (1, "past=c")]


def test_a_history_of_clicks_gains_nothing_on_random_labels():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(
        {"user": rng.integers(1500, size=6000), "item": rng.integers(20, size=6000), "t": rng.integers(50, size=6000)}
    )
    table, held = table.with_columns(clicked=rng.integers(2, size=6000)), rng.random(6000) < 0.3

    def auc(mode):  # All rows enter the history, so that a leak would show on those that have no weight.
        columns = {"t": fw.Ignore(), "past": fw.History("user", "item", "t", where="clicked", mode=mode)}
        model = fw.FMClassifier(**QUICK | {"n_factors": 16, "max_epochs": 20}, columns=columns).fit(
            table, "clicked", ~held
        )
        return roc_auc_score(table["clicked"].filter(held), model.decision_function(table.filter(held)))

    assert abs(auc("earlier") - 0.5) < 0.04 and auc("all") > 0.7


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: fw.Binned(edges=[2, 1]), "rising"),
        (lambda: fw.Categorical(min_count=0), "min_count"),
        (lambda: fw.Timestamp(parts=["year"]), "parts"),
        (lambda: fw.History("user", "item"), "time"),
        (lambda: fw.Cross("a"), "two or more"),
        (lambda: fitted({"x": [1, 2]}, x="number"), "not a column kind"),
        (lambda: fitted({"x": [1, 2]}, x={"kind": "binned", "bins": 3}), "options of binned"),
        (lambda: fitted({"x": [1, 2]}, c=fw.Cross("x", "z")), "crosses 'z'"),
    ],
)
def test_bad_declarations_are_named(declare, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        declare()


def test_inference():
    rng, n = np.random.default_rng(0), 3000
    codes = rng.choice(rng.integers(100_000, 200_000, 101), n, p=(p := 1 / np.arange(1, 102)) / p.sum())
    table = {
        "user_id": (rng.integers(100, size=n), fw.Categorical),
        "zip": (rng.integers(10_000, 10_050, n), fw.Categorical),
        "MGR": (codes, fw.Categorical),
        "visits": (rng.geometric(0.05, n), fw.Binned),
        "height": (rng.normal(170, 10, n), fw.Numeric),
        "row": (np.arange(n), fw.Ignore),
        "token": ([f"t{i}" for i in range(n)], fw.Ignore),
        "genres": (rng.choice(["a|b", "b", "c|a"], n), fw.MultiValued),
        "embedding": (rng.normal(size=(n, 2)).tolist(), fw.Vector),
        "day": ([date(2024, 1, 1 + i % 28).isoformat() for i in range(n)], fw.Timestamp),
        "timestamp": (rng.integers(1.6e9, 1.7e9, n), fw.Timestamp),
    }
    model = fitted({name: values for name, (values, _) in table.items()})
    assert {name: type(kind) for name, kind in model.columns_.items()} == {
        name: kind for name, (_, kind) in table.items()
    }


def test_counting_is_bounded_and_keeps_what_is_frequent():
    vocabulary, policy, largest = Vocabulary(), VocabularyPolicy(max_candidates=1000), 0
    for part in range(100):
        vocabulary.count_keys(np.r_[np.arange(10), 100 + 500 * part + np.arange(500)].astype(np.uint64), policy)
        largest = max(largest, vocabulary.index.size)
    vocabulary.end_pass(policy)
    assert largest < 1600 and sorted(vocabulary.index.keys) == list(range(10))


@given(st.lists(st.text(max_size=30), min_size=1))
def test_keys_equal_the_hash_written_out(texts):
    def mix(key):
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        return key ^ key >> 31

    def key_of(text):
        key = mix(len(data := text.encode()))
        for start in range(0, len(data), 8):
            key = mix(key ^ int.from_bytes(data[start : start + 8]))
        return key

    chunks = pl.concat([pl.Series(texts)[1:], pl.Series(["x" * 20, *texts])], rechunk=False)
    assert keys_of(chunks).tolist() == [key_of(text) for text in chunks]
