"""Every loss on several workers, beside one machine."""

import pytest
from losses_support import JOBS, table_for
from support import QUICK

from fieldwise.distributed.sgd.solver import MergingBackend
from fieldwise.evaluation.outcomes import evaluate
from fieldwise.features.labelled import Labelled
from fieldwise.training.fit import fit
from fieldwise.training.progress import QUIET
from fieldwise.training.settings import Settings


@pytest.mark.parametrize("loss", JOBS)
@pytest.mark.parametrize("model", ["fm", "ffm"])
def test_three_workers_do_as_well_as_one_machine(model, loss, remote):
    job, rows = JOBS[loss], table_for(loss, 1200, seed=1)
    settings = QUICK | (job.parameters or {}) | {"model": model, "l2": 0.1, "max_epochs": 8, "early_stopping": True}
    data = Labelled.of(table_for(loss, 2400), "y", **job.roles)
    alone, merged = (
        fit(data, Settings(**settings, workers=3 if backend else None), backend=backend)
        for backend in (None, MergingBackend(remote(3), QUIET))
    )
    expected, found = (evaluate(fitted, fitted.labelled(rows))[job.metric] for fitted in (alone, merged))
    assert found == pytest.approx(expected, rel=0.02 if loss == "lambdarank" else 0.1)
    assert merged.summary["loss"] < merged.summary["baseline_loss"]
