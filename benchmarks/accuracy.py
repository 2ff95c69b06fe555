"""Test loss and CPU time of our defaults beside the peers': python benchmarks/accuracy.py FOLDER

FOLDER has a folder for each real table of tables.py, with its train and test files. For a table of your own in that
layout, which is also that of the BARS benchmark, give --tables NAME and its --target.
"""

import argparse
import gzip
import json
import re
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from common import HERE, WORK, run_peer
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss, mean_poisson_deviance, ndcg_score, root_mean_squared_error
from tables import TABLES, Table

import fieldwise as fw

OURS = {"linear": "FM", "poly2": "FM", "fm": "FM", "ffm": "FFM", "widedeep": "WideDeep", "deepfm": "DeepFM"}
TREES = ["lightgbm", "lightgbm-tuned", "catboost"]
ON_ENCODED_ROWS = ["logistic", "xlearn-fm", "xlearn-ffm"]  # for two classes and plain regression
METRICS = {"regression": "RMSE", "poisson": "Poisson deviance", "lambdarank": "NDCG@10"}


def ndcg(test: Path, scores: np.ndarray) -> float:
    """Gains are 2^grade − 1, and the mean is over the queries that have a relevant row."""
    with gzip.open(test) if test.suffix == ".gz" else test.open("rb") as file:
        _, grades, queries = load_svmlight_file(file, query_id=True)
    masks = [queries == query for query in np.unique(queries[grades > 0])]
    return float(np.mean([ndcg_score([2 ** grades[own] - 1], [scores[own]], k=10) for own in masks]))


def figure(table: Table, test: Path, predictions: np.ndarray) -> float:
    """Scores every model alike, by scikit-learn's metrics."""
    if table.task == "lambdarank":
        return ndcg(test, predictions)
    targets = pl.read_csv(test, columns=[table.target], infer_schema_length=None).to_series()
    metric = {"regression": root_mean_squared_error, "poisson": mean_poisson_deviance}.get(table.task, log_loss)
    return metric(targets, predictions)


class Benchmark:
    def __init__(self, name: str, given: argparse.Namespace) -> None:
        self.name, self.given = name, given
        self.table = Table(given.target, given.task) if given.target else TABLES[name]
        self.train, self.test = self.table.files(given.folder.resolve(), name)
        names = pl.read_csv(self.train, n_rows=0).columns if given.categorical else []
        ids = [name for name in names if re.fullmatch(given.categorical, name) and name != self.table.target]
        self.columns = dict.fromkeys(ids, fw.Categorical()) | dict.fromkeys(self.table.ignored, fw.Ignore())

    def fitted(self, model: str, **settings: object):
        table, is_classifier = self.table, self.table.task in ("binary", "multiclass")
        settings |= {"n_factors": 0} if model in ("linear", "poly2") else {}
        settings |= {"loss": table.task} if table.task in ("poisson", "lambdarank") else {}
        columns = self.columns | ({"pairs": fw.Cross()} if model == "poly2" else {})
        kind = getattr(fw, OURS[model] + ("Classifier" if is_classifier else "Regressor"))
        roles = {"exposure": table.exposure} if table.exposure else {}
        roles |= {"eval_set": next(self.train.parent.glob("valid.*"))} if self.given.valid else {}
        estimator = kind(columns=columns or None, n_jobs=self.given.threads, **settings)
        return estimator.fit(self.train, table.target, **roles)

    def ours(self, model: str, seed: int) -> tuple[np.ndarray, float]:
        start = time.process_time()
        fitted = self.fitted(model, effort=self.given.effort, random_state=seed)
        seconds = time.process_time() - start
        return (fitted.predict_proba if hasattr(fitted, "classes_") else fitted.predict)(self.test), seconds

    def peer(self, name: str) -> tuple[np.ndarray, float]:
        """A peer is told which columns are ids and times. Those that need it get the rows binned and encoded."""
        encoder = self.fitted("linear", learning_rate=0.1, l2=1.0, max_epochs=1)
        if name in ON_ENCODED_ROWS:
            for part, path in ("train", self.train), ("test", self.test):
                encoder.export(WORK / f"accuracy-{part}.ffm", path)

        def named(*kinds: type) -> list[str]:
            own = {name: kind for name, kind in encoder.columns_.items() if not getattr(kind, "source", None)}
            return [name for name, kind in own.items() if isinstance(kind, kinds)]

        job = {key: getattr(self.table, key) for key in ("target", "task", "exposure", "is_in_time_order")}
        job |= {"train": str(self.train), "test": str(self.test), "threads": self.given.threads}
        job |= {"ids": named(fw.Categorical, fw.Text), "times": named(fw.Timestamp), "unused": named(fw.Ignore)}
        run_peer("run_accuracy.py", name, json.dumps(job), threads=self.given.threads)
        result = np.load(WORK / "accuracy.npz")
        return result["predictions"], float(result["seconds"])

    def report(self, model: str) -> None:
        if model in ON_ENCODED_ROWS and self.table.task not in ("binary", "regression"):
            return
        runs = [self.ours(model, seed) for seed in range(self.given.seeds)] if model in OURS else [self.peer(model)]
        figures = [figure(self.table, self.test, predictions) for predictions, _ in runs]
        spread = f"{min(figures):.5g} to {max(figures):.5g}" if len(runs) > 1 else "one run"
        cells = self.name, model, METRICS.get(self.table.task, "logloss"), f"{np.mean(figures):.5g}", spread
        print(f"| {' | '.join(cells)} | {np.median([seconds for _, seconds in runs]):.1f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", default=list(TABLES))
    models = ["fm", "ffm", "lightgbm-tuned", "catboost"]
    parser.add_argument("--models", nargs="+", default=models, choices=[*OURS, *TREES, *ON_ENCODED_ROWS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--threads", type=int, default=1, help="more make the CPU time longer, as threads wait")
    parser.add_argument("--target", help="of a table of your own")
    parser.add_argument("--task", default="binary", choices=["binary", "multiclass", "regression"], help="likewise")
    parser.add_argument("--valid", action="store_true", help="stop on the valid file, as BARS does")
    parser.add_argument("--categorical", default="", help="a pattern for the names of columns that hold integer ids")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", fw.FieldwiseWarning)
    for own in OURS.keys() & arguments.models:  # so that no figure includes imports or loading kernels
        getattr(fw, f"{OURS[own]}Classifier")().fit(HERE.parent / "examples/data/clicks-test.csv", "clicked")
    print("| Table | Model | Metric | Test | Range | CPU |\n|---|---|---|---|---|---|")
    for table_name in arguments.tables:
        benchmark = Benchmark(table_name, arguments)
        for model_name in arguments.models:
            benchmark.report(model_name)
