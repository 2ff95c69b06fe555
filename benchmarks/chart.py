"""Draws docs/speed.png from the first table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"


def ratios() -> dict[str, float]:
    """Each row's ratio, under its job and its peer's name."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text("utf-8"), re.MULTILINE)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:5]] for line in table.splitlines()[2:]]
    return {f"{job} ({re.split(r',? [0-9]', peer)[0]})": float(ratio.rstrip("×")) for job, _, peer, ratio in rows}


if __name__ == "__main__":
    shown = ratios()
    figure = Figure(figsize=(9, 0.3 * len(shown) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(shown), list(shown.values()), color="#2a6f97"), fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)
