"""scikit-learn's plain SGD on one core, over a CSR matrix in memory and without shuffling."""

import time

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.linear_model import SGDClassifier

from benchmarks.click_data import ROWS, numbered_rows
from benchmarks.harness import Figures


def later_epochs(part: str) -> Figures:
    """Epochs three to five, as the difference between two fits."""
    numbers, labels = numbered_rows(part)
    starts = np.arange(0, numbers.size + 1, numbers.shape[1], dtype=np.int32)
    rows, seconds = csr_matrix((np.ones(numbers.size, np.float32), numbers.ravel(), starts)), {}
    for epochs in (1, 2, 5):  # the first pays for new memory
        model = SGDClassifier(
            "log_loss", penalty=None, learning_rate="constant", eta0=0.01, max_iter=epochs, tol=None, shuffle=False
        )
        start = time.monotonic()
        model.fit(rows, labels)
        seconds[epochs] = time.monotonic() - start
    return {"rows/s": 3 * ROWS[part] / (seconds[5] - seconds[2])}
