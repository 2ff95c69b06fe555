from dataclasses import replace
from itertools import product
from math import factorial

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from estimator_suite import every_kind
from support import QUICK, brute_force, clicks, raw_scores, task_for

import fieldwise as fw
from fieldwise.explain import shapley
from fieldwise.models.factorization import Factorization
from fieldwise.models.foreign import Foreign
from fieldwise.objectives.links import Link
from fieldwise.rows import side_by_side

ESTIMATORS = [fw.FMClassifier, fw.FMRegressor, fw.FFMClassifier, fw.FFMRegressor]


def with_random_parameters(estimator, n_draws=1):
    """Large factors, so that a fault in the pair terms cannot hide."""
    old, rng = estimator._model.scorer, np.random.default_rng(0)
    new = Factorization.zeros(old.n_features, 3, old.factors.shape[2] if old.field_aware else None, n_draws)
    for array in new.bias, new.weights, new.factors[..., :3]:
        array[:] = rng.normal(0, 0.3, array.shape[1:]) + rng.normal(0, 0.05, array.shape)
    estimator._model.scorer, estimator._model.optimizer = new, {}  # The optimiser was of the old parameters.
    return estimator


def with_background(estimator, X):
    model = estimator._model
    model.background = model.encoder.encode(next(model.batches(X))).flat()
    return estimator


def totals(explanation):
    return explanation.group_by("row", maintain_order=True).agg(pl.sum("contribution"))["contribution"].to_numpy()


def parts_of(explanation, row):
    return dict(explanation.filter(row=row).select("part", "contribution").iter_rows())


def enumerated(players, worth):
    """Shapley values from their definition. `worth` takes the set of players that are present."""
    n = len(players)
    coalitions = [frozenset(np.compress(mask, players).tolist()) for mask in product([False, True], repeat=n)]
    worths = {coalition: worth(coalition) for coalition in coalitions}
    return {
        player: sum(
            (worths[others | {player}] - worths[others]) * factorial(len(others)) * factorial(n - len(others) - 1)
            for others in coalitions
            if player not in others
        )
        / factorial(n)
        for player in players
    }


@pytest.mark.parametrize(
    ("kind", "n_draws"), [(fw.FMClassifier, 1), (fw.FFMClassifier, 1), (fw.FMRegressor, 3), (fw.FFMRegressor, 3)]
)
def test_shapley_values_equal_enumeration_over_raw_columns(kind, n_draws):
    X, y = task_for(kind(), 100)
    X, columns = every_kind(X)
    X = X.select("item", "price", "tags", "at")
    columns = {name: columns[name] for name in ("price", "raw_price", "tags", "at")}
    background = X.tail(7)
    estimator = with_background(with_random_parameters(kind(**QUICK, columns=columns).fit(X, y), n_draws), background)
    explanation = estimator.explain(X.head(2))
    for row in range(2):
        repeated = pl.concat([X[row]] * len(background))

        def worth(present, repeated=repeated):
            return raw_scores(estimator, background.with_columns(repeated[name] for name in present)).mean()

        expected = enumerated(X.columns, worth) | {"<baseline>": worth(())}
        assert parts_of(explanation, row) == pytest.approx(expected, abs=1e-5)


def test_crosses_histories_and_side_tables_are_players_of_their_own():
    X, y = task_for(fw.FFMRegressor(), 100)
    X, columns = every_kind(X)
    X = X.select("user", "item", "city", "at")
    columns = {name: columns[name] for name in ("item_x_city", "past", "items")} | {"at": fw.Ignore()}
    estimator = with_random_parameters(fw.FFMRegressor(**QUICK, columns=columns).fit(X, y))
    model = with_background(estimator, X.tail(5))._model
    owners = np.array([name.removesuffix(".previous") for name in estimator.field_names_])
    own = model.encoder.encode(next(model.batches(pl.concat([X[60]] * 5)))).flat()

    def worth(present):
        is_present = np.isin(owners, list(present))
        halves = own.where(is_present[own.fields]), model.background.where(~is_present[model.background.fields])
        return model.link.predict(model.scorer.score(side_by_side([(half, 0, 0) for half in halves]))).mean()

    expected = enumerated(["user", "item", "city", "past", "items.brand", "item_x_city"], worth)
    assert parts_of(estimator.explain(X[60]), 0) == pytest.approx(expected | {"<baseline>": worth(())}, abs=1e-5)


