"""Gibbs sampling beside myFM: one sweep of generated ratings, and whole fits on movielens-small if it is there."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from common import HERE, WORK, Row, run_peer, seconds, show

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.training.fit import fit
from fieldwise.training.progress import Progress
from fieldwise.training.settings import Settings

MOVIELENS = Path(os.environ.get("FIELDWISE_DATA", HERE.parents[1] / "shared" / "data")) / "movielens-small"
IDS = ["userId", "movieId"]
COLUMNS = {name: fw.Categorical() for name in IDS}


def generated_ratings(n_rows: int = 1_000_000, n_users: int = 6000, n_movies: int = 3700) -> pl.DataFrame:
    """The size and skew of MovieLens 1M, from a planted FM with 8 factors."""
    rng = np.random.default_rng(0)
    ids, score, vectors = {}, 3.6 + rng.normal(0, 0.8, n_rows), []
    for name, n in zip(IDS, (n_users, n_movies), strict=True):
        shares = rng.lognormal(size=n)
        ids[name] = rng.choice(n, n_rows, p=shares / shares.sum())
        score += rng.normal(0, 0.4, n)[ids[name]]
        vectors.append(rng.normal(0, 0.4, (n, 8))[ids[name]])
    return pl.DataFrame(ids | {"rating": score + (vectors[0] * vectors[1]).sum(1)})


def myfm(train: pl.DataFrame, test: pl.DataFrame, n_factors: int, n_sweeps: int) -> dict[str, float]:
    path = WORK / "ratings.npz"
    np.savez(path, ids=train[IDS], targets=train["rating"], test_ids=test[IDS], test_targets=test["rating"])
    return json.loads(run_peer("run_myfm.py", path, n_factors, n_sweeps))


def rmse(predictions: np.ndarray, test: pl.DataFrame) -> float:
    return float(np.sqrt(np.mean((predictions - test["rating"].to_numpy()) ** 2)))


class SweepTimes(Progress):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def epoch(self, record: dict) -> None:
        self.ends.append(time.perf_counter())


def sweeps(n_sweeps: int = 12) -> Iterator[Row]:
    ratings = generated_ratings()
    train, test = ratings[:900_000], ratings[900_000:]
    theirs = myfm(train, test, 32, n_sweeps)
    for n_threads in 1, 2:
        settings = Settings(solver="gibbs", n_factors=32, max_epochs=n_sweeps, columns=COLUMNS, n_jobs=n_threads)
        model = fit(Labelled.of(train, "rating"), settings, progress=(times := SweepTimes()))
        error = rmse(np.concatenate([model.predict(batch) for batch in model.batches(test)]), test)
        yield Row(
            f"Gibbs k=32, one sweep of 900,000 generated ratings, {n_threads} thread{'s' * (n_threads > 1)}",
            float(np.diff(times.ends).mean()),
            "myFM, 1 thread",
            theirs["sweep"],
            note=f"RMSE after {n_sweeps} sweeps {error:.4f} and {theirs['rmse']:.4f}",
        )


def movielens_columns() -> dict:
    return {
        "rated": fw.History("userId", "movieId", "timestamp", mode="all"),
        "timestamp": fw.Timestamp(),
        "movies": fw.SideTable(MOVIELENS / "movies.csv", "movieId", columns={"title": fw.Ignore()}),
    }


def movielens() -> Iterator[Row]:
    train, test = (pl.read_csv(MOVIELENS / f"{part}.csv.gz") for part in ("train", "test"))

    def fitted(columns: dict) -> tuple[float, str]:
        model = fw.FMRegressor(solver="gibbs", columns=columns)
        took, inside = seconds(lambda: model.fit(train, "rating")), []
        for coverage in 0.5, 0.9:
            lower, upper = model.predict_interval(test, coverage).T
            inside.append(f"{coverage:.0%} intervals hold {test['rating'].is_between(lower, upper).mean():.1%}")
        return took, "; ".join([f"RMSE {rmse(model.predict(test), test):.4f}", *inside])

    theirs, (took, note) = myfm(train, test, 10, 300), fitted({"timestamp": fw.Ignore()})
    note += f"; myFM's RMSE {theirs['rmse']:.4f}"
    yield Row("Gibbs at defaults (k=32), movielens-small ids", took, "myFM k=10", theirs["fit"], note=note)
    took, note = fitted(movielens_columns())
    yield Row("The same with history, time and genres", took, note=note)


def measure() -> Iterator[Row]:
    yield from sweeps()
    if MOVIELENS.is_dir():
        yield from movielens()


if __name__ == "__main__":
    show(measure())
