"""Every speed benchmark, or those named: python benchmarks/speed.py [NAME...]. Run it on an idle machine."""

import sys
from importlib import import_module

from common import peers_python, show

NAMES = [
    "epochs",
    "files",
    "threads",
    "startup",
    "gibbs",
    "losses",
    "deep",
    "serving",
    "ranking",
    "recommenders",
    "scale",
    "shapes",
    "distributed",
]

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= {*NAMES, "gpu"}:
        sys.exit(f"The benchmarks are: {', '.join(NAMES)}, and only if it is named, gpu")
    if sys.argv[1:] != ["gpu"]:
        peers_python()
    show(row for name in sys.argv[1:] or NAMES for row in import_module(name).measure())
