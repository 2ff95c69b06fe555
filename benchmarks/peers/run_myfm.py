"""Fit myFM to ratings, and print its seconds and its RMSE as JSON: RATINGS.npz RANK SWEEPS."""

import json
import sys
import time
from contextlib import redirect_stderr
from io import StringIO

import myfm
import numpy as np
from sklearn.preprocessing import OneHotEncoder

ratings, rank, n_sweeps = np.load(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
encoder = OneHotEncoder(handle_unknown="ignore").fit(ratings["ids"])
train, test, ends = encoder.transform(ratings["ids"]), encoder.transform(ratings["test_ids"]), []


def note_time(*_):
    ends.append(time.perf_counter())
    return False, None


start = time.perf_counter()
with redirect_stderr(StringIO()):  # its progress bar
    model = myfm.MyFMRegressor(rank=rank).fit(
        train,
        ratings["targets"],
        n_iter=n_sweeps,
        group_shapes=[len(values) for values in encoder.categories_],
        callback=note_time,
    )
seconds = time.perf_counter() - start
rmse = np.sqrt(np.mean((model.predict(test) - ratings["test_targets"]) ** 2))
print(json.dumps({"fit": seconds, "sweep": np.median(np.diff(ends)), "rmse": rmse}))
