"""Run exported models in onnxruntime. conftest.py turns its telemetry off before this is imported."""

import numpy as np
import onnxruntime
import polars as pl
from sklearn.base import is_classifier


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def exported(estimator, folder):
    estimator.export(folder / "model.onnx")
    return session_of(folder / "model.onnx")


def columns_for(session, frame):
    def cells(column):
        series = frame[column.name]
        return series.cast(str).fill_null("") if column.type == "tensor(string)" else series.cast(pl.Float64)

    return {column.name: cells(column).to_numpy() for column in session.get_inputs()}


def padded(session, rows):
    """The inputs for rows that are lists of (field, id, value)."""
    longest = max(map(len, rows))
    fields, ids, values = np.array([row + [(0, 0, 0)] * (longest - len(row)) for row in rows], float).transpose(2, 0, 1)
    arrays = {"fields": fields.astype(np.int64), "ids": ids.astype(np.int64), "values": values}
    return {column.name: arrays[column.name] for column in session.get_inputs()}


def predictions(session, inputs):
    return session.run(["prediction"], inputs)[0]


def assert_same_predictions(estimator, session, frame):
    expected = estimator.predict_proba(frame)[:, 1] if is_classifier(estimator) else estimator.predict(frame)
    assert len(frame) < 50 or expected.std() > 1e-3, "predictions this alike would match by chance"
    np.testing.assert_allclose(predictions(session, columns_for(session, frame)), expected, rtol=0, atol=1e-5)
