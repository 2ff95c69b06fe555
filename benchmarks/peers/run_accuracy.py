"""Fit one peer at its defaults, and save its test predictions and seconds in accuracy.npz: NAME JOB_JSON."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

name, job = sys.argv[1], json.loads(sys.argv[2])
ENCODED = ["accuracy-train.ffm", "accuracy-test.ffm"]


def predictions(model, X):
    return model.predict(X) if job["regression"] else model.predict_proba(X)[:, 1]


def boosted():
    train, test = (pd.read_csv(job[part], dtype=dict.fromkeys(job["ids"], str)) for part in ("train", "test"))
    rows = pd.concat([train, test]).drop(columns=[job["target"], *job["unused"]])
    rows[job["ids"]] = rows[job["ids"]].fillna("").astype("category")
    kind = "Regressor" if job["regression"] else "Classifier"
    if name == "catboost":
        import catboost

        model = getattr(catboost, f"CatBoost{kind}")(cat_features=job["ids"], verbose=0, allow_writing_files=False)
    else:
        import lightgbm

        model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1)
    return predictions(model.fit(rows[: len(train)], train[job["target"]]), rows[len(train) :])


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
    strengths = np.logspace(-2, 1, 7)
    if job["regression"]:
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
    model.fit({"task": "reg" if job["regression"] else "binary"}, "accuracy.model")
    model.setTest(ENCODED[1])
    if not job["regression"]:
        model.setSigmoid()
    model.predict("accuracy.model", "accuracy.out")
    return np.loadtxt("accuracy.out")


start = time.perf_counter()
result = {"logistic": logistic, "lightgbm": boosted, "catboost": boosted}.get(name, xlearn_default)()
np.savez("accuracy.npz", predictions=result, seconds=time.perf_counter() - start)
