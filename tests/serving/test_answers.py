"""Any JSON gets finite numbers or a FieldwiseError, and a row's answer does not depend on its neighbours."""

import numpy as np
import pytest
from estimator_suite import every_kind
from hypothesis import given, settings
from hypothesis import strategies as st
from support import QUICK, task_for

import fieldwise as fw
from fieldwise.serving import answers, live, openapi

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text("i17.|[] -é\0", max_size=4)
SCALARS |= st.sampled_from([10**40, "2024-01-09", "2024-13-01", "i1|i2", "1|2|3"])
JSON = SCALARS | st.lists(SCALARS, max_size=3) | st.sampled_from([{}, {"a": 1}, [[1]], [{}]])


@pytest.fixture(scope="module")
def fitted():
    estimator = fw.FMClassifier(**QUICK, user="user", item="item")
    X, y = task_for(estimator, 200)
    X, columns = every_kind(X)
    model = estimator.set_params(columns=columns).fit(X, y)._model
    live.warm(model)
    return model, X.row(9, named=True) | {"at": "2024-01-05T10:00:00"}


def numbers_or_none(answer, model, body):
    try:
        result = answer(model, body)
    except fw.FieldwiseError:
        return None
    numbers = result["predictions"] if "predictions" in result else [r["score"] for r in result["recommendations"]]
    assert np.isfinite(numbers).all()
    return numbers


@settings(max_examples=60)
@given(st.data(), JSON, JSON)
def test_any_values(fitted, data, first, second):
    model, row = fitted
    column = data.draw(st.sampled_from(list(row)))
    rows = [row | {column: first}, row | {column: second}]
    if together := numbers_or_none(answers.predict, model, {"rows": rows}):
        assert together == [answers.predict(model, {"rows": [own]})["predictions"][0] for own in rows]
        ranked = answers.rank(model, {"context": row, "candidates": [{column: first}, {column: second}]})
        assert ranked["predictions"] == pytest.approx(together, abs=1e-4)
    key = data.draw(st.sampled_from(["users", "candidates", "exclude", "seen", "top", "context"]))
    value = {"top": first, "context": {column: first}}.get(key, [first, second])
    numbers_or_none(answers.recommend, model, {"users": ["u1"], key: value})


def test_the_description_has_each_column_once_with_its_type(fitted):
    model, row = fitted
    described = openapi.describe(model, has_token=False)
    types = {name: own["type"][0] for name, own in described["components"]["schemas"]["Row"]["properties"].items()}
    assert types == {name: {str: "string", float: "number", list: "array"}[type(row[name])] for name in row} | {
        "seen": "array"
    }
    assert not described["security"]
