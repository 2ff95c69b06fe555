"""FMRanker beside implicit's ALS and LightFM: python benchmarks/recommenders.py [PART...].

Times are CPU seconds of a whole fit on one thread, any search included. The part `quality` draws docs/ranking.png.
"""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

import interactions
import numpy as np
import polars as pl
from common import HERE, WORK, Row, run_fieldwise, run_peer, show
from interactions import DATA, Split
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import fieldwise as fw

# Factors, regularization and alpha, chosen on rows held out of each training set. The part `tune` does that for the
# two small sets. Rows are compared with the last of each list.
IMPLICIT = {
    "gowalla": [(64, 20, 40), (256, 10, 20)],
    "movielens-small": [(64, 40, 5), (256, 40, 5)],
    "generated, dense": [(64, 80, 5)],
}
LIGHTFM = {"no_components": 64, "epochs": 30, "user_alpha": 1e-3, "item_alpha": 1e-3}  # the best of six, likewise
ITERATIONS = 15  # implicit's default


@dataclass(frozen=True)
class Fit:
    label: str
    seconds: float
    quality: float
    objective: float = np.nan


def peer(script: str, split: Split, label: str, settings: dict) -> Fit:
    np.save(WORK / "pairs.npy", split.train)
    printed = run_peer(script, WORK / "pairs.npy", WORK / "vectors.npz", json.dumps(settings))
    seconds, *objective = map(float, printed.split())
    return Fit(label, seconds, split.quality(**np.load(WORK / "vectors.npz")), *objective)


def implicit(split: Split, factors: int, regularization: float, alpha: float) -> Fit:
    settings = {"factors": factors, "regularization": regularization, "alpha": alpha, "iterations": ITERATIONS}
    return peer("run_implicit.py", split, f"implicit, {factors} factors", settings | {"random_state": 0})


def fitted(split: Split, **settings: object) -> tuple[fw.FMRanker, float]:
    start = time.process_time()
    model = fw.FMRanker(user="user", item="item", n_jobs=1, **settings).fit(
        pl.DataFrame(split.train.T, ["user", "item"])
    )
    return model, time.process_time() - start


def quality_of(model: fw.FMRanker, split: Split) -> float:
    users, items = model.user_vectors().sort("user"), model.item_vectors().sort("item")
    return split.quality(users["vector"].to_numpy(), items["vector"].to_numpy())


@cache
def compile_kernels() -> None:
    rng = np.random.default_rng(0)
    rows = {"user": rng.integers(50, size=600), "item": rng.integers(50, size=600)}
    for n_factors in (16, 32, 64, 128, 256):
        fw.FMRanker(n_factors, user="user", item="item", max_epochs=1, n_jobs=1).fit(rows)


def sweeps(split: Split, theirs: Fit, factors: int, regularization: float, alpha: float) -> Iterator[Row]:
    """With these settings the two have one objective."""
    same = {"n_factors": factors, "l2": regularization, "confidence": alpha - 1, "l2_exponent": 0}
    (_, with_one), (model, with_all) = (
        fitted(split, solver="ials", early_stopping=False, max_epochs=n, **same) for n in (1, ITERATIONS)
    )
    objectives = np.array([record["train_loss"] for record in model.history_])
    reached = np.flatnonzero(objectives <= theirs.objective)
    note = f"after {ITERATIONS} sweeps, objective {objectives[-1]:.5f} against {theirs.objective:.5f}"
    note += f", which sweep {reached[0] + 1} reaches" if len(reached) else ""
    sweep = (with_all - with_one) / (ITERATIONS - 1)
    yield Row(
        f"{split.name}, an iALS sweep, {factors} factors", sweep, "implicit", theirs.seconds / ITERATIONS, note=note
    )


def draw(fits: dict[str, list[Fit]]) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, (title, points) in zip(figure.subplots(1, len(fits), squeeze=False)[0], fits.items(), strict=True):
        for fit in points:
            is_ours = "fieldwise" in fit.label
            axes.plot(fit.seconds, fit.quality, "o", color="#2a6f97" if is_ours else "#c1662f")
            place = {"xytext": (0, 6 if is_ours else -12), "textcoords": "offset points", "ha": "center", "fontsize": 8}
            axes.annotate(fit.label, (fit.seconds, fit.quality), **place)
        axes.set(title=title, xlabel="CPU seconds")
        qualities, longest = [fit.quality for fit in points], max(fit.seconds for fit in points)
        axes.set(xlim=(-0.12 * longest, 1.25 * longest), ylim=(0.95 * min(qualities), 1.04 * max(qualities)))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs" / "ranking.png", dpi=100)


