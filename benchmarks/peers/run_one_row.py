"""Print each peer's median seconds to score one raw row, as JSON: TRAIN_CSV N_TRAINING_ROWS ROWS_JSON.

The boosters have 100 trees, a tenth of CatBoost's default. Each peer gets the row in the form that suits it best.
"""

import json
import sys
import time
from pathlib import Path
from statistics import median

import catboost
import lightgbm
import modern_fm
import numpy as np
import pandas as pd

table = pd.read_csv(sys.argv[1], nrows=int(sys.argv[2]))
rows = json.loads(Path(sys.argv[3]).read_text())
X, y = table.drop(columns="label"), table["label"]


def latency(score, given, seconds=2):
    score(given[0])
    times, end = [], time.perf_counter() + seconds
    for row in given:
        start = time.perf_counter()
        score(row)
        times.append(time.perf_counter() - start)
        if start > end:
            break
    return median(times)


cat = catboost.CatBoostClassifier(100, cat_features=list(X), max_ctr_complexity=1, verbose=0, allow_writing_files=False)
cat.fit(X, y)

categories = X.astype("category")
light = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1).fit(categories, y).booster_
codes = {name: {value: code for code, value in enumerate(categories[name].cat.categories)} for name in X}

encoder = modern_fm.CategoricalEncoder().fit(X.to_numpy(str))
fm = modern_fm.FMClassifier(n_factors=16, max_iter=1).fit(encoder.transform(X.to_numpy(str)), y)


def coded(row):
    return np.array([[codes[name].get(value, np.nan) for name, value in row.items()]])


lists = [list(row.values()) for row in rows]
results = {
    "CatBoost": latency(lambda row: cat.predict_proba(row, thread_count=1), lists),
    "LightGBM": latency(light.predict, [pd.DataFrame([row]).astype("category") for row in rows[:100]]),
    "modern-fm": latency(lambda row: fm.predict_proba(encoder.transform([row])), lists),
    "coded": latency(lambda row: light.predict(coded(row), num_threads=1), rows),
}
print(json.dumps(results))
