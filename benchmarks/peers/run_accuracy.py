"""Fits one peer, and saves its test predictions and CPU seconds in accuracy.npz: NAME JOB_JSON."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

name, job = sys.argv[1], json.loads(sys.argv[2])
ENCODED = ["accuracy-train.ffm", "accuracy-test.ffm"]
TASK = job["task"]
IS_CLASSIFIER = TASK in ("binary", "multiclass")
# LightGBM's candidates: its defaults, smaller and larger trees, and each with its ids smoothed more.
CANDIDATES = [
    {"num_leaves": leaves, "min_child_samples": least, "colsample_bytree": share} | smoothing
    for leaves, least, share in ((31, 20, 1.0), (7, 20, 0.5), (127, 50, 0.5))
    for smoothing in ({}, {"cat_smooth": 100, "cat_l2": 50, "min_data_per_group": 20, "reg_lambda": 10})
]


def predictions(model, X):
    return model.predict_proba(X) if IS_CLASSIFIER else model.predict(X)


def frames():
    """Gives the training rows, their targets and the test rows. A time is both an id and a number."""
    if TASK == "lambdarank":
        from sklearn.datasets import load_svmlight_files

        train, grades, queries, test, _, _ = load_svmlight_files([job["train"], job["test"]], query_id=True)
        return pd.DataFrame(train.toarray(), queries), pd.Series(grades, queries), pd.DataFrame(test.toarray())
    ids = job["ids"] + job["times"]
    train, test = (pd.read_csv(job[part], dtype=dict.fromkeys(ids, str)) for part in ("train", "test"))
    rows = pd.concat([train, test], ignore_index=True).drop(columns=[job["target"], *job["unused"]])
    for column in job["times"]:
        rows[f"{column}_number"] = pd.to_datetime(rows[column], utc=True).astype("int64") // 10**6
    rows[ids] = rows[ids].fillna("").astype("category")
    return rows[: len(train)].copy(), train[job["target"]], rows[len(train) :].copy()


def query_sizes(rows):
    return np.diff(np.flatnonzero(np.diff(rows.index, prepend=-1, append=-1)))


def catboost(X, y, weights):
    import catboost

    kind = "Ranker" if TASK == "lambdarank" else "Classifier" if IS_CLASSIFIER else "Regressor"
    settings = {"loss_function": "Poisson"} if TASK == "poisson" else {}
    model = getattr(catboost, f"CatBoost{kind}")(
        verbose=0, allow_writing_files=False, thread_count=job["threads"], **settings
    )
    queries = X.index.to_numpy() if TASK == "lambdarank" else None
    return model.fit(catboost.Pool(X, y, job["ids"] + job["times"], weight=weights, group_id=queries))


def lightgbm(X, y, weights, held=None, **settings):
    """With a mask of rows that are `held` out, it stops early on those."""
    import lightgbm

    kind = "Ranker" if TASK == "lambdarank" else "Classifier" if IS_CLASSIFIER else "Regressor"
    settings |= {"objective": "poisson"} if TASK == "poisson" else {}
    model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1, n_jobs=job["threads"], **settings)
    kept, options = np.ones(len(X), bool) if held is None else ~held, {}
    if held is not None:
        options = {"eval_set": [(X[held], y[held])], "callbacks": [lightgbm.early_stopping(30, verbose=False)]}
        options |= {} if weights is None else {"eval_sample_weight": [weights[held]]}
        options |= {"eval_group": [query_sizes(X[held])], "eval_at": [10]} if kind == "Ranker" else {}
    options |= {"group": query_sizes(X[kept])} if kind == "Ranker" else {}
    return model.fit(X[kept], y[kept], sample_weight=None if weights is None else weights[kept], **options)


def lightgbm_tuned(X, y, weights):
    """Each candidate stops early on a fifth of the rows, and the best is fitted again on all of them."""
    units = pd.factorize(X.index)[0]  # rows, or queries
    order = np.arange(units.max() + 1)
    order = order if job["is_in_time_order"] else np.random.default_rng(0).permutation(order)
    held = order[units] >= 0.8 * len(order)

    def tried(settings):
        model = lightgbm(X, y, weights, held, n_estimators=2000, learning_rate=0.05, **settings)
        (score,) = model.best_score_["valid_0"].values()
        return -score if TASK == "lambdarank" else score, settings | {"n_estimators": model.best_iteration_}

    _, best = min(map(tried, CANDIDATES), key=lambda result: result[0])
    return lightgbm(X, y, weights, learning_rate=0.05, **best)


def boosted():
    """Counts are fitted as rates that weigh their exposure, which has the same optimum as an offset."""
    X, y, test = frames()
    fit = {"catboost": catboost, "lightgbm": lightgbm, "lightgbm-tuned": lightgbm_tuned}[name]
    if not job["exposure"]:
        return predictions(fit(X, y, None), test)
    exposures, test_exposures = X.pop(job["exposure"]), test.pop(job["exposure"])
    return predictions(fit(X, y / exposures, exposures), test) * test_exposures.to_numpy()


def logistic():
    """Logistic or ridge regression, with its strength tuned by cross-validation."""
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.model_selection import GridSearchCV

    def read(path):
        lines = [line.split() for line in Path(path).read_text().splitlines()]
        rows = [{key: float(value) for key, value in (token.rsplit(":", 1) for token in line[1:])} for line in lines]
        return rows, [float(line[0]) for line in lines]

    (train, targets), (test, _), vectorizer = *map(read, ENCODED), DictVectorizer(sort=False)
    strengths = np.logspace(-3, 1, 9)
    if TASK == "regression":
        search = GridSearchCV(Ridge(), {"alpha": 1 / strengths}, cv=5)
    else:
        search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": strengths}, scoring="neg_log_loss", cv=5)
    return predictions(search.fit(vectorizer.fit_transform(train), targets), vectorizer.transform(test))


def xlearn_default():
    """It stops on a tenth of the training rows."""
    os.environ.setdefault("USER", "benchmark")
    import xlearn

    lines = Path(ENCODED[0]).read_text().splitlines(keepends=True)
    Path("accuracy-a.ffm").write_text("".join(line for i, line in enumerate(lines) if i % 10))
    Path("accuracy-b.ffm").write_text("".join(lines[::10]))
    for cache in Path().glob("accuracy-*.bin"):
        cache.unlink()
    model = xlearn.create_ffm() if name.endswith("ffm") else xlearn.create_fm()
    model.setTrain("accuracy-a.ffm")
    model.setValidate("accuracy-b.ffm")
    model.fit({"task": "binary" if IS_CLASSIFIER else "reg"}, "accuracy.model")
    model.setTest(ENCODED[1])
    if IS_CLASSIFIER:
        model.setSigmoid()
    model.predict("accuracy.model", "accuracy.out")
    return np.loadtxt("accuracy.out")


warnings.filterwarnings("ignore", "The argument 'eval_set' is deprecated")  # Older releases have no other.
start = time.process_time()
result = logistic() if name == "logistic" else xlearn_default() if name.startswith("xlearn") else boosted()
np.savez("accuracy.npz", predictions=result, seconds=time.process_time() - start)
