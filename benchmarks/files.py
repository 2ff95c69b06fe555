"""Whole jobs from files, on 2 threads: parsing, text to a saved model, prediction, and peak memory."""

import re
from collections.abc import Iterator

import epochs
import workload
from common import WORK, Row, run_fieldwise, run_peer, seconds, show

from fieldwise.tables.sources import open_table

GIVEN = ["--learning-rate", 0.02, "--l2", 0.3, "--linear-l2", 30, "--no-early-stopping", "-o", "ours.fw"]


def parse_seconds(path: str) -> float:
    return seconds(lambda: sum(len(batch) for batch in open_table(path).batches(["label"])))


def measure() -> Iterator[Row]:
    train, test = epochs.files()
    raw = workload.write(WORK / "train-1000000.csv", 1_000_000, 0)
    raw_test = workload.write(WORK / "test.csv", 100_000, 1)
    for path, model, k in (raw_test, "fm", 16), (test, "fm", 16), (test, "ffm", 4):  # fills the cache of kernels
        run_fieldwise(
            "train", path, "--target", "label", "--model", model, "--factors", k, "--epochs", 1, *GIVEN, threads=2
        )

    parse_seconds(test)
    ours, theirs = parse_seconds(train), re.search(r"parse seconds: (\S+)", epochs.libffm(2, 0).output)
    yield Row("Parse the libffm file", (ours + parse_seconds(train)) / 2, "LIBFFM", float(theirs[1]))

    some = workload.write(WORK / "train-300000.ffm", 300_000, 0)
    job = "train", some, "--model", "ffm", "--factors", 4, "--epochs", 5, *GIVEN
    ours, output = run_fieldwise(*job, threads=2), run_peer("run_libffm.py", some, "", '{"nr_iters": 5}', threads=2)
    mean = (ours.seconds + run_fieldwise(*job, threads=2).seconds) / 2
    theirs = float(re.search(r"whole seconds: (\S+)", output)[1])  # LIBFFM's own program would not start Python.
    yield Row("300,000 rows of libffm text to a saved FFM, 5 epochs, whole process", mean, "LIBFFM", theirs)

    job = "train", raw, "--target", "label", "--factors", 16, "--epochs", 5, *GIVEN
    ours, theirs = run_fieldwise(*job, threads=2), epochs.xlearn("fm", 2, "", epoch=5)
    mean = (ours.seconds + run_fieldwise(*job, threads=2).seconds) / 2
    yield Row("Raw CSV to saved FM, 5 epochs, whole process", mean, "xLearn, from encoded text,", theirs.seconds)
    rate = 1e6 / run_fieldwise("predict", "ours.fw", raw, "-o", "ours.csv", threads=2).seconds
    yield Row("Raw CSV to predictions, FM, whole process", rate, unit="rows/s")

    for model, k in ("fm", 16), ("ffm", 4):
        ours = run_fieldwise("train", train, "--model", model, "--factors", k, "--epochs", 1, *GIVEN, threads=2)
        peak = (theirs if model == "fm" else epochs.xlearn(model, 2, "", epoch=1)).peak_bytes
        yield Row(f"Peak memory, {model.upper()} from libffm text", ours.peak_bytes / 1e6, "xLearn", peak / 1e6, "MB")


if __name__ == "__main__":
    show(measure())
