"""Embedding lookup and update as Hogwild over one shared table: hand-written PyTorch, and FBGEMM."""

import itertools
from collections.abc import Callable

import torch

from benchmarks.harness import Figures
from benchmarks.peers.pair import pair_steps_per_second
from benchmarks.sparse_data import TABLE_ROWS, gradient_rows, id_batches


def ids_per_second(train: Callable[[torch.Tensor, torch.Tensor], None], width: int, size: int, bag: int) -> Figures:
    def make_step(rank: int) -> Callable[[], None]:
        batches = itertools.cycle(torch.from_numpy(id_batches(rank, size)))
        gradient = torch.from_numpy(gradient_rows(rank, size // bag, width))
        return lambda: train(next(batches), gradient)

    return {"ids/s": size * pair_steps_per_second(make_step, warm_up=len(id_batches(0, size)))}


def lazy_adam(width: int, size: int) -> Figures:
    weights, means, squares = torch.empty(3, TABLE_ROWS, width).share_memory_().zero_()
    weights.uniform_(-0.01, 0.01)
    out = torch.empty(size, width)
    counts = itertools.count(1)

    def train(ids: torch.Tensor, gradient: torch.Tensor) -> None:
        torch.index_select(weights, 0, ids, out=out)
        rows, places = torch.unique(ids, return_inverse=True)
        merged = torch.zeros(len(rows), width).index_add_(0, places, gradient)
        mean = means.index_select(0, rows).lerp_(merged, 0.1)
        square = squares.index_select(0, rows).mul_(0.999).addcmul_(merged, merged, value=0.001)
        means.index_copy_(0, rows, mean)
        squares.index_copy_(0, rows, square)
        count = next(counts)
        correction = (1 - 0.999**count) ** 0.5
        mean.div_(square.sqrt_().add_(1e-8 * correction))
        weights.index_add_(0, rows, mean.mul_(-1e-3 * correction / (1 - 0.9**count)))

    return ids_per_second(train, width, size, bag=1)


def fbgemm(rowwise: bool, width: int, size: int, bag: int) -> Figures:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

    width += -width % 4  # FBGEMM refuses other widths, so its users pad.
    table = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(TABLE_ROWS, width, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)],
        optimizer=training.OptimType.EXACT_ROWWISE_ADAGRAD if rowwise else training.OptimType.EXACT_ADAGRAD,
        learning_rate=0.01,
    )
    table.weights_host.share_memory_()
    table.momentum1_host.share_memory_()
    offsets = torch.arange(0, size + 1, bag)
    return ids_per_second(lambda ids, gradient: table(ids, offsets).backward(gradient), width, size, bag)
