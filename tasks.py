"""python3 tasks.py example | test [PYTEST ARGUMENTS] | docs [serve] | benchmark [NAMES]

Each needs only Python 3.11 or later, and installs the rest into .venv.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python(*arguments: object) -> None:
    # Packages are installed without bytecode, so their first import must be free to write it.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    if status := subprocess.run([PYTHON, *map(str, arguments)], cwd=ROOT, env=variables).returncode:
        sys.exit(status)


def install(extra: str = "") -> None:
    """Does nothing until pyproject.toml changes."""
    wanted, stamp = (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / f"installed-{extra}"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}…", flush=True)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    if extra == "dev":
        python(*pip, "torch==2.13.0")
    python(*pip, "--editable", f".[{extra}]" if extra else ".")
    stamp.write_bytes(wanted)


def example() -> None:
    install()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "clicks.fw")
        python("-m", "fieldwise", "train", "examples/data/clicks-train.csv", "--target", "clicked", "-o", model)
        python("-m", "fieldwise", "evaluate", model, "examples/data/clicks-test.csv")


def test(*arguments: str) -> None:
    install("dev")
    # Reordered, the few long tests on Ray would run last and alone.
    in_parallel = "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", "--no-loadscope-reorder"
    python("-m", "pytest", *(arguments or ["-q", *in_parallel]))


def docs(command: str = "build") -> None:
    install("docs")
    python("-m", "mkdocs", command)


def benchmark(*names: str) -> None:
    install("dev")
    python("benchmarks/speed.py", *names)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (example, test, docs, benchmark)}
    if sys.version_info < (3, 11) or len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](*sys.argv[2:])
