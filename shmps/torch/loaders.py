"""A DataLoader's batches, split among the workers, in a way that a resumed job takes up."""

import itertools
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import data
from xxhash import xxh3_64_intdigest

from shmps.errors import InputError
from shmps.runtime.seeding import seed_globals
from shmps.tables.apply import boundary

if TYPE_CHECKING:
    from shmps.runtime.worker import Worker

Shares = Iterator[tuple[Any, int]]  # each with its rows
_ENDLESS = 1 << 50
_KEPT = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")


class Dealing:
    """One call of `batches`. The worker's own dealer counts them as they are given out, not as they are read ahead."""

    def __init__(self, worker: "Worker", loader: Any, epochs: int, call: int | None, least_rows: int) -> None:
        if not isinstance(loader, data.DataLoader):
            raise InputError(f"batches needs a torch DataLoader, not {type(loader).__name__}")
        if not isinstance(epochs, int | np.integer) or epochs < 0:
            raise InputError(f"epochs must be a whole number from 0, not {epochs!r}")
        if isinstance(loader.sampler, data.DistributedSampler):
            raise InputError("batches splits each batch among the workers itself: leave out the DistributedSampler")
        self._worker, self._epochs, self._least_rows = worker, epochs, least_rows
        self._loader: Any = loader
        self._whole = loader.batch_sampler is None or isinstance(loader.dataset, data.IterableDataset)
        self._call, total = (
            worker._dealer.next_call if call is None else call,
            _ENDLESS if self._whole else len(loader) * epochs,
        )
        self._turns = self._seeded(worker.batches(total * worker.count, worker.count, shuffle=False, call=call))

    def _seed(self, *numbers: int) -> int:
        return xxh3_64_intdigest(repr((self._call, *numbers)).encode(), self._worker.seed)

    def _seeded(self, dealt: Iterator[Any]) -> Generator[int, None, None]:
        """A batch's luck then follows from its number, whatever a resumed function did on its way there."""
        for row in dealt:
            seed_globals(self._seed(-1, int(row[0])))
            yield int(row[0]) // self._worker.count

    def shares(self) -> Shares:
        return self._whole_batches() if self._whole else self._split_batches()

    def _whole_batches(self) -> Shares:
        """A stream cannot be split, so every worker reads all of it, and they take its batches in turn."""
        worker, loader = self._worker, self._loader
        epochs = (_alike(lambda: loader, loader, self._seed(epoch)) for epoch in range(self._epochs))
        if (turn := next(self._turns, None)) is not None:
            stream = itertools.chain.from_iterable(epochs)
            for batch in itertools.islice(stream, turn * worker.count + worker.rank, None, worker.count):
                yield batch, 1
                next(self._turns)
            self._turns.close()

    def _split_batches(self) -> Shares:
        orders, begun = map(self._order, range(self._epochs)), 0
        batches: Shares = iter(())
        for turn in self._turns:
            epoch, position = divmod(turn, len(self._loader))
            if epoch >= begun:
                order, begun = next(itertools.islice(orders, epoch - begun, None)), epoch + 1
                generator = torch.Generator().manual_seed(self._seed(epoch, self._worker.rank, position))
                batches = _loaded(self._loader, map(self._share, itertools.islice(order, position, None)), generator)
            if (found := next(batches))[1] or self._worker._sync:
                yield found
        for _ in orders:  # a sampler may count its epochs, also those that a resumed job skips
            pass

    def _order(self, epoch: int) -> Iterable[Any]:
        """The rows of each batch, the same in every worker."""
        batcher, rows, seed = self._loader.batch_sampler, len(self._loader.dataset), self._seed(epoch)
        sampler: Any = batcher.sampler if type(batcher) is data.BatchSampler else None
        shuffled = type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == rows
        if not shuffled and type(sampler) is not data.SequentialSampler:
            return next(_alike(lambda: [list(batcher)], self._loader, seed))  # type: ignore[no-any-return]

        def plain() -> Iterator[Any]:
            order = np.random.default_rng(seed).permutation(rows) if shuffled else np.arange(rows)
            yield from (order[number * batcher.batch_size :][: batcher.batch_size] for number in range(len(batcher)))

        return plain()

    def _share(self, batch: Any) -> tuple[Any, int]:
        """A module cannot take an empty batch. A worker with no share gets all of it, to count for nothing."""
        rank, sharers = self._worker.rank, min(self._worker.count, max(len(batch) // self._least_rows, 1))
        if rank >= sharers:
            return batch, 0
        first, end = boundary(len(batch), sharers, rank), boundary(len(batch), sharers, rank + 1)
        return batch[first:end], end - first


def _swap_generators(states: Any) -> Any:
    found = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if states:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
    return found


def _alike(make: Callable[[], Iterable[Any]], loader: Any, seed: int) -> Iterator[Any]:
    """Iterates with global generators of its own, and the loader's, which begin the same in every worker."""
    for holder in (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            generator.manual_seed(seed)
    outer = _swap_generators(None)
    seed_globals(seed)
    for item in make():
        inner = _swap_generators(outer)
        yield item
        outer = _swap_generators(inner)
    _swap_generators(outer)


def _loaded(loader: Any, own: Shares, generator: torch.Generator) -> Shares:
    dataset = loader.dataset
    if type(dataset) is data.TensorDataset and loader.collate_fn is data.default_collate:  # with no loop over rows
        for rows, count in own:
            yield [tensor.index_select(0, torch.as_tensor(rows)) for tensor in dataset.tensors], count
        return
    listed, options = list(own), {name: getattr(loader, name) for name in _KEPT}
    sampler = (rows.tolist() if isinstance(rows, np.ndarray) else rows for rows, _ in listed)
    batches = data.DataLoader(dataset, batch_sampler=sampler, generator=generator, **options)
    yield from zip(batches, (count for _, count in listed), strict=True)
