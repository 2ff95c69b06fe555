"""What every classifier and regressor must do. A test class inherits this, and gives an `estimator` fixture."""

import pickle
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import raw_scores, task_for

import fieldwise as fw


def every_kind(X):
    """X with columns of every kind, and their declarations."""
    rng, n = np.random.default_rng(0), len(X)
    X = X.with_columns(
        tags=pl.Series(
            [list(rng.choice(list("abcde"), rng.integers(4), replace=False)) for _ in range(n)],
            dtype=pl.List(pl.String),
        ),
        seen=pl.Series(["|".join(f"i{i}" for i in rng.integers(15, size=rng.integers(5))) for _ in range(n)]),
        title=pl.Series(rng.choice(["red shoes", "Blue shoes!", "red hat", ""], n)),
        at=pl.Series([datetime(2024, 1, 1) + timedelta(hours=7 * i) for i in range(n)]),
        picture=pl.Series(rng.normal(size=(n, 3))),
    )
    items = pl.DataFrame({"item": [f"i{i}" for i in range(15)], "brand": list("xyz" * 5)})
    return X, {
        "item": fw.Categorical(),
        "city": fw.Categorical(hash_size=16),
        "price": fw.Binned(edges=[8, 10, 12]),
        "raw_price": fw.Numeric(source="price"),
        "tags": fw.MultiValued(),
        "seen": fw.Sequence(max_length=3, vocabulary="item"),
        "title": fw.Text(),
        "at": fw.Timestamp(parts=["hour", "weekday"]),
        "picture": fw.Vector(),
        "item_x_city": fw.Cross("item", "city"),
        "past": fw.History("user", "item", "at", max_length=5),
        "rated": fw.History("user", "item", mode="all"),
        "items": fw.SideTable(items, "item"),
    }


