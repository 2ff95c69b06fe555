"""An epoch of DeepFM on one thread, beside torch-rechub and beside the MLP alone."""

import json
from collections.abc import Iterator

import numpy as np
import polars as pl
import torch
import workload
from common import WORK, EpochClock, Row, run_peer, seconds, show
from sklearn.metrics import log_loss

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.networks.layers import MLP
from fieldwise.networks.runtime import threads
from fieldwise.training import fit
from fieldwise.training.settings import Settings

BATCH, N_FACTORS, N_STEPS = 2048, 16, 60
N_ROWS = BATCH * N_STEPS


def generated() -> dict[str, np.ndarray]:
    """The first rows of the million, with each field's ids numbered from 0 over all of them."""
    ids, labels = workload.generate(1_000_000, 1)
    for column in ids.T:
        column[:] = np.unique(column, return_inverse=True)[1]
    train, test = np.s_[:N_ROWS], np.s_[-20_000:]
    parts = {"train": ids[train], "train_labels": labels[train], "test": ids[test], "test_labels": labels[test]}
    return parts | {"sizes": ids.max(0) + 1}


def ours(data: dict[str, np.ndarray], hidden_units: list[int]) -> tuple[float, float]:
    """Seconds and test loss. Rows of no weight give every id a place, so that the table has the peer's size."""
    every_id = np.arange(data["sizes"].max())[:, None] % data["sizes"]
    train, test = pl.DataFrame(np.vstack([data["train"], every_id])), pl.DataFrame(data["test"])
    labels, weights = np.resize(data["train_labels"], len(train)), (np.arange(len(train)) < N_ROWS).astype(float)
    columns = dict.fromkeys(train.columns, fw.Categorical(min_count=1))
    options = {"hidden_units": hidden_units, "batch_size": BATCH, "device": "cpu"}
    one_epoch = {"max_epochs": 1, "early_stopping": False, "n_jobs": 1}
    settings = Settings(model="deepfm", n_factors=N_FACTORS, dropout=0.0, columns=columns, **options, **one_epoch)
    model = fit.fit(Labelled.of(train, labels, weights), settings, None, clock := EpochClock())
    predictions = np.concatenate([model.predict(batch) for batch in model.batches(test)])
    return clock.seconds, log_loss(data["test_labels"], predictions)


def mlp_alone(hidden_units: list[int]) -> float:
    """Rows a second through the forward and backward pass, with no table and no optimiser."""
    inputs = torch.randn(BATCH, len(workload.SIZES) * N_FACTORS, requires_grad=True)
    mlp = MLP(inputs.shape[1], hidden_units, batch_norm=True)

    def passes(n: int) -> None:
        for _ in range(n):
            torch.autograd.grad(mlp(inputs).sum(), [inputs, *mlp.parameters()])

    with threads(1):
        passes(2)
        return 20 * BATCH / seconds(lambda: passes(20))


def measure() -> Iterator[Row]:
    data = generated()
    np.savez(path := WORK / "deep.npz", **data)
    for hidden_units in [256, 128], [400, 400, 400]:
        job = f"DeepFM k={N_FACTORS}, {'-'.join(map(str, hidden_units))}, batches of {BATCH}, 1 thread"
        settings = {"n_factors": N_FACTORS, "batch_size": BATCH, "hidden_units": hidden_units, "dropout": 0.0}
        their_seconds, their_loss = json.loads(run_peer("run_rechub.py", path, json.dumps(settings)).splitlines()[-1])
        our_seconds, our_loss = ours(data, hidden_units)
        note = f"logloss {our_loss:.4f} against {their_loss:.4f}; both with batch norm and no dropout"
        yield Row(job, N_ROWS / our_seconds, "torch-rechub", N_ROWS / their_seconds, "rows/s", note)
        yield Row(job, N_ROWS / our_seconds, "the MLP alone", mlp_alone(hidden_units), "rows/s")


if __name__ == "__main__":
    show(measure())
