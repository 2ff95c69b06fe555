"""For each loss: a table with a planted target, and how to fit it."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl
from support import QUICK, clicks

import fieldwise as fw

FEATURES = ["user", "item", "city", "price"]


@dataclass
class Job:
    parameters: dict | None  # of a regressor; None for a classifier
    metric: str
    roles: dict = field(default_factory=dict)


JOBS = {
    "binary": Job(None, "logloss", {"offset": "base"}),
    "softmax": Job(None, "logloss"),
    "squared_error": Job({}, "rmse", {"offset": "base"}),
    "poisson": Job({"loss": "poisson"}, "deviance", {"exposure": "years"}),
    "tweedie": Job({"loss": "tweedie", "power": 1.3}, "deviance", {"exposure": "years", "offset": "base"}),
    "quantile": Job({"loss": "quantile", "quantile": 0.8}, "pinball"),
    "log_loss": Job({"loss": "log_loss"}, "logloss"),
    "lambdarank": Job({"loss": "lambdarank"}, "ndcg", {"group": "query"}),
}


def table_for(loss, n_rows=900, seed=0):
    """The features of `clicks`, the columns of the job's roles, and the target "y". Queries are not adjacent."""
    table, rng = clicks(n_rows, seed), np.random.default_rng([seed, 1])
    roles = {"base": rng.normal(0, 0.5, n_rows), "years": rng.uniform(0.2, 2, n_rows)}
    roles["query"] = np.arange(n_rows) % (n_rows // 12)
    roles = {name: roles[name] for name in JOBS[loss].roles.values()}
    score = table["score"].to_numpy()
    counts = rng.poisson(np.exp(0.4 * score.clip(-5, 5) + roles.get("base", 0)) * roles.get("years", 1))
    noisy = score + roles.get("base", 0) + rng.logistic(size=n_rows) * (1 if loss == "binary" else 0.4)
    y = {
        "binary": noisy > 0,
        "softmax": np.array(["low", "mid", "top"])[np.digitize(noisy, [-1, 1])],
        "poisson": counts,
        "tweedie": rng.gamma(2 * counts + 1e-12, 50) * (counts > 0),
        "log_loss": 1 / (1 + np.exp(-noisy)),
        "lambdarank": np.digitize(noisy, [1, 2.5]),
    }.get(loss, noisy)
    return table.select(FEATURES).with_columns(y=pl.Series(y), **roles)


def estimator_for(model, loss, **changes):
    parameters = JOBS[loss].parameters
    task, settings = "Classifier" if parameters is None else "Regressor", QUICK | {"max_epochs": 8, "l2": 0.1}
    if model in ("linear", "fm", "ffm"):
        settings |= {"n_factors": 0} if model == "linear" else {}
        return getattr(fw, ("FFM" if model == "ffm" else "FM") + task)(**settings | (parameters or {}) | changes)
    settings |= {"learning_rate": 0.003, "l2": 5.0, "batch_size": 64, "max_epochs": 5, "n_jobs": 1}
    settings |= {} if model in ("fwfm", "hofm", "torch-fm", "torch-ffm") else {"hidden_units": [8]}
    return getattr(fw, "Deep" + task)(model.removeprefix("torch-"), **settings | (parameters or {}) | changes)


def fitted(model, loss, table=None, weight=None, **changes):
    table = table_for(loss) if table is None else table
    return estimator_for(model, loss, **changes).fit(table, "y", weight, **JOBS[loss].roles)


def outputs(estimator, X):
    """What ONNX and the server give: the positive label's probability, each class's, or the prediction."""
    if not hasattr(estimator, "predict_proba"):
        return estimator.predict(X)
    chances = estimator.predict_proba(X)
    return chances[:, 1] if chances.shape[1] == 2 else chances
