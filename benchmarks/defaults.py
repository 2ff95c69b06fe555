"""The default fit beside a search, on generated rows with and without planted interactions."""

import numpy as np
import optuna
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fieldwise as fw

SIZES = [900, 4000, 7, 7, 2, 3, 2, 9, 80, 230]  # about those of the Frappe data set
N_TEST_ROWS, N_TRIALS = 50_000, 50


def generated(n_rows: int, spread: float) -> tuple[pl.DataFrame, np.ndarray]:
    """Zipf ids, and labels from an FM of rank 8 whose factors have this spread."""
    rng, columns = np.random.default_rng(7), {}
    scores, sums = np.full(n_rows, -0.7), np.zeros((n_rows, 8))
    for field, size in enumerate(SIZES):
        mass = 1 / np.arange(1, size + 1)
        ids = rng.choice(size, n_rows, p=mass / mass.sum())
        vectors = rng.normal(0, spread, (size, 8))[ids]
        scores += rng.normal(0, 0.4, size)[ids] + (sums * vectors).sum(1)
        sums += vectors
        columns[f"C{field}"] = [f"v{id_}" for id_ in ids]
    return pl.DataFrame(columns), rng.random(n_rows) < 1 / (1 + np.exp(-scores))


def searched(kind: type, X: pl.DataFrame, y: np.ndarray):
    """The best of the trials, by the loss on each one's own validation rows."""

    def loss(trial: optuna.Trial) -> float:
        model = kind(
            trial.suggest_categorical("n_factors", [4, 16, 64] if kind is fw.FMClassifier else [4, 16]),
            learning_rate=trial.suggest_float("learning_rate", 0.01, 0.5, log=True),
            l2=trial.suggest_float("l2", 0.003, 10, log=True),
            linear_l2=trial.suggest_float("linear_l2", 0.1, 100, log=True),
            dropout=trial.suggest_float("dropout", 0, 0.4),
        ).fit(X[len(X) // 5 :], y[len(X) // 5 :], eval_set=(X[: len(X) // 5], y[: len(X) // 5]))
        return min(record["valid_loss"] for record in model.history_)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(loss, N_TRIALS)
    return kind(**study.best_params).fit(X, y)


def tuned_logistic(X: pl.DataFrame, y: np.ndarray):
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": np.logspace(-2, 1, 7)}, scoring="neg_log_loss")
    return make_pipeline(OneHotEncoder(handle_unknown="ignore"), search).fit(X, y)


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print("| Interactions | Rows | Model | Default | Beside | Gap |\n|---|---|---|---|---|---|")
    for spread, n_rows in (0.35, 2000), (0.35, 50_000), (0.0, 200), (0.0, 2000), (0.0, 50_000):
        X, y = generated(n_rows + N_TEST_ROWS, spread)
        train, test = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
        for kind in fw.FMClassifier, fw.FFMClassifier:
            models = kind().fit(*train), searched(kind, *train) if spread else tuned_logistic(*train)
            ours, theirs = (log_loss(test[1], model.predict_proba(test[0])) for model in models)
            beside = f"{N_TRIALS} trials" if spread else "tuned logistic"
            cells = "planted" if spread else "none", f"{n_rows:,}", kind.__name__.removesuffix("Classifier")
            print(
                f"| {' | '.join(cells)} | {ours:.4f} | {beside} {theirs:.4f} | {ours / theirs - 1:+.1%} |", flush=True
            )
