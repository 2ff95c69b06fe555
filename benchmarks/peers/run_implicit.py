"""Train implicit's ALS on numbered pairs, on one thread: PAIRS.npy OUT.npz SETTINGS_JSON.

It saves the vectors, and prints the CPU seconds of the fit and implicit's own figure for its objective.
"""

import json
import sys
import time

import numpy as np
import scipy.sparse
from implicit.cpu import _als
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

pairs, out, settings = sys.argv[1:]
users, items = np.load(pairs)
matrix = scipy.sparse.csr_matrix((np.ones(len(users), np.float32), (users, items)))
with threadpool_limits(1):
    model = AlternatingLeastSquares(num_threads=1, **json.loads(settings))
    start = time.process_time()
    model.fit(matrix, show_progress=False)
    took = time.process_time() - start
    loss = _als.calculate_loss(matrix * model.alpha, model.user_factors, model.item_factors, model.regularization, 1)
# It divides by the confidence of all pairs, and fieldwise by that of the pairs that were seen.
seen = model.alpha * matrix.nnz
print(took, loss * (seen + matrix.shape[0] * matrix.shape[1] - matrix.nnz) / seen)
np.savez(out, users=model.user_factors, items=model.item_factors)
