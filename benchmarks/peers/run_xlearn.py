"""Train xLearn, which prints its own timings: MODEL TRAIN TEST SETTINGS_JSON. Predictions go to xlearn.out."""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("USER", "benchmark")  # xLearn aborts without it

import xlearn

kind, train, test, settings = sys.argv[1:]
settings = json.loads(settings)
for path in filter(None, (train, test)):
    Path(path + ".bin").unlink(missing_ok=True)  # its cache, with which it would skip parsing
model = {"fm": xlearn.create_fm, "ffm": xlearn.create_ffm}[kind]()
model.setTrain(train)
if settings.pop("validate", False):
    model.setValidate(test)
if not settings.pop("normalize"):
    model.disableNorm()
model.fit({"task": "binary", **settings}, "xlearn.model")
if test:
    model.setTest(test)
    model.setSigmoid()
    model.predict("xlearn.model", "xlearn.out")
