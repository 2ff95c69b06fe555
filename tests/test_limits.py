import joblib
import polars as pl
import pytest

import fieldwise as fw
from fieldwise import limits


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(pl, "thread_pool_size", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("2,4", 2), ("64", 8), ("", 8), ("0", 8), ("many", 8)])
def test_omp_num_threads_bounds_all_but_a_given_number(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert [limits.thread_count(n_jobs) for n_jobs in (None, -1, -2, 5)] == [expected, expected, expected - 1, 5]


def test_joblib_s_configuration_stands_for_none():
    assert limits.thread_count(None) == 8
    with joblib.parallel_config(n_jobs=3):
        assert [limits.thread_count(n_jobs) for n_jobs in (None, -1, 5)] == [3, 8, 5]


@pytest.mark.parametrize(
    ("own", "limit_files"),
    [
        ("0::/", {"memory.max": 10**8}),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": 10**8}),
        ("4:memory:/docker/ab\n3:cpu:/", {"memory/memory.limit_in_bytes": 10**8}),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": 10**8}),
    ],
)
def test_a_container_s_memory_limit_holds(monkeypatch, tmp_path, own, limit_files):
    for name, text in (limit_files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    limits.require_memory(10**8, "A model", "")
    with pytest.raises(fw.FieldwiseError, match="this container has 0.1 GB"):
        limits.require_memory(10**8 + 1, "A model", "")
