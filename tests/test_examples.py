import runpy
from pathlib import Path

import pytest
from support import entries

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_features_of_ratings(capsys):
    example = runpy.run_path(EXAMPLES / "ratings_features.py", run_name="__main__")
    rows = entries(example["model"], example["ratings"])
    thirds = dict.fromkeys(["rated=M1", "rated=M2", "rated=M3"], 1 / 3)
    assert rows[0] == pytest.approx({"user=A": 1, "movie=M1": 1, "time.month_number=9": 1, **thirds})
    assert rows[2] == pytest.approx(
        {"user=A": 1, "movie=M3": 1, "time.month_number=12": 1, **thirds, "rated.previous=M2": 1}
    )
    assert rows[3] == {"user=B": 1, "movie=M3": 1, "time.month_number=1": 1, "rated=M3": 0.5, "rated=M4": 0.5}
    assert len(capsys.readouterr().out.splitlines()) == 7


def test_the_pairs_of_fields():
    example = runpy.run_path(EXAMPLES / "fields.py", run_name="__main__")
    names, fields, _, _ = zip(*example["entries"], strict=True)
    assert sorted(names) == ["genres=Comedy", "genres=Drama", "movie=B", "price=[5, 10)", "user=A"]
    assert len(set(fields)) == 4 and len(example["pairs"]) == 10
    assert {"genres=Comedy", "genres=Drama"} in map(set, example["pairs"])
    score = example["model"].decision_function(example["rows"])[0]
    assert example["linear"] + sum(example["pairs"].values()) == pytest.approx(score, abs=1e-6)
