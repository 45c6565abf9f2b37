"""The soak's function. Its keyed tables grow all the time. `Sum` tables hold whole numbers, so async repeats too."""

import numpy as np

import shmps

tables = {
    "seen": shmps.Sparse(8),
    "total": shmps.Dense(1),
    "keyed": shmps.Sparse(8, admit=2, init="gaussian_random&0&0&0.1", optimizer=shmps.LazyAdam(0.01)),
    "dense": shmps.Dense(50_000, optimizer=shmps.Adam(0.01)),
}


def count(worker, learn=False):
    for rows in worker.batches(150_000, 600, epochs=3):
        worker.push("seen", np.ones((len(rows), 8), "f4"), rows * 2**33)
        worker.push("total", np.float32([len(rows)]))
        if learn:
            ids = rows // 3
            worker.push("keyed", worker.pull("keyed", ids) - worker.rng.random((len(ids), 8), "f4"), ids)
            worker.push("dense", worker.pull("dense") - np.float32(worker.rng.random()))
            if worker.steps % 100 == 99:
                worker.shrink("keyed", idle=80)
        worker.step()


def learn(worker):
    count(worker, learn=True)
