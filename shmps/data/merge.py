"""Merges the repeated ids of a batch, so that each is pulled and pushed once."""

import numpy as np

from shmps.kernels import I64, U32, U64, U64x2, address, kernel, prefetch

GROUP = 8  # columns: a cache line of keys
_ROWS_AHEAD = 16


@kernel
def merge_ids(keys: U64x2, chosen: I64, slots: U32, ids: U64, index: U32) -> int:
    """Put the distinct keys of the chosen rows in ids[1:], and each key's place among them in `index`.

    The last key of a row is its label's, and is left out. Columns are merged a group at a time, so that the hash table
    `slots` and the ids that it points to stay in the processor's cache. A place from an earlier group is an empty slot.
    Whether an id is new cannot be predicted, so only collisions branch.
    """
    width, mask, one = keys.shape[1] - 1, np.uint64(len(slots) - 1), np.uint64(1)
    for slot in range(len(slots)):
        slots[slot] = 0
    free = one
    for first in range(0, width, GROUP):
        earlier, stop = free - one, min(first + GROUP, width)
        for number in range(len(chosen)):
            ahead = address(keys) + 8 * (chosen[min(number + _ROWS_AHEAD, len(chosen) - 1)] * (width + 1) + first)
            prefetch(ahead)
            prefetch(ahead + 8 * GROUP - 8)
            prefetch(address(index) + 4 * ((number + _ROWS_AHEAD) * width + stop - 1))
            row = np.uint64(chosen[number])
            for column in range(first, stop):
                key = keys[row, np.uint64(column)]
                at = key & mask
                place = max(np.uint64(slots[at]), earlier)
                while min(place - earlier, ids[place] ^ key):
                    at = (at + one) & mask
                    place = max(np.uint64(slots[at]), earlier)
                new = (place - earlier - one) >> np.uint64(63)
                place += (free - earlier) * new
                ids[free] = key
                slots[at] = place
                index[np.uint64(number * width + column)] = place - one
                free += new
    return int(np.int64(free)) - 1
