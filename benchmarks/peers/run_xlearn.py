"""Train xLearn, which prints its own timings: MODEL TRAIN TEST OUT SETTINGS_JSON."""

import json
import os
import sys

os.environ.setdefault("USER", "benchmark")  # xLearn aborts without it

import xlearn

kind, train, test, out, settings = sys.argv[1:]
settings = json.loads(settings)
model = {"fm": xlearn.create_fm, "ffm": xlearn.create_ffm}[kind]()
model.setTrain(train)
if not settings.pop("normalize"):
    model.disableNorm()
model.fit({"task": "binary", **settings}, out + ".model")
if test:
    model.setTest(test)
    model.setSigmoid()
    model.predict(out + ".model", out)
