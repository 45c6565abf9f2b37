"""Linear regression in a NumPy loop, on four workers: python examples/regression.py"""

import numpy as np

import shmps


def train(worker, x, y):
    for rows in worker.batches(len(x), size=256, epochs=5):  # this worker's share of each batch
        errors = x[rows] @ worker.pull("w") - y[rows]
        worker.push("w", x[rows].T @ errors / max(len(rows), 1))  # a share may be empty
        worker.step(weight=len(rows))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, planted = rng.standard_normal((100_000, 20), "f4"), rng.standard_normal(20, "f4")
    tables = {"w": shmps.Dense(20, optimizer=shmps.SGD(0.1))}
    result = shmps.launch(train, tables, args=(x, x @ planted), workers=4)
    print(
        f"after {result.steps} steps, the largest error in a weight is {abs(result.snapshot['w'] - planted).max():.1e}"
    )
