"""python3 tasks.py example | test [PYTEST ARGUMENTS] | docs [serve] | benchmark [NAMES]

Each needs only Python 3.11 or later, and installs the rest into .venv. These take pytest's arguments too:

oldest         the tests, with each dependency at its lowest allowed version
newest         the tests, on the newest Python for which the dependencies have wheels; needs micromamba
arm, windows   the kernels' tests and the example, emulated; tests/emulated.py lists what they need
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
NEWEST_PYTHON = "3.14"
PIP = "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"
# Reordered, the few long tests on Ray would run last and alone.
IN_PARALLEL = "-q", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", "--no-loadscope-reorder"


def python(*arguments: object, environment: Path = ENVIRONMENT) -> None:
    # Packages are installed without bytecode, so their first import must be free to write it.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    program = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if status := subprocess.run([program, *map(str, arguments)], cwd=ROOT, env=variables).returncode:
        sys.exit(status)


def create(environment: Path) -> None:
    if not (environment / "pyvenv.cfg").exists():
        # As `python -m venv` does. A copy of some builds, such as macOS's own, cannot find its library.
        venv.create(environment, with_pip=True, symlinks=os.name != "nt")


def install(extra: str = "") -> None:
    """Does nothing until pyproject.toml changes."""
    wanted, stamp = (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / f"installed-{extra}"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}...", flush=True)
    create(ENVIRONMENT)
    if extra == "dev":
        python(*PIP, "torch==2.13.0")
    python(*PIP, "--editable", f".[{extra}]" if extra else ".")
    stamp.write_bytes(wanted)


def example() -> None:
    install()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "clicks.fw")
        python("-m", "fieldwise", "train", "examples/data/clicks-train.csv", "--target", "clicked", "-o", model)
        python("-m", "fieldwise", "evaluate", model, "examples/data/clicks-test.csv")


def test(*arguments: str) -> None:
    install("dev")
    python("-m", "pytest", *(arguments or IN_PARALLEL))


def test_in(environment: Path, arguments: tuple[str, ...], *requirements: str) -> None:
    """Leaves out PyTorch and Ray, which are large and have floors of their own."""
    python(*PIP, "--editable", ".[onnx,report,serve,test,tune]", *requirements, environment=environment)
    python("-m", "pytest", "-p", "absent_extras", *(arguments or IN_PARALLEL), environment=environment)


def oldest(*arguments: str) -> None:
    import tomllib

    floors = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    create(environment := ROOT / ".venv-oldest")
    test_in(environment, arguments, *(floor.replace(">=", "==") for floor in floors))


def newest(*arguments: str) -> None:
    if not (environment := ROOT / f".venv-{NEWEST_PYTHON}").exists():
        conda = "--override-channels", "--channel=conda-forge", f"python={NEWEST_PYTHON}", "pip"
        subprocess.run(["micromamba", "create", "-qy", "--prefix", environment, *conda], check=True)
    test_in(environment, arguments)


def arm(*arguments: str) -> None:
    install()
    python("tests/emulated.py", "arm", *arguments)


def windows(*arguments: str) -> None:
    install()
    python("tests/emulated.py", "windows", *arguments)


def docs(command: str = "build") -> None:
    install("docs")
    python("-m", "mkdocs", command)


def benchmark(*names: str) -> None:
    install("dev")
    python("benchmarks/speed.py", *names)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (example, test, docs, benchmark, oldest, newest, arm, windows)}
    if sys.version_info < (3, 11) or len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    tasks[sys.argv[1]](*sys.argv[2:])
