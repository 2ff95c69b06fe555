import polars as pl
import pytest
from support import QUICK, clicks

import fieldwise as fw


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.fw"
    fw.FMClassifier(**QUICK).fit(clicks().drop("score"), "clicked").save(path)
    return path


def test_each_file_gets_its_own_in_its_place(model, tmp_path):
    inputs = [tmp_path / "logs" / name for name in ("day=1/0.parquet", "day=2/0.parquet", "day=2/0.tsv", "none.csv")]
    tables = [clicks(30, 1), clicks(40, 2), clicks(50, 3), clicks(10)[:0]]
    for path, table in zip(inputs, tables, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        table.write_parquet(path) if path.suffix == ".parquet" else table.write_csv(path, separator="\t")
    outputs = fw.predict_files(model, inputs, tmp_path / "new" / "scores", keep="user")
    names = [str(path.relative_to(tmp_path / "new" / "scores")) for path in outputs]
    assert names == ["day=1/0.parquet", "day=2/0.parquet", "day=2/0.tsv.csv", "none.csv"]
    for path, table in zip(outputs, tables, strict=True):
        written = pl.read_parquet(path) if path.suffix == ".parquet" else pl.read_csv(path)
        assert written["user"].to_list() == table["user"].to_list()
        assert written["prediction"].to_list() == pytest.approx(fw.load(model).predict_proba(table)[:, 1])


@pytest.fixture
def no_ray(monkeypatch):
    """A mistake must be found before Ray is needed."""
    import sys

    import fieldwise.distributed

    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "fieldwise.distributed.cluster", raising=False)
    monkeypatch.delattr(fieldwise.distributed, "cluster", raising=False)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict MODEL a.csv --workers 2", "Name a folder"),
        ("predict MODEL a.csv --workers 2 -o .", "is also an input"),
        ("predict MODEL a.csv --workers 2 -o b.csv", "a file is in the way"),
        ("predict MODEL a.csv a.csv --workers 2 -o out", "Give each file once"),
        ("predict MODEL a.csv b.csv --workers 2 -o out", "b.csv has no column 'city'"),
        ("predict MODEL a.csv --workers 2 -o out --keep prediction", "Rename it"),
        ("predict MODEL a.csv --workers 0 -o out", "workers must be a whole number from 1 to 256"),
        ("predict MODEL a.csv --ray-address auto -o out", "Give --workers too"),
        ("predict MODEL a.csv --workers 2 -o out", "pip install 'fieldwise[ray]'"),
        ("train a.csv --target clicked -o m.fw --ray-address auto", "Give --workers too"),
        ("train a.csv --target clicked -o m.fw --workers 1000", "from 1 to 256"),
        ("train a.csv --target clicked -o m.fw --workers 2 --solver gibbs", "needs all rows on one machine"),
        ("train a.csv --task ranking --user user --item item -o m.fw --workers 2", "workers"),
        ("train a.csv --target clicked -o m.fw --workers 2 --model other", "model must be one of"),
        ("train a.csv --target clicked -o m.fw --workers 2 --checkpoint no/such", "does not exist"),
        ("train a.csv --target clicked -o m.fw --workers 2", "pip install 'fieldwise[ray]'"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(cli, no_ray, model, tmp_path, command, message):
    clicks(20).write_csv(tmp_path / "a.csv")
    clicks(20).drop("city").write_csv(tmp_path / "b.csv")
    assert message in cli(*command.replace("MODEL", str(model)).split(), status=2).err
    assert (tmp_path / "a.csv").read_text() == clicks(20).write_csv()
