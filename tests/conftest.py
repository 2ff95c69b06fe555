import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("estimator_suite", "support")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Idle threads would spin on other tests' cores.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
if "PYTEST_XDIST_WORKER" in os.environ:  # Each core has its own process, so only tests that ask for threads get them.
    os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which are not part of the project."""
    folder = Path(os.environ.get("FIELDWISE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}; set FIELDWISE_DATA")
    return folder


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command in this process, in a scratch folder, and checks its exit status."""
    from fieldwise.cli.app import run

    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        capfd.readouterr()
        result = Result(run([str(argument) for argument in arguments]), *capfd.readouterr())
        assert result.status == status, result.err
        return result

    return call
