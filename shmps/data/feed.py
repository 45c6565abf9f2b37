"""One worker's shuffled share of the training rows.

The pieces are laid out in file order and cut into strata. A window takes one piece from each stratum, so it spans all
dates and labels however the files are sorted. A worker encodes one window at a time and shuffles its rows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shmps.data.batch import Batch
from shmps.data.dataset import Dataset
from shmps.data.encoder import Encoder
from shmps.data.rows import Batcher, Rows

_STRATA = 32
_STRATA_WHEN_SORTED = 512  # so that even a class of a few rows in a thousand is in every window
_MOST_WINDOW_FEATURES = 12 << 20
_MOST_RESIDENT_FEATURES = 8 << 20
_MOST_HELD_OUT_ROWS = 100_000
_HELD_OUT_BATCH = 4096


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
        self._encoder = Encoder(dataset.schema, dataset.labels)
        self._batcher = Batcher(dataset.schema, dataset.labels)
        self._rows = Rows(dataset.schema)
        self._held = np.empty(0, np.bool_)
        self._loaded: list[int] | None = None
        # Held-out rows are confined to some of the pieces, so that scoring them does not parse a large file again.
        share = min(holdout, _MOST_HELD_OUT_ROWS / max(dataset.rows, 1))
        self._held_stride = max(int(0.25 / share), 1) if share and not self._resident else 1
        self._held_share = share * self._held_stride
        self.training_rows = round(dataset.rows * (1 - share))  # of all workers; an estimate

    @property
    def _resident(self) -> bool:
        """Small data is one window for each worker, encoded once for all epochs."""
        return self._dataset.rows * self._dataset.schema.width <= _MOST_RESIDENT_FEATURES

    def batches(self, epoch: int, position: Sequence[int] | None = None) -> Iterator[tuple[Batch, list[int]]]:
        """Each batch from `position` on, with the position that follows it."""
        first_window, first_batch = position or (0, 0)
        windows = self._windows(epoch)
        for window in range(first_window, len(windows)):
            self._load(windows[window])
            order = np.flatnonzero(~self._held)
            np.random.default_rng([self._seed, epoch, self._rank, window + 1]).shuffle(order)
            size, count = len(order), -(-len(order) // self._batch_size)
            for number in range(first_batch if window == first_window else 0, count):
                chosen = order[number * size // count : (number + 1) * size // count]
                yield self._batcher.gather(self._rows, chosen), [window, number + 1]

    def held_out(self) -> Iterator[Batch]:
        """This worker's part of the held-out rows. It may be called in the middle of an epoch."""
        if not self._held_share:
            return
        batcher = Batcher(self._dataset.schema, self._dataset.labels)
        if self._resident:
            self._load(self._windows(0)[0])
            held = np.flatnonzero(self._held)
            for start in range(0, len(held), _HELD_OUT_BATCH):
                yield batcher.gather(self._rows, held[start : start + _HELD_OUT_BATCH])
            return
        rows = Rows(self._dataset.schema)
        pieces = range(self._held_stride // 2, self._dataset.pieces, self._held_stride)[self._rank :: self._count]
        for start in range(0, len(pieces), 8):
            if len(held := np.flatnonzero(self._encode(rows, pieces[start : start + 8]))):
                yield batcher.gather(rows, held)

    def _windows(self, epoch: int) -> list[list[int]]:
        dataset, pieces = self._dataset, self._dataset.pieces
        if self._resident:
            return [list(range(self._rank, pieces, self._count))]
        strata = _STRATA_WHEN_SORTED if dataset.schema.label.sorted else _STRATA
        strata = max(min(strata, _MOST_WINDOW_FEATURES * pieces // (dataset.rows * dataset.schema.width)), 1)
        windows = self._count * -(-pieces // (strata * self._count))
        grid = np.arange(-(-pieces // windows) * windows).reshape(-1, windows)
        grid = np.random.default_rng([self._seed, epoch]).permuted(grid, axis=1)
        return [window[window < pieces].tolist() for window in grid.T[self._rank :: self._count]]

    def _load(self, pieces: list[int]) -> None:
        if pieces != self._loaded:
            self._loaded = None
            self._held = self._encode(self._rows, pieces)
            self._loaded = pieces

    def _encode(self, rows: Rows, pieces: Sequence[int]) -> NDArray[np.bool_]:
        """Fill `rows` from the pieces, and say which of them are held out."""
        rows.clear(expected=len(pieces) * self._dataset.rows // max(self._dataset.pieces, 1))
        spans = []
        for piece in pieces:
            start = rows.count
            self._encoder.append(rows, *self._dataset.find_piece(piece))
            if self._held_share and piece % self._held_stride == self._held_stride // 2:
                spans.append((piece, start, rows.count))
        held = np.zeros(rows.count, np.bool_)
        for piece, start, stop in spans:
            held[start:stop] = np.random.default_rng(piece).random(stop - start) < self._held_share
        return held
