"""Merges the repeated ids of a batch, so that each is pulled and pushed once."""

import numpy as np

from shmps.kernels import F32, I64, U16, U32, U64, U64x2, address, kernel, prefetch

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


@kernel
def merge_ragged(
    all_keys: U64,
    all_values: F32,
    all_fields: U16,
    starts: I64,
    offsets: U32,
    slots: U32,
    ids: U64,
    index: U32,
    values: F32,
    fields: U16,
) -> int:
    """The same for rows that begin at `starts`, whose values and fields are copied along."""
    mask, one = np.uint64(len(slots) - 1), np.uint64(1)
    for slot in range(len(slots)):
        slots[slot] = 0
    free = one
    for row in range(len(starts)):
        ahead = starts[min(row + 4, len(starts) - 1)]
        for line in range(5):
            prefetch(address(all_keys) + 8 * ahead + 64 * line)
        for line in range(3):
            prefetch(address(all_values) + 4 * ahead + 64 * line)
        prefetch(address(all_fields) + 2 * ahead)
        source, target = np.uint64(starts[row]), np.uint64(offsets[row])
        if row + 1 < len(starts):  # the table outgrows the nearest caches
            following = np.uint64(starts[row + 1])
            for step in range(np.uint64(offsets[row + 2]) - np.uint64(offsets[row + 1])):
                prefetch(address(slots) + 4 * np.int64(all_keys[following + step] & mask))
        for step in range(np.uint64(offsets[row + 1]) - target):
            values[target + step], fields[target + step] = all_values[source + step], all_fields[source + step]
        for step in range(np.uint64(offsets[row + 1]) - target):
            key = all_keys[source + step]
            at = key & mask
            place = np.uint64(slots[at])
            while min(place, ids[place] ^ key):
                at = (at + one) & mask
                place = np.uint64(slots[at])
            new = (place - one) >> np.uint64(63)
            place += free * new
            ids[free] = key
            slots[at] = place
            free += new
            index[target + step] = place - one
    return int(np.int64(free)) - 1


def slot_count(features: int) -> int:
    return 1 << (features * 3 // 2 + 1).bit_length()
