import numpy as np
import pytest
from sklearn import metrics as reference

from fieldwise.objectives import Binary, SquaredError, metrics
from fieldwise.objectives.base import Observed


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    p, weights, users = rng.integers(1, 20, 300) / 20, rng.random(300), rng.integers(6, size=300).astype(np.uint64)
    y = np.where(users == 0, 1.0, rng.random(300) < p)
    ours, given = metrics.metrics_of(Binary(), p, Observed(y, weights)), {"sample_weight": weights}
    assert ours["auc"] == pytest.approx(reference.roc_auc_score(y, p, **given))
    assert ours["logloss"] == pytest.approx(reference.log_loss(y, p, **given))
    assert ours["normalized_entropy"] == pytest.approx(1 - reference.d2_log_loss_score(y, p, **given))
    own = [users == user for user in range(1, 6)]
    aucs = [reference.roc_auc_score(y[rows], p[rows], sample_weight=weights[rows]) for rows in own]
    assert metrics.grouped_auc(p, y, weights, users) == pytest.approx(
        np.average(aucs, weights=[weights[rows].sum() for rows in own])
    )
    expected = reference.root_mean_squared_error, reference.mean_absolute_error, reference.r2_score
    assert list(metrics.metrics_of(SquaredError(), p, Observed(y, weights)).values()) == pytest.approx(
        [f(y, p, **given) for f in expected]
    )


def test_aggregated_rows_measure_as_their_expanded_rows():
    aggregated = metrics.metrics_of(
        Binary(), np.array([0.2, 0.6]), Observed(np.array([1 / 4, 2 / 3]), np.array([4.0, 3.0]))
    )
    expanded = metrics.metrics_of(
        Binary(), np.repeat([0.2, 0.6], [4, 3]), Observed(np.array([1.0, 0, 0, 0, 1, 1, 0]), np.ones(7))
    )
    assert aggregated == pytest.approx(expanded)
    assert aggregated["calibration_error"] == pytest.approx((4 * 0.05 + 3 * (2 / 3 - 0.6)) / 7)
    assert aggregated["calibration_ratio"] == pytest.approx(2.6 / 3)
