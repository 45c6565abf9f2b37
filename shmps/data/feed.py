"""One worker's shuffled share of the training rows.

The pieces are laid out in file order and cut into strata. A window takes one piece from each stratum, so it spans all
dates and labels however the files are sorted. A worker encodes one window at a time and shuffles its rows.

In large data, each batch has the same rows in every epoch and for every seed, so that the cache can hold it ready. What
changes is the order of the windows, and of the batches in each. Small data is shuffled row by row in every epoch.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from shmps.cache.entries import Entry
from shmps.data.batch import Batch
from shmps.data.dataset import Dataset
from shmps.data.readers import AnyRows, make_batcher, make_encoder, make_rows
from shmps.data.ready import Array, Makers

_STRATA = 32
_STRATA_WHEN_SORTED = 512  # so that even a class of a few rows in a thousand is in every window
_MOST_WINDOW_FEATURES = 12 << 20
_MOST_RESIDENT_FEATURES = 8 << 20
_MOST_HELD_OUT_ROWS = 100_000
_HELD_OUT_BATCH = 4096
_HELD_OUT_PIECES = 8


class Feed:
    """Gives worker `rank` of `count` its batches. Together the workers see each row once in an epoch.

    Batches are of nearly equal size, at most `batch_size`. The share `holdout` of the rows, up to 100,000, is kept for
    `held_out`; which rows those are depends on the files alone.
    """

    def __init__(
        self, dataset: Dataset, *, rank: int, count: int, batch_size: int, seed: int = 0, holdout: float = 0.0
    ) -> None:
        self._dataset, self._rank, self._count = dataset, rank, count
        self._batch_size, self._seed = batch_size, seed % 2**64
        self._encoder = make_encoder(dataset.schema, dataset.labels)
        self._batcher = make_batcher(dataset.schema, dataset.labels)
        self._rows = make_rows(dataset.schema)
        # Held-out rows are confined to some of the pieces, so that scoring them does not parse a large file again.
        share = min(holdout, _MOST_HELD_OUT_ROWS / max(dataset.rows, 1))
        self._held_stride = max(int(0.25 / share), 1) if share and not self._resident else 1
        self._held_share = share * self._held_stride
        self._windows = self._lay_out_windows()
        shape = {"workers": count, "order": "by row"}
        if not self._resident:
            shape |= {"order": len(self._windows), "rows in a worker's batch": batch_size, "share held out": share}
        self._shelf = dataset.shelf(shape)
        self._held_shelf = dataset.shelf(shape)  # with buffers of its own, as it may be used in the middle of a window

    @property
    def _resident(self) -> bool:
        """Small data is one window for each worker, encoded once for all epochs."""
        return self._dataset.rows * self._dataset.schema.width <= _MOST_RESIDENT_FEATURES

    def batches(self, epoch: int, position: Sequence[int] | None = None) -> Iterator[tuple[Batch, list[int]]]:
        """Each batch from `position` on, with the position that follows it."""
        first_turn, first_batch = position or (0, 0)
        windows = np.random.default_rng([self._seed, epoch]).permutation(len(self._windows))
        for turn, window in list(enumerate(windows[self._rank :: self._count].tolist()))[first_turn:]:
            random = np.random.default_rng([self._seed, epoch, self._rank, turn + 1])
            if self._resident:
                makers = self._deal(*self._all_rows, random)
            else:
                fixed = self._shelf.batches(f"window-{window}", partial(self._make_window, window))
                makers = [fixed[number] for number in random.permutation(len(fixed))]
            for number in range(first_batch if turn == first_turn else 0, len(makers)):
                yield makers[number](), [turn, number + 1]

    def held_out(self) -> Iterator[Batch]:
        """This worker's part of the held-out rows. It may be called in the middle of an epoch."""
        if not self._held_share:
            return
        batcher, rows = make_batcher(self._dataset.schema, self._dataset.labels), make_rows(self._dataset.schema)
        if self._resident:
            rows, held = self._all_rows[0], np.flatnonzero(self._all_rows[1])
            for start in range(0, len(held), _HELD_OUT_BATCH):
                yield batcher.gather(rows, held[start : start + _HELD_OUT_BATCH])
            return

        def make(pieces: range) -> Makers:
            held = np.flatnonzero(self._held(pieces, self._encode(rows, pieces)))
            return [partial(batcher.gather, rows, held)] if len(held) else []

        for pieces in self._held_groups(self._rank):
            yield from (maker() for maker in self._held_shelf.batches(f"held-{pieces[0]}", partial(make, pieces)))

    def wanted(self) -> tuple[Entry | None, list[str]]:
        """What all the workers look for in the cache."""
        if self._resident:
            return self._shelf.entry, [f"rows-{rank}" for rank in range(self._count)]
        held = [f"held-{pieces[0]}" for rank in range(self._count) for pieces in self._held_groups(rank)]
        return self._shelf.entry, [f"window-{window}" for window in range(len(self._windows))] + held

    def _lay_out_windows(self) -> NDArray[np.int64]:
        """A line for each window, whose numbers past the last piece stand for nothing."""
        dataset, pieces = self._dataset, self._dataset.pieces
        if self._resident:
            return np.arange(-(-pieces // self._count) * self._count).reshape(-1, self._count).T
        strata = _STRATA_WHEN_SORTED if dataset.schema.label.sorted else _STRATA
        strata = max(min(strata, _MOST_WINDOW_FEATURES * pieces // (dataset.rows * dataset.schema.width)), 1)
        windows = self._count * -(-pieces // (strata * self._count))
        grid = np.arange(-(-pieces // windows) * windows).reshape(-1, windows)
        return np.random.default_rng(0).permuted(grid, axis=1).T

    def _pieces(self, window: int) -> list[int]:
        return [piece for piece in self._windows[window].tolist() if piece < self._dataset.pieces]

    def _held_groups(self, rank: int) -> list[range]:
        pieces = range(self._held_stride // 2, self._dataset.pieces, self._held_stride)[rank :: self._count]
        starts = range(0, len(pieces) if self._held_share else 0, _HELD_OUT_PIECES)
        return [pieces[start : start + _HELD_OUT_PIECES] for start in starts]

    @cached_property
    def _all_rows(self) -> tuple[AnyRows, NDArray[np.bool_]]:
        """This worker's part of small data, and which rows of it are held out."""
        rows, pieces = self._rows, self._pieces(self._rank)

        def make() -> list[Array]:
            edges = self._encode(rows, pieces)
            return [edges, *rows.flat()]

        edges, *flat = self._shelf.arrays(f"rows-{self._rank}", make)
        rows.adopt(*flat)
        return rows, self._held(pieces, edges)

    def _make_window(self, window: int) -> Makers:
        pieces = self._pieces(window)
        held = self._held(pieces, self._encode(self._rows, pieces))
        return self._deal(self._rows, held, np.random.default_rng([1, window]))

    def _deal(self, rows: AnyRows, held: NDArray[np.bool_], random: "np.random.Generator") -> Makers:
        order = np.flatnonzero(~held)
        random.shuffle(order)
        size, count = len(order), -(-len(order) // self._batch_size)
        hands = (order[number * size // count : (number + 1) * size // count] for number in range(count))
        if self._resident:
            return [partial(self._batcher.gather, rows, hand) for hand in hands]
        return [partial(self._batcher.gather, rows, np.sort(hand)) for hand in hands]  # which reads memory in order

    def _encode(self, rows: AnyRows, pieces: Sequence[int]) -> NDArray[np.int64]:
        """Fill `rows` from the pieces, and give the edges between these."""
        rows.clear(expected=len(pieces) * self._dataset.rows // max(self._dataset.pieces, 1))
        edges = [0]
        for piece in pieces:
            self._encoder.append(rows, *self._dataset.find_piece(piece))
            edges.append(rows.count)
        return np.array(edges, np.int64)

    def _held(self, pieces: Sequence[int], edges: NDArray[np.int64]) -> NDArray[np.bool_]:
        held = np.zeros(edges[-1], np.bool_)
        for piece, start, stop in zip(pieces, edges, edges[1:], strict=False):
            if self._held_share and piece % self._held_stride == self._held_stride // 2:
                held[start:stop] = np.random.default_rng(piece).random(stop - start) < self._held_share
        return held
