"""A DataLoader's batches, split among the workers, in a way that a resumed job takes up."""

import copy
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import data

from shmps.errors import InputError
from shmps.tables.apply import boundary

if TYPE_CHECKING:
    from shmps.runtime.worker import Worker

_ENDLESS = 1 << 50
_KEPT = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


def shares(worker: "Worker", loader: Any, epochs: int, call: int | None, sync: bool) -> Iterator[tuple[Any, int]]:
    """This worker's part of each batch, and its rows. The worker's own dealer counts them as they are given out.

    It therefore does not matter how far the loader's processes have read ahead.
    """
    if not isinstance(loader, data.DataLoader):
        raise InputError(f"batches needs a torch DataLoader, not {type(loader).__name__}")
    if not isinstance(epochs, int | np.integer) or epochs < 0:
        raise InputError(f"epochs must be a whole number from 0, not {epochs!r}")
    if isinstance(loader.sampler, data.DistributedSampler):
        raise InputError("batches splits each batch among the workers itself: leave out the DistributedSampler")
    whole = loader.batch_sampler is None or isinstance(loader.dataset, data.IterableDataset)
    number, count = worker._dealer.next_call if call is None else call, worker.count
    total = _ENDLESS if whole else len(loader) * epochs
    turns = (int(row[0]) // count for row in worker.batches(total * count, count, shuffle=False, call=call))
    if whole:
        return _whole_batches(worker, loader, epochs, number, turns)
    return _split_batches(worker, loader, number, turns, sync)


def _seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _whole_batches(worker: "Worker", loader: Any, epochs: int, call: int, turns: Any) -> Iterator[tuple[Any, int]]:
    """A stream cannot be split, so every worker reads all of it, and they take its batches in turn."""

    def stream() -> Iterator[Any]:
        for epoch in range(epochs):
            same = copy.copy(loader)
            same.generator = torch.Generator().manual_seed(_seed(worker.seed, call, epoch))
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(_seed(worker.seed, call, epoch))
                first = list(itertools.islice(batches := iter(same), 1))  # which is when a sampler shuffles
            yield from itertools.chain(first, batches)

    if (turn := next(turns, None)) is not None:
        for batch in itertools.islice(stream(), turn * worker.count + worker.rank, None, worker.count):
            yield batch, 1
            next(turns)
        turns.close()


def _split_batches(worker: "Worker", loader: Any, call: int, turns: Any, sync: bool) -> Iterator[tuple[Any, int]]:
    batches: Iterator[Any] = iter(())
    for turn in turns:
        epoch, position = divmod(turn, len(loader))
        if not position or (found := next(batches, None)) is None:
            listed = _index_batches(loader, _seed(worker.seed, call, epoch), position)
            generator = torch.Generator().manual_seed(_seed(worker.seed, call, epoch, worker.rank, position))
            found = next(batches := _loaded(loader, (_share(each, worker) for each in listed), generator))
        if found[1] or sync:
            yield found


def _index_batches(loader: Any, seed: int, first: int) -> Iterator[Any]:
    """The same in every worker."""
    batcher = copy.copy(loader.batch_sampler)
    sampler = batcher.sampler = copy.copy(getattr(batcher, "sampler", None))
    rows = len(loader.dataset)
    shuffled = type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == rows
    if type(batcher) is data.BatchSampler and (shuffled or type(sampler) is data.SequentialSampler):
        order, size = np.random.default_rng(seed).permutation(rows) if shuffled else np.arange(rows), batcher.batch_size
        return (order[number * size :][:size] for number in range(first, len(batcher)))
    if hasattr(sampler, "generator"):
        sampler.generator = None  # type: ignore[union-attr]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return iter(list(batcher)[first:])


def _share(batch: Any, worker: "Worker") -> tuple[Any, int]:
    """A module cannot take an empty batch. A worker with no share gets all of it, to count for nothing."""
    first, end = (boundary(len(batch), worker.count, worker.rank + edge) for edge in (0, 1))
    return batch[first:end] if end > first else batch, end - first


def _loaded(loader: Any, own: Iterator[tuple[Any, int]], generator: torch.Generator) -> Iterator[tuple[Any, int]]:
    dataset = loader.dataset
    if type(dataset) is data.TensorDataset and loader.collate_fn is data.default_collate:  # with no loop over rows
        for rows, count in own:
            yield [tensor.index_select(0, torch.as_tensor(rows)) for tensor in dataset.tensors], count
        return
    listed, options = list(own), {name: getattr(loader, name) for name in _KEPT}
    sampler = (rows.tolist() if isinstance(rows, np.ndarray) else rows for rows, _ in listed)
    batches = data.DataLoader(dataset, batch_sampler=sampler, generator=generator, **options)
    yield from zip(batches, (count for _, count in listed), strict=True)
