"""A fixed set of 64-bit hashes that kernels can search."""

import numpy as np
from numpy.typing import NDArray

from shmps.data.tokenizer import signed
from shmps.kernels import U32, U64, helper


class Directory:
    """The keys in order of their bucket. Bucket b has those from starts[b] to starts[b + 1]."""

    def __init__(self, keys: NDArray[np.uint64]) -> None:
        size = 1 << (8 * len(keys)).bit_length()
        buckets = (keys & np.uint64(size - 1)).astype(np.int64)
        self.order = np.argsort(buckets, kind="stable")
        self.keys = keys[self.order]
        self.starts = np.searchsorted(buckets[self.order], np.arange(size + 1)).astype(np.uint32)


@helper
def look_up(key: np.uint64, keys: U64, starts: U32) -> int:
    """The key's position in `keys`, or their number if it is absent."""
    bucket = key & np.uint64(len(starts) - 2)
    at, stop = signed(starts[bucket]), signed(starts[bucket + np.uint64(1)])
    while at < stop and keys[np.uint64(at)] != key:
        at += 1
    return int(at) if at < stop else len(keys)