class EstimatorSuite:
    tolerance = 0.0  # between the scores of one row in different batches

    def assert_same(self, actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=self.tolerance)

    def test_beats_a_constant_on_new_rows(self, estimator):
        estimator.fit(*task_for(estimator, 2000))
        assert estimator.score(*task_for(estimator, seed=1)) > (0.68 if is_classifier(estimator) else 0.45)

    def test_evaluate_agrees_with_scikit_learn(self, estimator):
        X, y = task_for(estimator, 200)
        weights = np.arange(200) % 3 + 1
        result = estimator.fit(X, y).evaluate(X, y, weights, by="city")
        if is_classifier(estimator):
            assert result["logloss"] == pytest.approx(log_loss(y, estimator.predict_proba(X), sample_weight=weights))
        else:
            assert result["r2"] == pytest.approx(estimator.score(X, y, weights))
        assert sum(part["rows"] for part in result["slices"].values()) == result["rows"] == 200

    def test_a_seed_repeats_the_fit(self, estimator):
        X, y = task_for(estimator)
        first, again = (raw_scores(clone(estimator).fit(X, y), X) for _ in range(2))
        np.testing.assert_array_equal(first, again)

    def test_frames_and_files_give_one_model(self, estimator, tmp_path):
        X, y = task_for(estimator, 200)
        table = X.with_columns(target=y)
        table.write_csv(tmp_path / "rows.csv")
        table.write_parquet(tmp_path / "rows.parquet")
        expected = raw_scores(clone(estimator).fit(X, y), X)
        for source in table.to_pandas(), table.to_arrow(), tmp_path / "rows.csv", str(tmp_path / "*.parquet"):
            self.assert_same(raw_scores(clone(estimator).fit(source, "target"), source), expected)

    def test_every_kind_survives_a_file_and_a_pickle(self, estimator, tmp_path):
        X, y = task_for(estimator, 200)
        X, columns = every_kind(X)
        expected = raw_scores(estimator.set_params(columns=columns).fit(X, y), X)
        assert np.isfinite(expected).all() and expected.std() > 0
        estimator.save(tmp_path / "model.fw")
        for copy in fw.load(tmp_path / "model.fw"), pickle.loads(pickle.dumps(estimator)):
            assert type(copy) is type(estimator)
            np.testing.assert_array_equal(raw_scores(copy, X), expected)

    def test_a_row_scores_the_same_in_any_company(self, estimator):
        X, y = task_for(estimator, 200)
        scores = raw_scores(estimator.fit(X, y), X)
        self.assert_same(raw_scores(estimator, X.reverse())[::-1], scores)
        self.assert_same([raw_scores(estimator, [row])[0] for row in X.head(5).to_dicts()], scores[:5])
        assert len(raw_scores(estimator, X.head(0))) == 0

    def test_a_long_list_changes_no_other_row(self, estimator):
        X, y = task_for(estimator, 200)
        estimator.fit(X.with_columns(tags=pl.concat_list("city", "item")), y)
        lists = [["Oslo", "i1"], ["i1", "Oslo"], [], None, ["Oslo", "new"], [f"i{i}" for i in range(1000)]]
        rows = pl.concat([X.head(1)] * 6).with_columns(tags=pl.Series(lists))
        scores = raw_scores(estimator, rows)
        self.assert_same(scores[[0, 2]], scores[[1, 3]])
        self.assert_same(raw_scores(estimator, rows.head(5)), scores[:5])
        assert np.isfinite(scores).all() and scores[0] != scores[2]

    def test_columns_match_by_name(self, estimator):
        X, y = task_for(estimator, 200)
        scores = raw_scores(estimator.fit(X, y), X)
        self.assert_same(raw_scores(estimator, X.select(X.columns[::-1]).with_columns(extra=1)), scores)
        with pytest.raises(fw.FieldwiseError, match="no column 'city'"):
            estimator.predict(X.drop("city"))

    def test_what_was_never_seen_adds_no_random_vector(self, estimator):
        X, y = task_for(estimator, 200)
        rows = pl.concat([X.head(1)] * 3).with_columns(city=pl.Series(["Rome", "Kyiv", None]))
        scores = raw_scores(estimator.fit(X, y), rows)
        self.assert_same(scores, np.full(3, scores[0]))

    def test_huge_numbers_fit_and_infinity_is_refused(self, estimator):
        X, y = task_for(estimator, 200)
        X = X.with_columns(price=np.tile([1, 1e3, 1e6, 1e9], 50))
        assert np.isfinite(raw_scores(estimator.fit(X, y), X)).all()
        X[7, "price"] = np.inf
        for call in (lambda: estimator.predict(X)), (lambda: clone(estimator).fit(X, y)):
            with pytest.raises(fw.FieldwiseError, match="row 7, column 'price'"):
                call()

    def test_nine_rows_with_one_positive(self, estimator):
        X, _ = task_for(estimator, 9)
        estimator.set_params(early_stopping=True).fit(X, [0] * 8 + [1])
        assert np.isfinite(raw_scores(estimator, X)).all()

    def test_rows_without_weight_teach_nothing(self, estimator):
        X, y = task_for(estimator, 200)
        weights = np.arange(200) % 2
        fits = [clone(estimator).fit(X, targets, weights) for targets in (y, np.where(weights, y, y[::-1]))]
        np.testing.assert_allclose(raw_scores(fits[0], X), raw_scores(fits[1], X), atol=1e-4)

    def test_validation_rows_are_reported_each_epoch(self, estimator):
        estimator.set_params(early_stopping=True).fit(*task_for(estimator), eval_set=task_for(estimator, 100, seed=1))
        assert all(0 < record["valid_loss"] < 5 for record in estimator.history_)

    def test_works_in_a_pipeline_and_a_grid_search(self, estimator):
        X, y = task_for(estimator, 200)
        pipeline = make_pipeline(FunctionTransformer(), estimator)
        scoring = "neg_log_loss" if is_classifier(estimator) else "r2"
        search = GridSearchCV(
            pipeline, {f"{pipeline.steps[1][0]}__n_factors": [2, 4]}, scoring=scoring, cv=2, error_score="raise"
        )
        assert search.fit(X.to_pandas(), y).predict(X.to_pandas()).shape == (200,)
        assert len(set(search.cv_results_["mean_test_score"])) == 2

    def test_an_update_is_the_same_after_a_save_and_load(self, estimator, tmp_path):
        X, y = task_for(estimator, 200)
        newcomer = X.head(20).with_columns(user=pl.lit("new"))
        stranger = newcomer.with_columns(user=pl.lit("never"))
        estimator.fit(X, y).partial_fit(newcomer, y[:20]).save(tmp_path / "model.fw")
        assert "user=new" in estimator.feature_names_
        assert not np.allclose(raw_scores(estimator, newcomer), raw_scores(estimator, stranger))
        # A file holds no thread count, and PyTorch's rounding depends on it.
        loaded = fw.load(tmp_path / "model.fw").set_params(n_jobs=estimator.n_jobs).partial_fit(X, y)
        np.testing.assert_array_equal(raw_scores(loaded, X), raw_scores(estimator.partial_fit(X, y), X))
