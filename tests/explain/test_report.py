import re
import sys
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from json import loads
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from estimator_suite import every_kind
from sklearn.metrics import roc_auc_score
from support import QUICK, clicks, task_for

import fieldwise as fw
from fieldwise.estimators.ranking import FMRanker
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.explain.explainer import Explainer
from fieldwise.explain.importance import importances, interactions
from fieldwise.explain.report.plots import roc_points
from fieldwise.explain.survey import Survey
from fieldwise.tables import frames


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.words, self.addresses, self.plots = set(), [], [], {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes.items() if name in ("src", "href")]
        if tag == "img":
            svg = ElementTree.fromstring(b64decode(attributes["src"].partition(",")[2]))
            self.plots[attributes["alt"].removeprefix("Plot: ")] = [text.text for text in svg.iterfind(".//{*}text")]

    def handle_data(self, text):
        self.words += filter(None, [text.strip()])

    def after(self, word):
        return self.words[self.words.index(word) + 1]


def survey_of(estimator, X):
    return Survey.of(estimator._model, estimator._model.batches(X))


def test_the_page_holds_everything_and_keeps_users_text_as_text(cli):
    hostile = "<script>$\\x$ 価\x01"
    clicks(300).drop("score").rename({"city": hostile}).write_csv("rows.csv")
    fw.FMClassifier(**QUICK).fit("rows.csv", "clicked").save("model.fw")
    result = cli("report", "model.fw", "rows.csv", "-o", "report.html")
    page, metrics = Page(), loads(cli("evaluate", "model.fw", "rows.csv", "--json").out)
    assert not result.out and "warning" not in result.err
    titles = ["Learning curve", "ROC curve", "Calibration", "Column importance", "Interactions", "Unseen values"]
    assert list(page.plots) == titles
    assert float(page.after("AUC")) == pytest.approx(metrics["auc"], abs=1e-4)
    assert float(page.after("Log loss")) == pytest.approx(metrics["logloss"], abs=1e-4)
    assert all(address.startswith("data:") for address in page.addresses) and not page.tags & {"script", "link"}
    shown = "<script>$\\x$ 価\\x01"
    assert shown in page.words and all(shown in page.plots[title] for title in titles[3:])
    assert "also an input" in cli("report", "model.fw", "rows.csv", "-o", "model.fw", status=2).err


def test_a_regression_of_every_kind_gets_its_own_plots(cli):
    X, y = task_for(fw.FFMRegressor(), 100)
    X, columns = every_kind(X)
    X.with_columns(y=y).write_parquet("rows.parquet")
    fw.FFMRegressor(**QUICK, columns=columns).fit("rows.parquet", "y").save("model.fw")
    cli("report", "model.fw", "rows.parquet", "-o", "report.html")
    page = Page()
    assert "Errors" in page.plots and "ROC curve" not in page.plots and "RMSE" in page.words
    assert {"items.brand", "past", "at"} <= set(page.plots["Column importance"])


def test_a_ranker_is_explained_and_measured_by_its_lists(cli):
    rows = clicks(400).filter(clicked=1).select("user", "item").unique(maintain_order=True)
    rows[100:].write_csv("test.csv")
    ranker = FMRanker(4, user="user", item="item", l2=0.01, max_epochs=3).fit(rows[:100])
    ranker.save("model.fw")
    parts = ranker.explain(rows).pivot("part", index="row", values="contribution").drop("row")
    np.testing.assert_allclose(parts.sum_horizontal(), ranker.predict(rows), atol=1e-5)
    cli("report", "model.fw", "test.csv", "-o", "report.html")
    page = Page()
    assert float(page.after("NDCG@10")) == pytest.approx(ranker.score("test.csv"), abs=1e-4)
    assert "NDCG" in page.plots["Learning curve"] and "Calibration" not in page.words


def test_a_deep_model_and_an_imported_one_get_every_measure_of_columns(cli):
    clicks(128).drop("score").write_csv("rows.csv")
    fw.WideDeepClassifier(**QUICK, hidden_units=[4]).fit("rows.csv", "clicked").save("model.fw")
    cli("report", "model.fw", "rows.csv", "-o", "report.html")
    assert {"user", "item", "city", "price"} == set(filter(str.isalpha, Page().plots["Interactions"]))
    Path("fm.txt").write_text("bias: 0.1\ni_0: 0.2\ni_1: 0.3\nv_0: 0.5\nv_1: 2\n")
    Path("rows.svm").write_text("1 0:3 1:4\n0 0:1 7:2\n")
    cli("import", "fm.txt", "--from", "xlearn", "--task", "classification", "-o", "model.fw")
    cli("report", "model.fw", "rows.svm", "-o", "report.html")
    assert "25.0%" in Page().plots["Unseen values"] and "<unknown>" in Page().plots["Column importance"]


