from contextlib import closing

import numpy as np
import polars as pl
import pytest
from ranking_support import FIXED, IDS, own_kind, same_bits, tastes

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.kernels.sgd.updates import DECAY, FACTOR_ACCUMULATOR, WEIGHT, WEIGHT_ACCUMULATOR
from fieldwise.rows import ranges
from fieldwise.training.data import dataset
from fieldwise.training.data.interactions import Interactions
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Resolved
from fieldwise.training.solvers.ranking import sampled
from fieldwise.training.solvers.ranking.choices import Positives
from fieldwise.training.solvers.ranking.problem import RankingProblem, encode
from fieldwise.training.solvers.ranking.sampled import SampledSolver
from fieldwise.training.solvers.ranking.sampling import Groups, chances_of, draw_groups, draw_negatives
from fieldwise.training.solvers.ranking.sides import Sides

LOSSES = ["softmax", "warp", "bpr"]


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_follows_the_finite_differences_of_its_loss(loss, group_size, monkeypatch):
    monkeypatch.setattr(sampled, "group_size_for", lambda *_: group_size)
    rows = tastes(500, n_items=800).with_columns(pl.col("user") % 20, device=pl.int_range(500) % 2)
    rows = rows.with_columns(tags=pl.format("a{}|b{}", pl.col("item") % 3, pl.col("item") % 4))
    table, rng = Positives(Labelled.of(rows, "item"), "user", "item"), np.random.default_rng(0)
    encoder = fw.FMRanker(**FIXED | {"max_epochs": 1}).fit(rows)._model.encoder
    settings = Resolved(n_factors=3, learning_rate=100.0, l2=0, loss=loss)
    sides = Sides(encoder, Interactions.of(table, "user", "item", encoder), 1)
    with closing(dataset.Store()) as store:
        train = encode(sides, table, store, None, settings, QUIET)[0]
        problem = RankingProblem(encoder, None, train, None, sides=sides, all_rows=None)
        solver, chunk = SampledSolver(problem, settings), next(problem.chunks())
    chunk.weights[:] = rng.uniform(0.5, 2, 500)
    order, firsts, sizes = draw_groups(chunk.query_keys, group_size, rng)
    groups = Groups.of(chunk, order, firsts[:18], sizes[:18])
    batch = chunk.take(order[ranges(firsts[:18], sizes[:18])])
    assert sizes[:18].max() == group_size
    negatives = draw_negatives(solver.chances, 1, solver.n_negatives, rng)
    assert solver.chances.min() < 1
    theta = rng.normal(0, 0.5, (encoder.n_features, 4)).astype(np.float32).astype(float)

    def dense(rows):
        matrix = np.zeros((len(rows), encoder.n_features))
        np.add.at(matrix, (rows.row_of_entries(), rows.features), rows.values)
        return matrix

    whole_rows = (
        dense(batch.queries)[:, None]
        + dense(sides.items)[np.column_stack([batch.items, negatives.repeat(len(batch), 0)])]
    )
    counts = ~np.array([np.isin(negatives[0], problem.liked.take(np.array([user])).features) for user in batch.users])

    def losses(theta):
        v, chances = theta[:, :3], solver.chances[negatives[0]]
        scores = whole_rows @ theta[:, 3] + (((whole_rows @ v) ** 2).sum(2) - whole_rows**2 @ (v**2).sum(1)) / 2
        d = scores[:, 1:] - scores[:, :1]
        if loss == "softmax":
            return np.log1p((counts * np.exp(d) / chances).sum(1))
        if loss == "bpr":
            return (counts * np.logaddexp(0, d)).sum(1) / counts.sum(1)
        ahead = counts & (d > -1)
        return np.log1p((ahead / chances).sum(1)) * (ahead * (1 + d)).sum(1) / np.maximum(ahead.sum(1), 1)

    solver.factors[:, :3], solver.scalars[:, WEIGHT], solver.scalars[:, DECAY] = theta[:, :3], theta[:, 3], 0
    solver.scalars[:, [WEIGHT_ACCUMULATOR, FACTOR_ACCUMULATOR]] = 1e10  # so that the step is 1e-3 of the gradient
    np.testing.assert_allclose(solver.learn(groups, negatives), losses(theta), rtol=1e-4)
    gradient = (theta - np.column_stack([solver.factors[:, :3], solver.scalars[:, WEIGHT]])) * 1e3
    for direction in rng.normal(size=(4, *theta.shape)):
        slope = batch.weights @ (losses(theta + 1e-7 * direction) - losses(theta - 1e-7 * direction)) / 2e-7
        assert (gradient * direction).sum() == pytest.approx(slope, abs=0.02)


def test_negatives_are_distinct_and_come_with_their_stated_chances():
    chances = chances_of(np.append(1 / np.arange(1, 60), 0), 16)
    negatives = draw_negatives(chances, 20_000, 16, np.random.default_rng(0))
    assert chances.max() == 1 and chances.sum() == pytest.approx(16)
    assert (np.diff(np.sort(negatives)) > 0).all()
    np.testing.assert_allclose(np.bincount(negatives.ravel(), minlength=60) / 20_000, chances, atol=0.015)


def test_the_logq_correction_recovers_log_popularity():
    rng, shares = np.random.default_rng(0), 1 / np.arange(10, 410)
    rows = {"user": np.arange(30_000), "item": rng.choice(400, 30_000, p=shares / shares.sum())}
    lists = fw.FMRanker(**FIXED | {"n_factors": 0, "max_epochs": 8}).fit(rows).recommend(-1, 400).sort("item")
    assert np.polyfit(np.log(np.bincount(rows["item"])), lists["score"], 1)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_finds_tastes_with_the_same_bits_on_any_threads(loss):
    rows = tastes().with_columns(device=pl.int_range(3000) % 3, genre=pl.format("g{}", pl.col("item") % 7))
    one, three = (
        fw.FMRanker(**IDS, loss=loss, n_factors=8, solver="adagrad", effort="low", max_epochs=15, n_jobs=n).fit(rows)
        for n in (1, 3)
    )
    assert same_bits(one, three) and one.history_ == three.history_
    assert own_kind(one.recommend()) > 0.9


def test_a_user_with_most_of_the_items_has_no_negatives_among_them():
    rows = {"user": [0] * 5000 + [1, 1], "item": [*range(5000), 0, 1]}
    assert (
        fw.FMRanker(**FIXED | {"max_epochs": 1}).fit(rows, None, [1] * 5000 + [1e-9] * 2).history_[0]["train_loss"]
        < 1e-3
    )


@pytest.mark.parametrize("size", [1, 3, 4])
def test_groups_hold_each_row_once_and_only_rows_of_one_key(size):
    rng = np.random.default_rng(size)
    keys = np.unique(rng.zipf(1.5, 500), return_inverse=True)[1]
    order, firsts, sizes = draw_groups(keys, size, rng)
    assert sorted(order[ranges(firsts, sizes)]) == list(range(500))
    assert (keys[order[ranges(firsts, sizes)]] == np.repeat(keys[order[firsts]], sizes)).all()
    assert sizes.max() == size and len(sizes) == (-(-np.bincount(keys) // size)).sum()


def test_grouped_rows_find_tastes_with_the_same_bits_on_any_threads(monkeypatch):
    monkeypatch.setattr(sampled, "_FEWEST_STEPS", 1)
    one, three = (fw.FMRanker(**FIXED, n_jobs=n).fit(tastes(n_items=400)) for n in (1, 3))
    assert one.best_params_["learning_rate"] == 0.25
    assert same_bits(one, three) and own_kind(one.recommend()) > 0.9
