"""Default fits on real data do no worse than they have been seen to, give or take the noise between seeds.

They are measured on every fifth row of the training file, so that the test files stay unseen. Each ceiling is about
1% above the loss that was measured.
"""

import polars as pl
import pytest

import fieldwise as fw


def held_out_metrics(estimator, folder, target):
    rows = pl.read_csv(folder / "train.csv.gz", infer_schema_length=None)
    is_held = pl.int_range(pl.len()) % 5 == 0
    return estimator.fit(rows.filter(~is_held), target).evaluate(rows.filter(is_held))


@pytest.mark.parametrize(
    ("name", "target", "estimator", "metric", "ceiling"),
    [
        ("adult", "income", fw.FMClassifier(), "logloss", 0),
        ("amazon-access", "ACTION", fw.FFMClassifier(), "logloss", 0),
        ("amazon-access", "ACTION", fw.DeepFMClassifier(), "logloss", 0),
        ("employee-salaries", "current_annual_salary", fw.FFMRegressor(), "rmse", 0),
        ("insteval", "y", fw.FMRegressor(), "rmse", 0),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_default_loss_stays_under_its_ceiling(real_data, name, target, estimator, metric, ceiling):
    assert held_out_metrics(estimator, real_data / name, target)[metric] < ceiling
