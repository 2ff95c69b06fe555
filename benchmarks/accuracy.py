"""Test scores of our defaults beside the peers': python benchmarks/accuracy.py FOLDER --target NAME...

FOLDER, or each folder in it, holds train.csv, test.csv and perhaps valid.csv, gzipped or not. That is the layout of the
BARS benchmark, whose target is "label".
"""

import argparse
import json
import re
import time
from pathlib import Path

import numpy as np
import polars as pl
from common import WORK, run_peer
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

import fieldwise as fw

OURS = {"linear": "FM", "poly2": "FM", "fm": "FM", "ffm": "FFM", "widedeep": "WideDeep", "deepfm": "DeepFM"}
PEERS = ["logistic", "lightgbm", "catboost", "xlearn-fm", "xlearn-ffm"]


def scores(targets: pl.Series, predictions: np.ndarray, is_regression: bool) -> dict[str, float]:
    if is_regression:
        return {"RMSE": root_mean_squared_error(targets, predictions)}
    return {"logloss": log_loss(targets, predictions), "AUC": roc_auc_score(targets, predictions)}


def report(data: str, name: str, runs: list[dict[str, float]], seconds: float) -> None:
    means = ", ".join(f"{key} {np.mean([run[key] for run in runs]):.4f}" for key in runs[0])
    print(f"| {data} | {name} | {means} | {seconds:.1f} s |", flush=True)


def measure(folder: Path, given: argparse.Namespace) -> None:
    train, test, valid = (next(folder.glob(f"{part}.csv*"), None) for part in ("train", "test", "valid"))
    names = pl.read_csv(train, n_rows=0).columns
    target = next(name for name in given.target if name in names)
    targets = pl.read_csv(test, columns=[target]).to_series()
    is_regression = targets.n_unique() > 2
    columns = {name: fw.Categorical() for name in names if re.fullmatch(given.categorical, name) and name != target}
    columns |= {name: fw.Ignore() for name in given.ignore if name in names}

    def ours(name: str, **settings: object):
        kind = getattr(fw, OURS[name] + ("Regressor" if is_regression else "Classifier"))
        settings |= {"n_factors": 0} if name in ("linear", "poly2") else {}
        return kind(columns=columns | ({"pairs": fw.Cross()} if name == "poly2" else {}), **settings)

    for name in (name for name in given.models if name in OURS):
        runs, times = [], []
        for seed in range(given.seeds):
            start = time.perf_counter()
            model = ours(name, random_state=seed).fit(train, target, eval_set=valid if given.valid else None)
            times.append(time.perf_counter() - start)
            predictions = model.predict(test) if is_regression else model.predict_proba(test)[:, 1]
            runs.append(scores(targets, predictions, is_regression))
        report(folder.name, f"fieldwise {name}", runs, np.median(times))

    # The peers get our help: which columns are ids, and for those that need it, the rows binned and encoded.
    encoder = ours("linear", learning_rate=0.1, l2=1.0, max_epochs=1).fit(train, target)
    for part, path in ("train", train), ("test", test):
        encoder.export(WORK / f"accuracy-{part}.ffm", path)
    ids = [name for name, kind in encoder.columns_.items() if isinstance(kind, fw.Categorical)]
    unused = [name for name, kind in encoder.columns_.items() if isinstance(kind, fw.Ignore)]
    job = {
        "train": str(train),
        "test": str(test),
        "target": target,
        "ids": ids,
        "unused": unused,
        "regression": is_regression,
    }
    for name in (name for name in given.models if name in PEERS):
        run_peer("run_accuracy.py", name, json.dumps(job), threads=pl.thread_pool_size())
        result = np.load(WORK / "accuracy.npz")
        report(folder.name, name, [scores(targets, result["predictions"], is_regression)], result["seconds"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", nargs="+", default=["label"], help="a data set's target is the first that it has")
    parser.add_argument("--models", nargs="+", default=[*OURS, *PEERS], choices=[*OURS, *PEERS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--valid", action="store_true", help="stop on valid.csv, as BARS does")
    parser.add_argument("--categorical", default="", help="a pattern for the names of columns that hold integer ids")
    parser.add_argument("--ignore", nargs="+", default=[], help="columns to leave out")
    arguments = parser.parse_args()
    print("| Data | Model | Test score | Fit |\n|---|---|---|---|")
    for path in sorted(arguments.folder.resolve().glob("**/train.csv*")):
        measure(path.parent, arguments)