def test_what_cannot_be_plotted_is_explained(cli):
    Path("rows.svm").write_text("1 1:1 2:1\n0 2:1 3:2\n1 1:1\n0 3:1\n")
    Path("one.svm").write_text("1 1:1 9:1\n")
    model = fw.FMClassifier(**QUICK | {"n_factors": 0}).fit("rows.svm")._model
    replace(model, history=[], summary={}, background=None).save("model.fw")
    cli("report", "model.fw", "one.svm", "-o", "report.html")
    page = Page()
    assert page.after("AUC") == "undefined" and "same label" in page.after("ROC curve")
    assert "no record" in page.after("Learning curve") and "add up" in page.after("Interactions")
    assert "50.0%" in page.plots["Unseen values"]


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    monkeypatch.delitem(sys.modules, "fieldwise.explain.report.page", raising=False)
    assert re.search(r"fieldwise\[report\]", cli("report", "model.fw", "rows.csv", "-o", "page.html", status=2).err)


def test_the_area_under_the_plotted_curve_is_the_auc():
    rng = np.random.default_rng(0)
    predictions, weights = rng.random(5000).round(3), rng.random(5000)
    targets = (rng.random(5000) < predictions).astype(float)
    false, true = roc_points(Outcomes(predictions, targets, weights, {}))
    assert np.trapezoid(true, false) == pytest.approx(roc_auc_score(targets, predictions, sample_weight=weights), 1e-3)


def test_unseen_values_are_counted_by_column():
    X, y = task_for(fw.FMRegressor(), 200)
    X, columns = every_kind(X)
    estimator = fw.FMRegressor(**QUICK, columns=columns).fit(X, y)
    new = X.head(4).with_columns(
        user=pl.Series(["u1", "u2", "u3", "who"]),
        item=pl.Series(["i1", "what", "what", "i2"]),
        tags=pl.Series([["a", "z"], ["a"], [], ["y", "z"]]),
    )
    expected = {"item": 0.5, "tags": 0.5, "items": 0.5, "user": 0.25, "past": 0.25, "rated": 0.25}
    assert survey_of(estimator, new).unseen == pytest.approx(expected | {"seen": 0, "title": 0})


def test_the_sample_comes_from_the_whole_table(monkeypatch):
    X = pl.DataFrame({"position": np.arange(5000.0)})
    estimator = fw.FMRegressor(**QUICK | {"n_factors": 0}, columns={"position": fw.Binned(n_bins=5)}).fit(
        X, X["position"]
    )
    monkeypatch.setattr(frames, "BATCH_CELLS", 700)
    assert len(list(estimator._model.batches(X))) > 5
    counts = np.bincount(survey_of(estimator, X).sample.features)
    assert counts.sum() == 1000 and counts.min() > 160


@pytest.mark.parametrize("model", ["fm", "crosses", "sparse"])
def test_the_planted_pair_stands_out_at_its_planted_size(model):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (1000, 4))
    X, y = pl.DataFrame(signs.astype(int).astype(str), list("abcd")), 2 * signs[:, 0] * signs[:, 2] + 3 * signs[:, 1]
    own = {"n_factors": 0, "columns": {"all": fw.Cross()}} if model == "crosses" else {}
    X = scipy.sparse.csr_array(signs) if model == "sparse" else X
    estimator = fw.FMRegressor(**QUICK | {"l2": 1e-4, "max_epochs": 10} | own).fit(X, y)
    explainer, sample = Explainer(estimator._model), survey_of(estimator, X).sample
    expected = np.zeros((4, 4))
    expected[0, 2] = expected[2, 0] = 2
    np.testing.assert_allclose(interactions(explainer, sample, np.arange(4)), expected, atol=0.15)
    sizes = importances(explainer, sample)
    assert sizes.shape == (4,) and sizes.argmax() == 1 and sizes.argmin() == 3
    if model != "crosses":
        np.testing.assert_allclose(sizes, [1, 3, 1, 0], atol=0.1)
