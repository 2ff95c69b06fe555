"""Training and scoring on a GPU: python benchmarks/gpu.py. It needs only PyTorch and our own dependencies.

`--device cpu --rows 20000` tries the script where there is no GPU.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import polars as pl
import torch
import workload
from common import EpochClock, Row, show
from sklearn.metrics import log_loss
from torch import nn

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.models.model import Model
from fieldwise.networks.layers import MLP
from fieldwise.training import fit
from fieldwise.training.settings import Settings
from fieldwise.training.solvers.deep import devices

BATCH, N_FACTORS, HIDDEN_UNITS = 2048, 16, [400, 400, 400]
N_FIELDS, WIDTH = len(workload.SIZES), len(workload.SIZES) * N_FACTORS
EPOCHS = 2  # The first warms up, and the second is timed.


class PlainDeepFM(nn.Module):
    """DeepFM as the zoos write it, with dense embeddings under one Adam. It stands in for torch-rechub's."""

    def __init__(self) -> None:
        super().__init__()
        self.weights, self.vectors = (nn.Embedding(int(workload.SIZES.sum()), k) for k in (1, N_FACTORS))
        for table in self.weights, self.vectors:
            nn.init.normal_(table.weight, std=1e-4)
        sizes = pairwise([WIDTH, *HIDDEN_UNITS])
        layers = [layer for a, b in sizes for layer in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU())]
        self.mlp = nn.Sequential(*layers, nn.Linear(HIDDEN_UNITS[-1], 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        e = self.vectors(ids)
        pairs = (e.sum(1).square() - e.square().sum(1)).sum(1) / 2
        return self.weights(ids).sum((1, 2)) + pairs + self.mlp(e.flatten(1))[:, 0]


class Benchmark:
    def __init__(self, device: str, n_rows: int) -> None:
        self.device, self.n_rows = devices.device_named(device), n_rows
        self.name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        (self.ids, self.labels), (self.test_ids, self.test_labels) = (
            workload.generate(n, seed) for n, seed in ((n_rows, 1), (n_rows // 5, 2))
        )

    def warm_seconds(self, work: Callable[[], object]) -> float:
        for _ in range(EPOCHS):
            start = time.perf_counter()
            work()
            torch.zeros(1, device=self.device).item()  # waits for all that was launched
        return time.perf_counter() - start

    def ours(self, **settings: object) -> tuple[Model, float, float]:
        """Gives the model, its rows a second, and its test loss."""
        train = pl.DataFrame(self.ids)
        given = Settings(
            columns=dict.fromkeys(train.columns, fw.Categorical()),
            max_epochs=EPOCHS,
            early_stopping=False,
            dropout=0.0,
            **settings,
        )
        model = fit.fit(Labelled.of(train, self.labels), given, None, clock := EpochClock())
        chances = np.concatenate(
            [model.predict(batch, given.n_threads) for batch in model.batches(pl.DataFrame(self.test_ids))]
        )
        return model, self.n_rows / clock.seconds, log_loss(self.test_labels, chances)

    def plain(self) -> tuple[float, float]:
        model = PlainDeepFM().to(self.device)
        ids, labels, test = (
            torch.tensor(array, device=self.device) for array in (self.ids, self.labels, self.test_ids)
        )
        batches, adam = (
            list(zip(ids.split(BATCH), labels.float().split(BATCH), strict=True)),
            torch.optim.Adam(model.parameters()),
        )

        def epoch() -> None:
            for some_ids, some_labels in batches:
                adam.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(model(some_ids), some_labels).backward()
                adam.step()

        rate = self.n_rows / self.warm_seconds(epoch)
        with torch.no_grad():
            chances = torch.cat([model.eval()(some).sigmoid() for some in test.split(BATCH)])
        return rate, log_loss(self.test_labels, chances.numpy(force=True))

    def mlp_alone(self) -> float:
        inputs = torch.randn(BATCH, WIDTH, device=self.device, requires_grad=True)
        mlp, n_steps = MLP(WIDTH, HIDDEN_UNITS, batch_norm=True).to(self.device), self.n_rows // BATCH

        def passes() -> None:
            for _ in range(n_steps):
                with devices.mixed_precision(self.device):
                    total = mlp(inputs).float().sum()
                torch.autograd.grad(total, [inputs, *mlp.parameters()])

        return n_steps * BATCH / self.warm_seconds(passes)

    def measure(self) -> Iterator[Row]:
        on_device = {"batch_size": BATCH, "device": str(self.device)}
        model, rate, loss = self.ours(
            model="deepfm", n_factors=N_FACTORS, hidden_units=HIDDEN_UNITS, learning_rate=1e-3, l2=100.0, **on_device
        )
        job, (their_rate, their_loss) = f"DeepFM k={N_FACTORS}, 400×3, on {self.name}", self.plain()
        yield Row(job, rate, "plain PyTorch", their_rate, "rows/s", f"logloss {loss:.4f} against {their_loss:.4f}")
        yield Row(job, rate, "the MLP alone", self.mlp_alone(), "rows/s")

        test, n_threads = pl.DataFrame(self.test_ids), Settings().n_threads
        rate, cpu_rate = (
            len(test)
            / self.warm_seconds(
                lambda placed=placed: [placed.predict(rows, n_threads) for rows in placed.batches(test)]
            )
            for placed in (devices.predicting_on(model, str(self.device)), model)
        )
        yield Row(
            f"Scoring with DeepFM, encoding included, on {self.name}",
            rate,
            f"{n_threads} CPU threads",
            cpu_rate,
            "rows/s",
        )

        for name, k in ("fm", N_FACTORS), ("ffm", 4):
            _, rate, loss = self.ours(model=f"torch-{name}", n_factors=k, learning_rate=1e-3, l2=100.0, **on_device)
            _, cpu_rate, cpu_loss = self.ours(model=name, n_factors=k, learning_rate=0.02, l2=0.3)
            note = f"logloss {loss:.4f} against {cpu_loss:.4f}"
            yield Row(
                f"torch-{name} k={k}, on {self.name}",
                rate,
                f"our kernels, {n_threads} threads",
                cpu_rate,
                "rows/s",
                note,
            )


def measure(device: str = "cuda", n_rows: int = 1_000_000) -> Iterator[Row]:
    return Benchmark(device, n_rows).measure()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    show(measure(arguments.device, arguments.rows))