def splits() -> Iterator[Split]:
    if DATA.is_dir():
        yield interactions.real("gowalla", "recall", 20)
        yield interactions.real("movielens-small", "NDCG", 10)
    yield interactions.dense()


def quality() -> Iterator[Row]:
    fits = {}
    compile_kernels()
    for split in splits():
        metric, theirs = f"{split.metric}@{split.top}", [implicit(split, *row) for row in IMPLICIT[split.name]]
        best, ours = theirs[-1], []
        yield from sweeps(split, best, *IMPLICIT[split.name][-1])
        for fit in theirs:
            yield Row(f"{split.name}, {fit.label}", fit.seconds, note=f"{metric} {fit.quality:.4f}; not fieldwise")
        for effort in ("low", "normal"):
            model, seconds = fitted(split, effort=effort)
            ours.append(Fit(f"fieldwise, {effort}", seconds, quality_of(model, split)))
            note = f"{metric} {ours[-1].quality:.4f} against {best.quality:.4f}; {model.best_params_}"
            yield Row(f"{split.name}, effort {effort}", seconds, best.label, best.seconds, note=note)
        fits[f"{split.name}: {metric}"] = theirs + ours
    draw(fits)


def lightfm() -> Iterator[Row]:
    if DATA.is_dir():
        split = interactions.real("movielens-small", "NDCG", 10)
        fits = [peer("run_lightfm.py", split, "", LIGHTFM | {"random_state": seed}) for seed in range(3)]
        seconds, ndcg = np.mean([(fit.seconds, fit.quality) for fit in fits], 0)
        yield Row(f"{split.name}, LightFM WARP", seconds, note=f"NDCG@10 {ndcg:.4f}, over 3 seeds; not fieldwise")


def tune() -> Iterator[Row]:
    """Scores a grid of implicit's settings on a fifth of the training pairs."""
    for split in (split for split in splits() if split.name != "gowalla"):
        is_held = np.random.default_rng(0).random(split.train.shape[1]) < 0.2
        inner = Split.of(split.name, split.train[:, ~is_held], split.train[:, is_held], split.metric, split.top)
        for alpha, ratio in product((2, 5, 10), (4, 8, 12) if split.name == "movielens-small" else (8, 16, 24)):
            fit = implicit(inner, 64, alpha * ratio, alpha)
            yield Row(
                f"{split.name}, regularization {alpha * ratio}, alpha {alpha}", fit.seconds, note=f"{fit.quality:.4f}"
            )


def new_items() -> Iterator[Row]:
    """Takes every tenth film out of movielens-small's training rows, and ranks those by their genres and tags."""
    if not (folder := DATA / "movielens-small").is_dir():
        return
    train, test = (pl.read_csv(folder / f"{part}.csv.gz", columns=["userId", "movieId"]) for part in ("train", "test"))
    tags = pl.read_csv(folder / "tags.csv").group_by("movieId").agg(pl.col("tag").str.to_lowercase().unique().sort())
    films = pl.read_csv(folder / "movies.csv", columns=["movieId", "genres"]).join(tags, "movieId", "left")
    is_new = pl.col("movieId") % 10 == 0
    for solver, described in product(("adagrad", "ials"), (films.drop("tag"), films)):
        columns, start = {"films": fw.SideTable(described, "movieId")}, time.process_time()
        model = fw.FMRanker(user="userId", item="movieId", solver=solver, columns=columns, effort="low", n_jobs=1)
        model.fit(train.filter(~is_new))
        seconds, result = time.process_time() - start, model.evaluate(test.filter(is_new))
        note = "NDCG@10 {new_items_ndcg:.3f} among {new_items} films; by chance {new_items_chance_ndcg:.3f}"
        yield Row(f"New films by {' and '.join(described.columns[1:])}, {solver}", seconds, note=note.format(**result))


def memory() -> Iterator[Row]:
    """Measures the peak of a whole command, which tries both solvers for an epoch, validates and fits again."""
    compile_kernels()
    for scale in (1, 10):
        interactions.sparse(scale).write_parquet(WORK / "interactions.parquet")
        flags = "--task ranking --user user --item item --factors 64 --epochs 1 --effort low -o ranker.fw"
        process = run_fieldwise("train", "interactions.parquet", *flags.split(), threads=1)
        yield Row(f"Peak memory, generated, {scale} times gowalla's size", process.peak_bytes / 1e6, unit="MB")


PARTS = {part.__name__: part for part in (quality, lightfm, new_items, memory, tune)}


def measure(names: tuple[str, ...] = ("quality", "lightfm", "new_items", "memory")) -> Iterator[Row]:
    with threadpool_limits(1):
        for name in names:
            yield from PARTS[name]()


if __name__ == "__main__":
    show(measure(tuple(sys.argv[1:])) if sys.argv[1:] else measure())
