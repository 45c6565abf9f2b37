"""The batches of ids and the gradients that shmps and the peers are both fed."""

import numpy as np

from benchmarks.click_data import zipf_ranks

TABLE_ROWS = 4_000_000
SCATTER = 2_654_435_761  # Prime, so it permutes the rows, and the frequent ones don't lie side by side.


def id_batches(rank: int, size: int) -> np.ndarray:
    """Enough batches of Zipf(1.05) ids that a pass over them does not stay in the CPU's cache."""
    count = min(3_500_000 // size, 8192)
    ranks = zipf_ranks(np.random.default_rng(rank), TABLE_ROWS, count * size)
    return (ranks.astype(np.int64) * SCATTER % TABLE_ROWS).reshape(count, size)


def gradient_rows(rank: int, rows: int, width: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal((rows, width), np.float32) / 100


def keys(rows: np.ndarray) -> np.ndarray:
    """A distinct id for each row number, spread over all 64 bits."""
    return rows.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)
