"""python benchmarks/release.py coverage | compact MODEL FILE

coverage: how often the intervals of `diff` hold the true difference, on generated users.
compact: the size, loss and CPU time to load and score of a model, beside those of its compact files.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.special import expit

import fieldwise as fw
from fieldwise.evaluation.confidence import all_estimates
from fieldwise.evaluation.outcomes import Outcomes
from fieldwise.models.model import Model
from fieldwise.objectives import Binary
from fieldwise.release.compaction import compacted

ROWS_PER_USER, RUNS = 10, 2000


def differences(n_users, rng):
    """Each user has an effect, and an error of each model, beside those of the single rows."""
    users = np.arange(n_users).repeat(ROWS_PER_USER)
    true, *errors = (0.5 * rng.normal(size=len(users)) + 1.5 * rng.normal(size=n_users)[users] for _ in range(3))
    targets, weights = 1.0 * (rng.random(len(users)) < expit(true - 1)), np.ones(len(users))
    old, new = (
        all_estimates(Outcomes(expit(true - 1 + size * error), targets, weights, {}), Binary(), users)
        for size, error in zip((0.6, 0.4), errors, strict=True)
    )
    return {name: new[name] - old[name] for name in new}, users


def coverage():
    rng = np.random.default_rng(0)
    truth, _ = differences(100_000, rng)
    for n_users in 50, 300:
        hits = {name: np.zeros(2) for name in truth}
        for _ in range(RUNS):
            found, users = differences(n_users, rng)
            for name, estimate in found.items():
                hits[name] += [abs(estimate.value - truth[name].value) <= estimate.margin(by) for by in (users, None)]
        for name, (clustered, plain) in hits.items():
            print(f"{n_users} users  {name:20} clustered {clustered / RUNS:.1%}  by row {plain / RUNS:.1%}")


def least_seconds(work):
    times = []
    for _ in range(15):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def measure(title, path, rows):
    model = fw.load(path).set_params(n_jobs=1)
    loss = model.evaluate(rows)[model._model.objective.loss_metric]
    loading, scoring = least_seconds(lambda: fw.load(path)), least_seconds(lambda: model.predict(rows))
    print(
        f"{title:15} {path.stat().st_size / 1e6:6.2f} MB  loss {loss:.5f}  load {loading:.3f} s  score {scoring:.3f} s"
    )


def compact(path, rows):
    measure("full", Path(path), rows)
    with tempfile.TemporaryDirectory() as folder:
        for tolerance in 0.01, 0.05:
            compacted(Model.load(path), tolerance=tolerance).save(small := Path(folder, "small.fw"))
            measure(f"tolerance {tolerance}", small, rows)


if __name__ == "__main__":
    {"coverage": coverage, "compact": compact}[sys.argv[1]](*sys.argv[2:])
