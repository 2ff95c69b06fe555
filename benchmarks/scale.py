"""More rows than the buffers hold, 100 million hashed features, and what self-tuning adds on a large table."""

import re
from collections.abc import Iterator

import workload
from common import WORK, Row, run_fieldwise, show

GIVEN = ["--target", "label", "--learning-rate", 0.02, "--l2", 0.3, "--no-early-stopping", "-o", "ours.fw"]


def hashed(slots: int) -> str:
    """A configuration that fixes the model's size, whatever the number of rows."""
    sizes = [round(slots * size / workload.SIZES.sum()) + 1 for size in workload.SIZES]
    lines = [f'C{field + 1} = {{kind = "categorical", hash_size = {size}}}' for field, size in enumerate(sizes)]
    (WORK / "hashed.toml").write_text("\n".join(["[columns]", *lines]))
    return "hashed.toml"


def measure() -> Iterator[Row]:
    small = workload.write(WORK / "train-1000000.csv", 1_000_000, 0)
    large = workload.write(WORK / "train-10000000.csv", 10_000_000, 2)
    job = "--config", hashed(1_000_000), "--factors", 16, "--epochs", 2, *GIVEN
    one, ten = (run_fieldwise("train", path, *job, threads=2) for path in (small, large))
    model_bytes = (WORK / "ours.fw").stat().st_size
    yield Row("FM from CSV, 2 epochs, 1 million rows", one.seconds, note=f"peak {one.peak_bytes / 1e6:,.0f} MB")
    note = f"{ten.seconds / one.seconds:.1f} times as long; peak {ten.peak_bytes / 1e6:,.0f} MB"
    note += f"; model file {model_bytes / 1e6:,.0f} MB"
    yield Row("The same, 10 million rows", ten.seconds, note=note)

    wide = run_fieldwise(
        "train", small, "--config", hashed(100_000_000), "--factors", 4, "--epochs", 1, *GIVEN, threads=2
    )
    note = f"peak {wide.peak_bytes / 1e9:.1f} GB; file {(WORK / 'ours.fw').stat().st_size / 1e9:.1f} GB"
    yield Row("FM k=4 over 100 million slots, 1 million rows, 1 epoch", wide.seconds, note=note)

    searched = run_fieldwise("train", small, "--target", "label", "-o", "ours.fw", threads=2)
    (WORK / "chosen.toml").write_text(run_fieldwise("inspect", "ours.fw", "--config", threads=2).output)
    repeated = run_fieldwise("train", small, "--config", "chosen.toml", "-o", "ours.fw", threads=2)
    loss = re.search(r"^logloss\s+(\S+)", searched.output, re.MULTILINE)[1]
    note = f"{searched.seconds / repeated.seconds:.1f} times the fit with its choices given; validation logloss {loss}"
    yield Row("Default FM from CSV, 1 million rows", searched.seconds, note=note)


if __name__ == "__main__":
    show(measure())
