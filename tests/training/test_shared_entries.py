import numpy as np

from fieldwise.rows import Rows
from fieldwise.training.data.dataset import Dataset, Examples


def test_one_user_s_whole_history_is_written_out_in_small_parts():
    n = 2000
    rows = Rows.shared(Rows.of(np.arange(n), offsets=np.array([0, n])), np.zeros(n, np.int32))
    data = Dataset.of(Examples(rows, np.arange(n, dtype=np.float32), np.ones(n, np.float32)))
    parts = [(len(part.rows.features), part.targets) for part, _ in data.shuffled(np.random.default_rng(0))]
    assert max(size for size, _ in parts) < n * n / 10
    assert sorted(np.concatenate([targets for _, targets in parts])) == list(range(n))
