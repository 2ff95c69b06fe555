"""The tables of the accuracy benchmark: real ones from a folder, and generated ones of shapes that those lack."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from common import WORK
from scipy.special import expit


@dataclass(frozen=True)
class Table:
    target: str | None  # None in libsvm text
    task: str  # binary, multiclass, regression, poisson or lambdarank
    make: Callable[[Path], tuple[pl.DataFrame, pl.DataFrame]] | None = None  # else it is the folder of its name
    exposure: str | None = None
    ignored: list[str] = field(default_factory=list)
    is_in_time_order: bool = False  # which only the peers are told

    def files(self, folder: Path, name: str) -> list[Path]:
        """Gives the training file and the test file."""
        if self.make is None:
            return [next((folder / name).glob(f"{part}.*")) for part in ("train", "test")]
        paths = [WORK / f"{name}-{part}.csv" for part in ("train", "test")]
        for path, rows in zip(paths, self.make(folder), strict=True):
            rows.write_csv(path)
        return paths


def flights_by_time(folder: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    rows = pl.read_csv(folder / "nycflights13" / "train.csv.gz", infer_schema=False)
    rows = rows.sort("time_hour", maintain_order=True)
    is_early = pl.col("time_hour") < "2013-10-20"
    return rows.filter(is_early), rows.filter(~is_early)


def _zipf(rng: np.random.Generator, n_values: int, n_rows: int, power: float) -> np.ndarray:
    mass = np.arange(1, n_values + 1) ** -power
    return rng.choice(n_values, n_rows, p=mass / mass.sum())


def _labelled(columns: dict[str, np.ndarray], scores: np.ndarray, rng: np.random.Generator) -> pl.DataFrame:
    return pl.DataFrame(columns | {"y": (rng.random(len(scores)) < expit(scores)).astype(int)})


def _ids(prefix: str, numbers: np.ndarray) -> np.ndarray:
    return np.char.add(prefix, numbers.astype(str))


def wide(n_columns: int, _: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """5,000 rows of normal numbers, whose log odds are linear in them."""
    rng = np.random.default_rng([14, n_columns])
    numbers = rng.normal(size=(10_000, n_columns)).round(3)
    scores = numbers @ rng.normal(0, 3 / np.sqrt(n_columns), n_columns)
    rows = _labelled({f"x{i}": column for i, column in enumerate(numbers.T)}, scores, rng)
    return rows[:5000], rows[5000:]


def high_rank(_: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """200,000 rows of 10 ids, labelled by an FM of rank 48."""
    rng, columns, n_rows = np.random.default_rng(14), {}, 240_000
    scores, sums = np.full(n_rows, -0.7), np.zeros((n_rows, 48))
    for number, size in enumerate([900, 4000, 7, 7, 2, 3, 2, 9, 80, 230]):
        ids = _zipf(rng, size, n_rows, 0.9)
        vectors = rng.normal(0, 0.55, (size, 48))[ids]
        scores += rng.normal(0, 0.4, size)[ids] + (sums * vectors).sum(1)
        sums += vectors
        columns[f"C{number}"] = _ids("v", ids)
    rows = _labelled(columns, scores, rng)
    return rows[:200_000], rows[200_000:]


def news(_: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Three weeks of sessions, and the week after. Articles last about a day, and each session has a mood."""
    rng, n_sessions, n_articles, n_users = np.random.default_rng(14), 16_000, 2800, 20_000
    session = np.repeat(np.arange(n_sessions), rng.integers(3, 14, n_sessions))
    day = np.sort(rng.uniform(0, 28, n_sessions))[session]
    published = np.sort(rng.uniform(-2, 28, n_articles))
    article = np.maximum(np.searchsorted(published, day - rng.exponential(0.7, len(day))) - 1, 0)
    user = _zipf(rng, n_users, n_sessions, 0.6)[session]
    section, device = rng.integers(12, size=n_articles)[article], rng.integers(4, size=n_users)[user]
    position = np.arange(len(session)) - np.searchsorted(session, session)
    passing = rng.normal(0, 0.9, n_sessions)[session] + rng.normal(0, 0.8, n_articles)[article]
    passing += rng.normal(0, 0.25, 28)[day.astype(int)]
    lasting = rng.normal(0, 0.3, n_users)[user] + rng.normal(0, 0.4, (4, 12))[device, section] - 0.06 * position
    time = np.datetime64("2019-11-01T00:00:00") + (86_400 * day).astype("timedelta64[s]")
    ids = {"session": session, "user": user, "article": article, "section": section, "device": device}
    columns = {name: _ids(name[0], numbers) for name, numbers in ids.items()}
    rows = _labelled(columns | {"time": time.astype(str), "position": position}, passing + lasting - 2.4, rng)
    return rows.filter(day < 21), rows.filter(day >= 21)


TABLES = {
    "criteo": Table("label", "binary"),
    "amazon-access": Table("ACTION", "binary"),
    "adult": Table("income", "binary"),
    "bank-marketing": Table("y", "binary"),
    "nycflights13": Table("late", "binary"),
    "flights-by-time": Table("late", "binary", flights_by_time, is_in_time_order=True),
    "insteval": Table("y", "regression"),
    "employee-salaries": Table("current_annual_salary", "regression"),
    "movielens-small": Table("rating", "regression", ignored=["timestamp"]),
    "fremtpl2": Table("ClaimNb", "poisson", exposure="Exposure"),
    "videogame-genre": Table("Genre", "multiclass"),
    "mq2008": Table(None, "lambdarank"),
    "wide-100": Table("y", "binary", partial(wide, 100)),
    "wide-1000": Table("y", "binary", partial(wide, 1000)),
    "high-rank": Table("y", "binary", high_rank),
    "news": Table("y", "binary", news, is_in_time_order=True),
}
