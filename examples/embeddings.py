"""Matrix factorisation on keyed tables, whose ids are any 64-bit numbers: python examples/embeddings.py"""

import numpy as np

import shmps

FACTORS = 16


def train(worker, users, items, ratings):
    for rows in worker.batches(len(ratings), size=1000, epochs=5):
        ids = {"user": users[rows], "item": items[rows]}
        user, item = worker.pull(ids).values()  # one request; a new id gets its row here
        errors = (user * item).sum(1, keepdims=True) - ratings[rows, None]
        scaled = errors / max(len(rows), 1)
        worker.push({"user": scaled * item, "item": scaled * user}, ids=ids)  # repeated ids are summed
        if worker.steps % 100 == 0:
            worker.log(error=np.mean(errors**2))
        worker.step(weight=len(rows))


def planted_ratings(count):
    rng = np.random.default_rng(0)
    ids, tastes = rng.integers(0, 2**63, (2, 1000)), rng.standard_normal((2, 1000, 3), "f4")
    users, items = rng.integers(0, 1000, (2, count))
    return ids[0, users], ids[1, items], (tastes[0, users] * tastes[1, items]).sum(1)


if __name__ == "__main__":
    table = shmps.Sparse(FACTORS, init=shmps.Gaussian(std=0.1), optimizer=shmps.Adagrad(0.2))
    result = shmps.launch(train, {"user": table, "item": table}, args=planted_ratings(200_000), workers=2)
    for logged in result.metrics:
        print(f"step {logged['step']}: squared error {logged['error']:.4f}")
    print(f"{result.snapshot.size('user').rows} users have a row")
