"""Some of the kernels' tests and the README's example on an emulated platform: python3 tasks.py arm | windows.

Both need Linux on x86-64 and micromamba, which fetches Python from conda-forge. From Debian, Arm also needs qemu-user
and libc6-arm64-cross; Windows needs wine, wine64 and binutils-mingw-w64-x86-64.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import polars as pl

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "examples" / "data"
VERSION = "3.11"
TOLERANCE = 1e-5  # in a probability; float32 sums differ in their last bits where one CPU fuses a multiply and an add
# Under qemu, compiling takes some twenty times as long. These tests have the atomics, and the FM's and FFM's kernels.
SELECTED = "tests/kernels", "-k", "each_part or (sixteen and 39) or one_field or naive_reference"


def run(*command: object, **variables: object) -> None:
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONDONTWRITEBYTECODE": ""}
    environment |= {name: str(value) for name, value in variables.items()}
    subprocess.run(list(map(str, command)), env=environment, cwd=ROOT, stdin=subprocess.DEVNULL, check=True)


def require(*programs: str) -> None:
    if absent := [program for program in ("micromamba", *programs) if not shutil.which(program)]:
        sys.exit(f"{', '.join(absent)} not found.\n\n{__doc__}")


def install(prefix: Path, conda_platform: str, packages: str, *pip_arguments: str) -> None:
    """Put that platform's Python and wheels in `prefix`, with this machine's tools, until the dependencies change."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    wanted = [requirement.partition(";")[0] for requirement in wanted]  # pip would apply markers to this machine.
    if (stamp := prefix / "installed").exists() and stamp.read_text() == str(wanted):
        return
    shutil.rmtree(prefix, ignore_errors=True)
    channel = "--override-channels", "--channel=conda-forge"
    run("micromamba", "create", "-qy", "--prefix", prefix, "--platform", conda_platform, *channel, f"python={VERSION}")
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"
    target = "--python-version", VERSION, "--target", prefix / packages
    run(*pip, *target, *pip_arguments, *wanted, "pytest", "hypothesis")
    stamp.write_text(str(wanted))


def launcher(path: Path, *lines: str) -> Path:
    path.write_text("\n".join(["#!/bin/bash", *lines, ""]))
    path.chmod(0o755)
    return path


def arm() -> Path:
    require("qemu-aarch64")
    prefix, wheels = ROOT / ".venv-arm", ("--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64")
    install(prefix, "linux-aarch64", f"lib/python{VERSION}/site-packages", *wheels)
    # With -0, sys.executable is this script, so the processes that Python starts are emulated too.
    python = shlex.quote(str(prefix / "bin" / f"python{VERSION}"))
    qemu = "qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
    return launcher(prefix / "bin" / "emulated", f'exec {qemu} -0 "$0" {python} "$@"')


def windows() -> Path:
    require("wine", linker := "x86_64-w64-mingw32-ld")
    prefix = ROOT / ".venv-windows"
    install(prefix, "win-64", "Lib/site-packages", "--platform=win_amd64", "colorama")
    # Wine 8 lacks the library from which Rust draws random bytes, and parts of the C runtime, which Python brings.
    (exports := prefix / "random.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    run(linker, "--shared", "--entry=0", "-o", prefix / "bcryptprimitives.dll", exports)
    variables = {
        "WINEPREFIX": prefix / "wine",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
    }
    run("wine", "winecfg", "-v", "win10", **variables)
    exported = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    # Under Wine, Python cannot start with a file as its output.
    piped = f'wine {shlex.quote(str(prefix / "python.exe"))} "$@" 2>&1 | cat'
    return launcher(prefix / "emulated", *exported, "set -o pipefail", piped)


def check_example(emulated: Path) -> None:
    """Train on each platform, and score both models on both."""
    pythons, rows = {"here": Path(sys.executable), "emulated": emulated}, DATA / "clicks-test.csv"
    with tempfile.TemporaryDirectory() as folder:
        for trainer, python in pythons.items():
            model, scores = Path(folder, f"{trainer}.fw"), []
            run(python, "-m", "fieldwise", "train", DATA / "clicks-train.csv", "--target", "clicked", "-o", model)
            run(python, "-m", "fieldwise", "evaluate", model, rows)
            for scorer in pythons.values():
                run(scorer, "-m", "fieldwise", "predict", model, rows, "-o", output := Path(folder, "scores.parquet"))
                scores.append(pl.read_parquet(output.read_bytes())["prediction"].to_numpy())
            difference = np.abs(scores[0] - scores[1]).max()
            print(f"Trained {trainer}, the platforms' predictions differ by at most {difference:.1e}.", flush=True)
            assert difference < TOLERANCE


if __name__ == "__main__":
    platform, *pytest_arguments = sys.argv[1:]
    python = {"arm": arm, "windows": windows}[platform]()
    run(python, "-m", "pytest", "-q", *(pytest_arguments or SELECTED))
    if not pytest_arguments:
        check_example(python)
