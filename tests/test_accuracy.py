"""Self-tuned fits on real data do no worse than they have been seen to, give or take the noise between seeds.

They are measured on every fifth row of the training file, so that the test files stay unseen. Each ceiling is about
1% above the loss that was measured. To keep this quick, the effort is low wherever no cross is to be found.
"""

import polars as pl
import pytest

import fieldwise as fw

LOW = {"effort": "low", "n_jobs": 1}


def held_out_loss(estimator, rows, target):
    is_held = pl.int_range(pl.len()) % 5 == 0
    metrics = estimator.fit(rows.filter(~is_held), target).evaluate(rows.filter(is_held))
    return metrics.get("logloss") or metrics["rmse"]


def training_rows(folder):
    return pl.read_csv(folder / "train.csv.gz", infer_schema_length=None)


@pytest.mark.parametrize(
    ("name", "target", "estimator", "ceiling"),
    [
        ("adult", "income", fw.FMClassifier(**LOW), 0.275),
        ("amazon-access", "ACTION", fw.FMClassifier(n_jobs=1), 0.140),
        ("employee-salaries", "current_annual_salary", fw.FFMRegressor(**LOW), 8330),
        ("insteval", "y", fw.FMRegressor(**LOW), 1.22),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_loss_stays_under_its_ceiling(real_data, name, target, estimator, ceiling):
    assert held_out_loss(estimator, training_rows(real_data / name), target) < ceiling


def test_crosses_are_found_in_a_month_of_flights(real_data):
    model = fw.FMClassifier(4, n_jobs=1)
    assert held_out_loss(model, training_rows(real_data / "nycflights13").filter(month=7), "late") < 0.459
    assert any(isinstance(kind, fw.Cross) for kind in model.columns_.values())