def sparse_task():
    rng = np.random.default_rng(0)
    dense = rng.uniform(0.2, 3, (60, 6)) * (rng.random((60, 6)) < 0.5)
    dense[1] = 0
    return dense, scipy.sparse.csr_array(dense), rng.normal(size=60)


@pytest.mark.parametrize("kind", [fw.FMRegressor, fw.FFMRegressor])
def test_each_feature_of_a_sparse_row_is_a_player(kind):
    dense, X, y = sparse_task()
    estimator = with_background(with_random_parameters(kind(**QUICK).fit(X, y)), X[50:])
    explanation = estimator.explain(X[:3])
    for row in range(3):

        def worth(present, row=row):
            mixed = np.where(np.isin(range(6), list(present)), dense[row], dense[50:])
            return estimator.predict(scipy.sparse.csr_array(mixed)).mean()

        values = enumerated(range(6), worth)
        expected = {f"x{j}": value for j, value in values.items() if dense[row, j]}
        expected |= {"<absent>": sum(values.values()) - sum(expected.values()), "<baseline>": worth(())}
        assert parts_of(explanation, row) == pytest.approx(expected, abs=1e-5)
    terms = estimator.explain(X, method="terms")
    np.testing.assert_allclose(totals(terms), estimator.predict(X), atol=1e-5)
    n_entries = np.count_nonzero(dense, axis=1)
    assert terms["row"].unique_counts().to_list() == list(1 + n_entries * (n_entries + 1) // 2)


def test_fields_of_a_sparse_matrix_are_its_columns():
    _, X, y = sparse_task()
    estimator = with_random_parameters(fw.FFMRegressor(**QUICK, fields=list("aabbcc")).fit(X, y))
    assert set(estimator.explain(X)["part"]) == {"<baseline>", "a", "b", "c"}
    np.testing.assert_allclose(totals(estimator.explain(X)), estimator.predict(X), atol=1e-5)


@pytest.mark.parametrize("kind", [fw.FMRegressor, fw.FFMClassifier])
def test_terms_equal_the_models_equation(kind):
    X, y = task_for(kind(), 100)
    X = every_kind(X)[0].select("user", "price", tags=pl.lit(["a", "b", "c"]))
    estimator = with_random_parameters(kind(**QUICK, columns={"tags": fw.MultiValued()}).fit(X, y))
    fields, features = estimator.field_names_, estimator.feature_names_
    entries = [(fields.index(f), features.index(j), x) for _, f, j, x in estimator.encode(X[0]).iter_rows()]

    def score(*names):
        kept = [entry for entry in entries if fields[entry[0]] in names]
        return brute_force(0, estimator.coef_, estimator.factors_, kept)

    expected = {"<bias>": estimator.intercept_} | {name: score(name) for name in fields}
    for a, b in ("price", "user"), ("tags", "user"), ("price", "tags"):
        expected[f"{a} × {b}"] = score(a, b) - score(a) - score(b)
    explanation = estimator.explain(X[0], method="terms")
    assert parts_of(explanation, 0) == pytest.approx(expected, abs=1e-9)
    assert explanation.filter(part="tags × user")["value"].item() == f"a|b|c × {X['user'][0]}"


@pytest.mark.parametrize("method", ["shapley", "terms"])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_parts_of_every_kind_add_up_after_a_save(kind, method, tmp_path):
    X, y = task_for(kind(), 120)
    X, columns = every_kind(X)
    sampled = {"negative_sampling_rate": 0.5} if kind is fw.FMClassifier else {}
    with_random_parameters(kind(**QUICK, **sampled, columns=columns).fit(X, y)).save(tmp_path / "model.fw")
    estimator = fw.load(tmp_path / "model.fw")
    X = X.with_columns(user=pl.when(pl.int_range(120) > 3).then("user"))
    explanation = estimator.explain(X, method=method)
    np.testing.assert_allclose(totals(explanation), raw_scores(estimator, X), atol=2e-5)
    assert "<residual>" not in explanation["part"] and "at" in explanation["part"]


def test_a_row_is_explained_alike_in_any_company(monkeypatch):
    X, y = task_for(fw.FFMClassifier(), 40)
    estimator = fw.FFMClassifier(**QUICK).fit(X, y)
    together = estimator.explain(X)
    monkeypatch.setattr(shapley, "_FLOATS_AT_ONCE", 500)
    apart = estimator.explain(X)
    assert apart.drop("contribution").equals(together.drop("contribution"))
    np.testing.assert_allclose(apart["contribution"], together["contribution"], atol=1e-12)
    assert together.filter(part="city")["value"].equals(X["city"], check_names=False)
    assert estimator.explain(X.head(0)).schema == together.schema


def test_top_keeps_the_largest_parts_and_the_sum():
    X, y = task_for(fw.FMRegressor(), 50)
    estimator = fw.FMRegressor(**QUICK).fit(X, y)
    every, few = (estimator.explain(X, method="terms", top=top) for top in (None, 2))
    largest = sorted(list(parts_of(every, 0).items())[1:], key=lambda part: -abs(part[1]))[:2]
    assert list(parts_of(few, 0)) == ["<bias>", *dict(largest), "<rest>"]
    np.testing.assert_allclose(totals(few), totals(every), atol=1e-12)
    assert estimator.explain(X, method="terms", top=10).equals(every)


def test_a_linear_model_has_no_pairs():
    X, y = task_for(fw.FMRegressor(), 50)
    estimator = fw.FMRegressor(**QUICK | {"n_factors": 0}).fit(X, y)
    for method, start in ("terms", "<bias>"), ("shapley", "<baseline>"):
        explanation = estimator.explain(X, method=method)
        assert set(explanation["part"]) == {start, *X.columns}
        np.testing.assert_allclose(totals(explanation), estimator.predict(X), atol=1e-5)


def test_a_classifier_of_several_draws_has_a_small_residual():
    X, y = task_for(fw.FMClassifier(), 200)
    estimator = with_random_parameters(fw.FMClassifier(**QUICK).fit(X, y), n_draws=5)
    estimator._model.link = Link("probit")
    explanation, scores = estimator.explain(X), estimator.decision_function(X)
    np.testing.assert_allclose(totals(explanation), scores, atol=1e-12)
    assert 0 < explanation.filter(part="<residual>")["contribution"].abs().mean() < 0.1 * scores.std()


@pytest.mark.parametrize("clip", [None, (-0.2, 0.2)])
def test_an_imported_model_is_explained_by_its_scaled_terms(clip):
    _, X, y = sparse_task()
    estimator = with_random_parameters(fw.FMRegressor(**QUICK).fit(X, y))
    scorer = Foreign(**vars(estimator._model.scorer), linear_power=0.5, pair_power=2, clip=clip)
    estimator._fitted = replace(estimator._model, scorer=scorer, background=None)
    explanation = estimator.explain(X)
    np.testing.assert_allclose(totals(explanation), estimator.predict(X), atol=1e-5)
    assert ("<residual>" in explanation["part"]) == bool(clip)
    with pytest.raises(fw.FieldwiseError, match="imported model keeps no training rows"):
        estimator.explain(X, method="shapley")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "gradients"}, "'shapley', 'terms' for this model"),
        ({"top": 0}, "top must"),
        ({"top": "auto"}, "top"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    X, y = task_for(fw.FMClassifier(), 50)
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.FMClassifier(**QUICK).fit(X, y).explain(X, **arguments)


def test_the_command_writes_what_the_method_gives(cli):
    table = clicks(60).drop("score").with_columns(city=pl.col("city").replace("Oslo", "=1+1"), id=pl.int_range(60))
    table.write_csv("rows.csv")
    estimator = fw.FMClassifier(**QUICK, columns={"id": fw.Ignore()}).fit("rows.csv", "clicked")
    estimator.save("model.fw")
    cli("explain", "model.fw", "rows.csv", "--method", "terms", "--top", 3, "--keep", "id", "-o", "parts.parquet")
    written = pl.read_parquet("parts.parquet")
    assert written.drop("id").equals(estimator.explain("rows.csv", method="terms", top=3))
    assert (written["id"].cast(int) == written["row"]).all()
    out = cli("explain", "model.fw", "rows.csv").out
    assert out.startswith("row,part,value,contribution\n0,<baseline>,,") and ",'=1+1," in out and ",=1+1" not in out
    assert "names a column of the result" in cli("explain", "model.fw", "rows.csv", "--keep", "row", status=2).err
    assert "also an input" in cli("explain", "model.fw", "rows.csv", "-o", "rows.csv", status=2).err
