import numpy as np
import polars as pl
import pytest
from ranking_support import IDS, same_bits, tastes
from sklearn.base import clone

import fieldwise as fw
from fieldwise.training.solvers.ranking import search, trials, validation
from fieldwise.training.solvers.ranking.validation import Validation


@pytest.fixture
def landscape(monkeypatch):
    """Replaces the trials with a function of their settings, and lists those that were made."""

    def use(ndcg):
        tried = []

        def measure(_trials, settings):
            tried.append(settings)
            history = [{"epoch": 1, "train_loss": 1.0, "valid_loss": 0.5}]
            run = {"history": history, "best": history[0]} if settings.solver == "adagrad" else None
            return {"ndcg": ndcg(settings), "run": run}

        monkeypatch.setattr(trials.Trials, "_of_ials", measure)
        monkeypatch.setattr(trials.Trials, "_of_sampled", measure)
        return tried

    return use


def peak(settings, l2, n_factors):
    return np.exp(-(np.log(settings.l2 / l2) ** 2) - np.log(settings.n_factors / n_factors) ** 2 / 10)


@pytest.mark.parametrize(("solver", "l2", "n_factors"), [("ials", 90, 128), ("ials", 9, 16), ("adagrad", 0.22, 32)])
def test_the_search_climbs_to_the_best_solver_rank_and_penalty(landscape, solver, l2, n_factors):
    landscape(lambda settings: (1 + peak(settings, l2, n_factors)) / 2 if settings.solver == solver else 0.4)
    chosen = fw.FMRanker(**IDS, max_epochs=1).fit(tastes()).best_params_
    assert (chosen["solver"], chosen["n_factors"]) == (solver, n_factors)
    assert chosen["l2"] == pytest.approx(l2, rel=0.2)


@pytest.mark.parametrize(("ndcg", "solver"), [(0.42, "ials"), (0.46, "adagrad")])
def test_the_sampled_solver_must_win_by_more_than_chance(landscape, ndcg, solver):
    landscape(lambda settings: 0.4 if settings.solver == "ials" else ndcg)
    assert fw.FMRanker(**IDS, max_epochs=1).fit(tastes()).best_params_["solver"] == solver


def test_effort_bounds_the_trials_and_what_is_given_is_never_moved(landscape):
    counts = []
    for effort in "low", "normal", "high":
        tried = landscape(lambda settings: 1 - 1 / np.sqrt(settings.n_factors) + settings.l2_exponent / 9)
        fw.FMRanker(**IDS, max_epochs=1, effort=effort, l2_exponent=0.5, solver="ials").fit(tastes(300))
        assert {settings.l2_exponent for settings in tried} == {0.5}
        counts.append(max(settings.n_factors for settings in tried))
    assert counts == [128, 256, 1024]


@pytest.mark.parametrize("given", [{"l2": 0.5}, {"learning_rate": 0.1}, {"loss": "bpr"}, {"n_factors": 0}])
def test_settings_of_the_sampled_solver_choose_it(landscape, given):
    tried = landscape(lambda settings: float(settings.solver == "ials"))
    assert fw.FMRanker(**IDS, max_epochs=1, **given).fit(tastes()).best_params_["solver"] == "adagrad"
    assert {settings.solver for settings in tried} == {"adagrad"}


@pytest.mark.parametrize("effort", ["low", "normal"])
def test_the_choice_has_the_same_bits_on_any_threads_and_can_be_given_back(effort):
    one, three = (fw.FMRanker(16, **IDS, max_epochs=8, effort=effort, n_jobs=n).fit(tastes()) for n in (1, 3))
    assert same_bits(one, three) and all("valid_loss" in record for record in one.history_)
    assert same_bits(fw.FMRanker(**IDS, **one.best_params_).fit(tastes()), one)


@pytest.mark.parametrize(("ials", "solver", "n_factors"), [(0.2, "adagrad", 128), (0.9, "ials", 64)])
def test_on_many_rows_probes_choose_the_factors_and_spare_a_hopeless_solver(
    landscape, monkeypatch, ials, solver, n_factors
):
    monkeypatch.setattr(search, "MANY_ROWS", 0)
    monkeypatch.setattr(trials.SampledSolver, "ndcg", lambda self, _: 0.5 - 5 / self.settings.n_factors)
    tried = landscape(lambda settings: ials if settings.solver == "ials" else 0.5)
    chosen = fw.FMRanker(**IDS, max_epochs=2).fit(tastes(500)).best_params_
    assert (chosen["solver"], chosen["n_factors"]) == (solver, n_factors)
    whole_runs = [settings.n_factors for settings in tried if settings.solver == "adagrad"]
    assert whole_runs == ([128, 128, 128] if solver == "adagrad" else [])


def test_with_many_users_few_rows_are_held_out_and_the_searchs_run_is_the_model(monkeypatch, tmp_path):
    monkeypatch.setattr(validation, "_MOST_LISTS", 20)
    monkeypatch.setattr(search, "MANY_ROWS", 0)
    ranker = fw.FMRanker(8, **IDS, solver="adagrad", max_epochs=12)
    model = clone(ranker).fit(tastes())
    assert not model._model.summary["refitted"] and 20 <= model._model.summary["n_valid_rows"] <= 60
    # A callback makes the fit repeat the run that the search made.
    assert same_bits(clone(ranker).fit(tastes(), callbacks=[lambda record: None]), model)
    assert model.recommend().join(tastes(), ["user", "item"]).is_empty()


def test_rows_with_a_time_are_validated_on_each_users_latest(monkeypatch):
    rng, held, of = np.random.default_rng(0), [], Validation.of
    monkeypatch.setattr(
        Validation, "of", lambda sides, rows, *rest: held.append((sides, rows)) or of(sides, rows, *rest)
    )
    users, nth = np.divmod(rng.permutation(1200), 20)
    days = pl.Series(np.datetime64("2024-01-01") + users * 30 + nth)
    rows = pl.DataFrame({"user": users, "item": (users + nth) % 20, "day": days}).with_columns(
        made=pl.date(2000 + pl.col("item"), 1, 1)
    )
    ranker = fw.FMRanker(2, **IDS, l2=0.6, max_epochs=1)
    ranker.fit(rows.select("user", "item", "made", "day"))
    sides, latest = held.pop()
    ids = sides.interactions.users.ids.gather(latest.users), sides.interactions.items.ids.gather(latest.items)
    assert len(latest) == 120 and set((ids[1] - ids[0]) % 20) == {18, 19}
    in_one_sitting = pl.Series(np.datetime64("2024-01-01T00:00", "us") + (users * 9000 + nth) * 60 * 10**6)
    for other in rows.drop("day"), rows.with_columns(day=in_one_sitting):
        ranker.fit(other)
        sides, some = held.pop()
        ids = sides.interactions.users.ids.gather(some.users), sides.interactions.items.ids.gather(some.items)
        assert ((ids[1] - ids[0]) % 20).n_unique() == 20
