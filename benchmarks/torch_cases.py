"""The PyTorch models that shmps and its peers both train. `batch` is one process's; alone, a process takes twice it."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

ROWS, FIELDS, WIDTH = 2_000_000, 26, 32


class Case(NamedTuple):
    model: Callable[[], nn.Module]
    inputs: Callable[[int], torch.Tensor]
    batch: int
    optimizer: str


def zipf_ids(rows: int) -> torch.Tensor:
    ranks = np.random.default_rng(torch.randint(2**31, ()).item()).zipf(1.05, (rows, FIELDS))
    return torch.from_numpy(ranks % ROWS * 1_000_003 % ROWS)


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def embeddings() -> nn.Module:
    table = nn.Embedding.from_pretrained(torch.rand(ROWS, WIDTH) / 100, freeze=False, sparse=True)
    return nn.Sequential(table, nn.Flatten(), mlp(FIELDS * WIDTH, 32, 10))


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)
        )

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


CASES = {
    "embeddings": Case(embeddings, zipf_ids, 1024, "Adagrad"),
    "mlp": Case(lambda: mlp(784, 2048, 2048, 2048, 10), lambda rows: torch.randn(rows, 784), 32, "Adam"),
    "cnn": Case(cnn, lambda rows: torch.randn(rows, 1, 28, 28), 64, "Adam"),
    "small-layers": Case(lambda: mlp(*[64] * 12, 10), lambda rows: torch.randn(rows, 64), 32, "Adam"),
}


def make_step(case: Case, model: Any, batch: int, update: Callable[[], Any]) -> Callable[[], None]:
    batches = itertools.cycle([(case.inputs(batch), torch.randint(10, (batch,))) for _ in range(32)])

    def step() -> None:
        inputs, labels = next(batches)
        nn.functional.cross_entropy(model(inputs), labels).backward()
        update()

    return step
