"""The records that the table kernels work on. Shared ones hold offsets; private ones hold addresses."""

from shmps.structs import Struct

DENSE, FIXED, KEYED = 0, 1, 2

# An index entry is an id and a word, 0 if the entry is empty. The word's low bits are the update count at the last
# push. They wrap, which can only make a row seem less idle. Its high bits are the count of sightings until the id is
# admitted, and after that FIRST_PLACE + the row's offset / 4.
ENTRY_BYTES = 16
AGE_BITS = 26
AGE_MASK = (1 << AGE_BITS) - 1
FIRST_PLACE = 1 << 16
MOST_SIGHTINGS = FIRST_PLACE - 1
INDEX_BYTES_PER_ID = 48  # between growths an index is a quarter to 70% full

# What a request asks for.
LOOKUP, PULL, TOUCH, PUSH = 0, 1, 2, 3  # TOUCH: create the rows that a sync pull missed


class Header(Struct):
    """Shared, and part of the model."""

    updates: int  # t. Sync: written by the step's leader. Async: atomically
    origin: int  # t when this run began, where its schedule starts
    lr: float  # from `set_lr`; negative if there was none
    held: int  # ids in a capped table, atomically
    data: int  # offset of the rows, or of a keyed table's shards
    shard_count: int


class Shard(Struct, align=64):
    """Of a keyed table. Shared. Written under the shard's lock, or in a pour by whoever claimed the shard."""

    index: int
    capacity: int
    room: int  # entries to go before the index must grow
    next_row: int
    end_row: int
    free: int  # offset of a stack of the rows that `shrink` freed
    free_count: int
    free_bytes: int
    ids: int
    rows: int


class Lock(Struct, align=64):
    """One for each shard. Shared, but no part of the model."""

    word: int
    squares: float  # the shard's part of a pour's squared gradient norm, from whoever claimed it


class Table(Struct):
    """A process's private handle on a table."""

    kind: int
    base: int  # of the arena
    header: int
    data: int
    rows: int  # fixed: its rows. Dense: cache lines, or rows if the optimizer is row-wise
    dim: int
    stride: int  # bytes from one row to the next
    state: int  # bytes from a weight to its state
    gap: int  # bytes from the first piece of state to the second
    size: int  # bytes of a dense table's weights
    streams: int  # copies of it would only flush the cache, so they go around it
    streams_pushes: int  # the same, or other cores will read most of each gradient
    rowwise: int
    shard_count: int
    locks: int
    averages: int
    every_row: int
    admit: int
    cap: int
    template: int  # a new row, followed by a row of zeros
    draw: int  # a Draw, or 0 if the template holds the weights too
    hyper: int
    scratch: int  # a Scratch, shared by the process's tables
    # Entries of other kernels, so that each is compiled once and only if needed:
    apply: int
    read: int
    update: int
    measure: int
    locate: int
    gather: int
    draw_rows: int
    grow: int  # calls back into Python


class Scratch(Struct):
    start: int
    size: int
    refused: int  # calls back into Python with the bytes that could not be had, and does not return


class Request(Struct, align=64):
    """One table's part of a pull or push. Shared; its worker writes it, and whoever serves a pull fills the reply.

    Its offsets count from the request itself.
    """

    table: int
    kind: int
    next: int  # the same worker's next request in this table's reservoir, or 0
    linked: int  # sparse: the kind with which it waits in the reservoir, or 0
    rows: int  # the gradient, or the reply
    mirror: int  # dense: where a push leaves the new weights, or 0
    count: int  # distinct ids, in the order of their shards
    ids: int
    bounds: int  # where each shard's ids begin, and the last ones end
    places: int  # where each id's weights can be read after a pull
    missing: int  # ids that a sync pull found no row for


class Part(Struct):
    """A request among those that one update sums."""

    request: int
    share: float
    pushes: int  # 0 if it only creates rows
