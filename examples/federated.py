"""An MLP trained on Fashion-MNIST (Xiao, Rasul and Vollgraf, MIT licence) by 100 simulated clients, ten a round.

    python examples/federated.py [--data FOLDER] [--alpha 0.1] [--mu 0.01]

The folder has the four .gz files. Debian's package dataset-fashion-mnist puts them in the default one.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

import shmps

FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLIENTS, HIDDEN, BATCH, EPOCHS, RATE = 100, 200, 50, 3, 0.15


def read(folder, part):
    def numbers(name, header):
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return numbers("images-idx3", 16).reshape(-1, 784), numbers("labels-idx1", 8)


def first_weights():
    rng = np.random.default_rng(0)
    w1, w2 = (rng.normal(0, shape[0] ** -0.5, shape).astype("f4") for shape in [(784, HIDDEN), (HIDDEN, 10)])
    return {"w1": w1, "b1": np.zeros(HIDDEN, "f4"), "w2": w2, "b2": np.zeros(10, "f4")}


def scaled(images):
    return images * np.float32(1 / 255) - np.float32(0.3)


def forward(w, x):
    hidden = np.maximum(x @ w["w1"] + w["b1"], 0)
    return hidden, hidden @ w["w2"] + w["b2"]


def train(client, w, data):
    """Local SGD. With mu above 0 it is FedProx, which pulls each client towards the round's model."""
    rows, mu = data["shares"][client.id], data["mu"]
    images, labels = scaled(data["train"][0][rows]), data["train"][1][rows]
    start, loss = {name: array.copy() for name, array in w.items() if mu}, 0.0
    for _ in range(EPOCHS):
        for batch in np.array_split(client.rng.permutation(len(rows)), -(-len(rows) // BATCH)):
            x, right = images[batch], (np.arange(len(batch)), labels[batch])
            hidden, scores = forward(w, x)
            error = np.exp(scores - scores.max(1, keepdims=True))
            error /= error.sum(1, keepdims=True)
            loss -= np.log(error[right] + 1e-9).sum()
            error[right] -= 1
            error *= RATE / BATCH
            inner = (error @ w["w2"].T) * (hidden > 0)
            steps = {"w1": x.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}
            for name, step in steps.items():
                w[name] -= step + RATE * mu * (w[name] - start[name]) if mu else step
    client.log(loss=loss / (EPOCHS * len(rows)))
    return w, len(rows)


def test(w, data):
    images, labels = data["test"]
    return {"accuracy": np.mean(forward(w, scaled(images))[1].argmax(1) == labels)}


def load(folder=FOLDER, alpha=None, mu=0.0):
    images, labels = read(folder, "train")
    shares = shmps.dirichlet_partition(labels, CLIENTS, alpha) if alpha else shmps.iid_partition(len(labels), CLIENTS)
    return {"train": (images, labels), "test": read(folder, "t10k"), "shares": shares, "mu": mu}


def show(event):
    if not hasattr(event, "values"):
        print(event.text)
    elif "eval_accuracy" in event.values:
        print("round {round}: loss {loss:.3f}, test accuracy {eval_accuracy:.4f}".format(**event.values))


weights = first_weights()

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=FOLDER)
    parser.add_argument("--alpha", type=float, help="skew the clients' classes: 0.1 is much, 1 is little")
    parser.add_argument("--mu", type=float, default=0.0, help="FedProx's pull")
    parser.add_argument("--rounds", type=int, default=100)
    given = parser.parse_args()
    if not any(given.data.glob("train-images-*.gz")):
        parser.error(f"{given.data} has no Fashion-MNIST: install dataset-fashion-mnist, or give --data")
    settings = {"clients": CLIENTS, "per_round": 10, "rounds": given.rounds, "evaluate": test, "evaluate_every": 10}
    shmps.federate(train, weights, args=(load(given.data, given.alpha, given.mu),), on_event=show, **settings)
