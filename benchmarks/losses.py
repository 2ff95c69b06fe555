"""What each loss costs beside two labels; and with a FOLDER of the real tables, what coverage and totals they reach."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import workload
from common import EpochClock, Row, show

import fieldwise as fw
from fieldwise.features.labelled import Labelled
from fieldwise.training import fit
from fieldwise.training.settings import Settings

N_ROWS, QUERY_ROWS, SEEDS = 100_000, 20, 3


def measure() -> Iterator[Row]:
    ids, labels = workload.generate(N_ROWS, 1)
    table, numbers = pl.DataFrame(ids), np.arange(N_ROWS)
    fixed = {"learning_rate": 0.02, "l2": 0.3, "max_epochs": 3, "early_stopping": False, "n_jobs": 1}
    fixed["columns"] = dict.fromkeys(table.columns, fw.Categorical())
    jobs = {
        "two labels": (labels, {}, {}),
        "poisson, with exposure": (labels, {"loss": "poisson"}, {"exposure": 1.0 + numbers % 3}),
        "quantile": (labels, {"loss": "quantile"}, {}),
        f"lambdarank, {QUERY_ROWS} rows a query": (labels, {"loss": "lambdarank"}, {"group": numbers // QUERY_ROWS}),
        "10 classes": (numbers % 10, {"task": "classification"}, {}),
        "100 classes": (numbers % 100, {"task": "classification"}, {}),
    }
    for model, k in ("fm", 16), ("ffm", 4):
        rates = {}
        for name, (y, settings, roles) in jobs.items():
            given = Settings(model=model, n_factors=k, **fixed, **settings)
            fit.fit(Labelled.of(table, y, **roles), given, None, clock := EpochClock(time.process_time))
            rates[name] = N_ROWS / clock.seconds
            if name != "two labels":
                yield Row(f"{model.upper()} k={k}, {name}", rates[name], "two labels", rates["two labels"], "rows/s")


def report_on_real_tables(folder: Path) -> None:
    """The default FM, with the mean over the seeds on the test file."""

    def mean_metrics(name: str, target: str, roles: dict[str, str], *keys: str, **loss: object) -> str:
        train, test = (folder / name / f"{part}.csv.gz" for part in ("train", "test"))
        models = (
            fw.FMRegressor(random_state=seed, n_jobs=1, **loss).fit(train, target, **roles) for seed in range(SEEDS)
        )
        found = [model.evaluate(test) for model in models]
        return ", ".join(f"{key} {np.mean([metrics[key] for metrics in found]):.4g}" for key in keys)

    for quantile in 0.1, 0.5, 0.9:
        found = mean_metrics(
            "employee-salaries", "current_annual_salary", {}, "coverage", "pinball", loss="quantile", quantile=quantile
        )
        print(f"employee-salaries, quantile {quantile}: {found}", flush=True)
    print(
        "fremtpl2:", mean_metrics("fremtpl2", "ClaimNb", {"exposure": "Exposure"}, "calibration_ratio", loss="poisson")
    )


if __name__ == "__main__":
    report_on_real_tables(Path(sys.argv[1])) if sys.argv[1:] else show(measure())
