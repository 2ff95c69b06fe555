import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient
from losses_support import JOBS, fitted, outputs, table_for
from onnx_support import assert_same_predictions, exported
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from support import QUICK, clicks

import fieldwise as fw

ROWS = clicks(12_000, seed=1).drop("score", "clicked")


@pytest.fixture
def model():
    return fw.FMClassifier(**QUICK).fit(clicks(2000).drop("score"), "clicked")


def drawn(log_odds):
    return (np.random.default_rng(0).random(len(log_odds)) < expit(log_odds)).astype(int)


def bent(raw):
    return np.where(raw > 0, 0.2 * raw, 1.2 * raw) - 0.5


def test_a_line_is_platts_scaling(model):
    raw = model.decision_function(ROWS)
    y = drawn(0.5 * raw - 1)
    platt = LogisticRegression(C=1e9, tol=1e-8).fit(raw[:, None], y)
    calibrated = model.calibrate(ROWS, y).predict_proba(ROWS)
    np.testing.assert_allclose(calibrated, platt.predict_proba(raw[:, None]), atol=5e-4)


def test_a_shift_stays_a_shift_and_a_second_calibration_starts_afresh(model):
    raw = model.decision_function(ROWS)
    model.calibrate(ROWS, drawn(bent(raw))).calibrate(ROWS, y := drawn(raw - 1))
    assert np.ptp(model.decision_function(ROWS) - raw) < 1e-9
    assert model.evaluate(ROWS, y)["calibration_ratio"] == pytest.approx(1, abs=1e-3)


def test_a_curve_keeps_the_order_and_is_applied_everywhere(model, cli, tmp_path):
    from fieldwise.serving.app import create_app
    from fieldwise.serving.live import LiveModel

    raw = model.decision_function(ROWS)
    ROWS.with_columns(clicked=drawn(bent(raw))).write_csv("fresh.csv")
    model.save("model.fw")
    assert "by a curve, on 12,000 rows" in cli("calibrate", "model.fw", "fresh.csv", "-o", "model.fw").out
    model, some = fw.load("model.fw"), ROWS[:100]
    chances = model.predict_proba(ROWS)[:, 1]
    assert np.abs(chances - expit(bent(raw))).mean() < 0.015 and (np.diff(chances[np.argsort(raw)]) >= 0).all()
    np.testing.assert_allclose(model.decision_function(ROWS), logit(chances), atol=1e-9)
    np.testing.assert_allclose([model.predict_proba(row)[0, 1] for row in some.to_dicts()], chances[:100], atol=1e-6)
    assert_same_predictions(model, exported(model, tmp_path), some)
    with TestClient(create_app(LiveModel(tmp_path / "model.fw", print), None)) as client:
        answer = client.post("/predict", json={"rows": some.to_dicts()}).json()
    np.testing.assert_allclose(answer["predictions"], chances[:100], atol=1e-6)
    parts = model.explain(some).pivot("part", index="row", values="contribution").drop("row")
    assert "<calibration>" in parts.columns
    np.testing.assert_allclose(parts.sum_horizontal(), logit(chances[:100]), atol=1e-4)


def test_an_update_drops_it_and_says_so(model, tmp_path):
    model.save(tmp_path / "model.fw")
    plain, more = fw.load(tmp_path / "model.fw"), clicks(300, seed=2)
    model.calibrate(ROWS, drawn(model.decision_function(ROWS) - 2))
    with pytest.warns(fw.FieldwiseWarning, match="drops the model's calibration"):
        model.partial_fit(more)
    np.testing.assert_array_equal(model.predict_proba(more), plain.partial_fit(more).predict_proba(more))


def drifted(loss, seed):
    """The job's table, after its target has changed."""
    table, y = table_for(loss, 1500, seed), pl.col("y")
    if loss in ("binary", "softmax"):
        return table.filter((y != y.max()) | (pl.int_range(pl.len()) % 4 == 0))
    return table.with_columns(y=y / 2 if loss == "log_loss" else y * 3 + 2 * (loss in ("squared_error", "quantile")))


@pytest.mark.parametrize(
    ("kind", "loss"),
    [*(("fm", loss) for loss in JOBS if loss != "lambdarank"), ("deepfm", "poisson")],
)
def test_every_loss_improves_on_other_rows_of_the_same_drift(kind, loss):
    model, later, metric = fitted(kind, loss), drifted(loss, 2), JOBS[loss].metric
    before = model.evaluate(later)
    after = model.calibrate(drifted(loss, 1)).evaluate(later)
    assert after[metric] < 0.95 * before[metric]
    if loss == "quantile":
        assert after["coverage"] == pytest.approx(0.8, abs=0.04)
    if loss == "poisson":
        doubled = later.with_columns(years=2 * pl.col("years"))
        np.testing.assert_allclose(outputs(model, doubled), 2 * outputs(model, later))


def test_a_probit_model_is_calibrated_through_its_own_link():
    model = fw.FMClassifier(2, solver="als", l2=5.0, max_epochs=5).fit(clicks().drop("score"), "clicked")
    y = drawn(model.decision_function(ROWS[:3000]) - 1.5)
    assert model.calibrate(ROWS[:3000], y).evaluate(ROWS[:3000], y)["calibration_ratio"] == pytest.approx(1, abs=0.03)


def test_what_cannot_be_calibrated_is_refused(model):
    with pytest.raises(fw.FieldwiseError, match="only put rows in order"):
        fitted("fm", "lambdarank").calibrate(table_for("lambdarank"))
    with pytest.raises(fw.FieldwiseError, match="same target"):
        model.calibrate(ROWS[:50], [1] * 50)
    with pytest.raises(fw.FieldwiseError, match="20 or more"):
        model.calibrate(ROWS[:4], [1, 0, 1, 0])
