"""Ray runs only in a namespace with no network, so its tests are a pytest run of their own there."""

import sys
from pathlib import Path

import pytest

pytest.importorskip("ray")  # which starts nothing


@pytest.mark.parametrize("cases", ["ray_cases", "deep_cases"])
def test_in_a_namespace(isolated, cases):
    if obstacle := isolated.obstacle():
        pytest.skip(f"Ray goes online unless it is in a network namespace, and none can be made here: {obstacle}")
    path = Path(__file__).with_name(f"{cases}.py")
    # The default capture would swallow the last words of a crash in Ray's C++.
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "--capture=sys", "--durations=5", path]
    run = isolated.run(command, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stdout + run.stderr
