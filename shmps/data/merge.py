"""Merges the repeated ids of a batch, so that each is pulled and pushed once."""

import numpy as np

from shmps.kernels import I64, U32, U64, U64x2, address, kernel, prefetch

_ROWS_AHEAD = 6


@kernel
def merge_ids(keys: U64x2, chosen: I64, slots: U32, ids: U64, index: U32) -> int:
    """Put the distinct keys of the chosen rows in ids[1:], and each key's place among them in `index`.

    The last key of a row is its label's, and is left out. `slots` is a hash table of places in `ids`, with 0 for none.
    Whether an id is new cannot be predicted, so only collisions branch.
    """
    width, mask = keys.shape[1] - 1, np.uint64(len(slots) - 1)
    for slot in range(len(slots)):
        slots[slot] = 0
    free, feature = np.uint64(1), np.uint64(0)
    for number in range(len(chosen)):
        ahead = address(keys) + chosen[min(number + _ROWS_AHEAD, len(chosen) - 1)] * 8 * (width + 1)
        for line in range(0, 8 * width + 56, 64):
            prefetch(ahead + line)
        row = np.uint64(chosen[number])
        for column in range(width):
            key = keys[row, np.uint64(column)]
            at = key & mask
            place = np.uint64(slots[at])
            while min(place, ids[place] ^ key):
                at = (at + np.uint64(1)) & mask
                place = np.uint64(slots[at])
            new = (place - np.uint64(1)) >> np.uint64(63)
            place += free * new
            ids[free] = key
            slots[at] = place
            index[feature] = place - np.uint64(1)
            free += new
            feature += np.uint64(1)
    return int(np.int64(free)) - 1
