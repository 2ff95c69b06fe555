"""Train LightFM by WARP on numbered pairs, save its vectors and print its CPU time: PAIRS.npy OUT.npz SETTINGS_JSON."""

import json
import sys
import time

import numpy as np
import scipy.sparse
from lightfm import LightFM

pairs, out, settings = sys.argv[1:]
users, items = np.load(pairs)
settings = json.loads(settings)
epochs = settings.pop("epochs")
start = time.process_time()
model = LightFM(loss="warp", **settings).fit(
    scipy.sparse.coo_matrix((np.ones(len(users)), (users, items))), epochs=epochs
)
print(time.process_time() - start)
np.savez(
    out,
    users=np.column_stack([model.user_embeddings, np.ones(len(model.user_embeddings), np.float32)]),
    items=np.column_stack([model.item_embeddings, model.item_biases]),
)
