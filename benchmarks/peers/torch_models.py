"""DeepFM in PyTorch, float32, trained by two processes that share its weights without locks (Hogwild).

It is given every advantage: rows that are already numbered and in memory, one fixed table for weights and factors,
merged sparse updates written by hand, and fused Adam for the layers.
"""

import multiprocessing
import os
import time

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, embedding

from benchmarks.click_data import ROWS, numbered_rows
from benchmarks.harness import Figures
from benchmarks.peers.pair import PROCESSES

FACTORS, BATCH = 16, 1024
RATE, DAMPING, LAYER_RATE = 0.1, 100.0, 0.001


class DeepFM(torch.nn.Module):
    def __init__(self, fields: int) -> None:
        super().__init__()
        linear, relu = torch.nn.Linear, torch.nn.ReLU(inplace=True)
        self.layers = torch.nn.Sequential(linear(fields * FACTORS, 256), relu, linear(256, 128), relu, linear(128, 1))

    def forward(self, weights: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        flat = vectors.flatten(1)
        pairs = (vectors.sum(1).square().sum(1) - flat.square().sum(1)) / 2
        return weights.sum(1) + pairs + self.layers(flat).squeeze(1)


def look_up(table: torch.Tensor, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return table[:, 0].contiguous()[places], embedding(places, table[:, 1:].contiguous())


def work(rank: int, model: DeepFM, seconds: torch.Tensor, *tensors: torch.Tensor) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    optimizer = torch.optim.Adam(model.parameters(), LAYER_RATE, fused=True)
    for epoch in range(len(seconds)):
        start = time.monotonic()
        train(rank, model, optimizer, *tensors)
        seconds[epoch, rank] = time.monotonic() - start


def train(
    rank: int,
    model: DeepFM,
    optimizer: torch.optim.Adam,
    table: torch.Tensor,
    squares: torch.Tensor,
    *rows: torch.Tensor,
) -> None:
    for ids, labels in list(zip(*(each.split(BATCH) for each in rows), strict=True))[rank::PROCESSES]:
        distinct, places = ids.unique(return_inverse=True, sorted=False)
        distinct = distinct.long()
        weights, vectors = (each.requires_grad_() for each in look_up(table.index_select(0, distinct), places))
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(model(weights, vectors), labels, reduction="sum").backward()
        optimizer.step()
        places = places.ravel()
        of_weights = torch.zeros(len(distinct)).index_add_(0, places, weights.grad.ravel())
        of_vectors = torch.zeros(len(distinct), FACTORS).index_add_(0, places, vectors.grad.view(-1, FACTORS))
        gradient = torch.cat([of_weights[:, None], of_vectors], 1)
        grown = squares.index_select(0, distinct).addcmul_(gradient, gradient)
        squares.index_copy_(0, distinct, grown)
        table.index_add_(0, distinct, gradient.div_(grown.sqrt_()).mul_(-RATE))


def deepfm(part: str, epochs: int) -> Figures:
    """Its first epoch too leaves out reading the rows and making the table."""
    torch.manual_seed(0)
    (ids, labels), (test_ids, test_labels) = numbered_rows(part), numbered_rows("test")
    seen = np.zeros(max(ids.max(), test_ids.max()) + 1, np.bool_)
    seen[ids] = True
    numbers = seen.cumsum(dtype=np.int32) * seen  # 0 for an id that training never sees
    table = torch.empty(int(numbers.max()) + 1, 1 + FACTORS).normal_(0, 0.01).share_memory_()
    table[0] = 0
    model, squares = DeepFM(ids.shape[1]).share_memory(), torch.full_like(table, DAMPING).share_memory_()
    torch.optim.Adam(model.parameters())  # the first one imports for a second
    rows = torch.from_numpy(numbers[ids]), torch.from_numpy(labels)
    context = multiprocessing.get_context("fork")
    seconds = torch.zeros(epochs, PROCESSES).share_memory_()
    arguments = model, seconds, table, squares, *rows
    processes = [context.Process(target=work, args=(rank, *arguments)) for rank in range(PROCESSES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    with torch.no_grad():
        found = (table[places] for places in torch.from_numpy(numbers[test_ids]).split(BATCH))
        scores = torch.cat([model(each[..., 0], each[..., 1:]) for each in found])
    loss = binary_cross_entropy_with_logits(scores, torch.from_numpy(test_labels))
    first, *_, last = (ROWS[part] / seconds.mean(1)).tolist()
    return {"rows/s": last, "first epoch's rows/s": first, "log loss": float(loss)}
