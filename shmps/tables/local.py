"""Dense tables with their optimizers in one process, with no job around them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmps.kernels import kernel
from shmps.kernels.primitives import call, field
from shmps.optimizers.rules import Hyper
from shmps.structs import address_of
from shmps.tables.apply import advance
from shmps.tables.handles import Handles, checked_rate, raise_now
from shmps.tables.image import Image
from shmps.tables.records import Header, Lock, Part, Request, Table
from shmps.tables.specs import TableSpec


@kernel
def update_alone(table_at: int, part_at: int, lock_at: int) -> None:
    table, lock = Table.at(table_at), Lock.at(lock_at)
    header = Header.at(table.header)
    header.updates += 1
    lock.squares = 0
    for shard in range(table.shard_count if Hyper.at(table.hyper).clip_norm > 0 else 0):
        call(table.apply, table_at, shard, part_at, 1, header.updates, field(lock, "squares"))
    advance(table, header.updates, 1.0, lock.squares)
    for shard in range(table.shard_count):
        call(table.apply, table_at, shard, part_at, 1, header.updates, 0)


class LocalTables:
    """The part of a worker's interface that steps dense tables. A push is applied at once."""

    def __init__(self, image: Image, specs: Mapping[str, TableSpec], seed: int) -> None:
        self.image, self._specs, self._handles = image, specs, Handles(image, specs, seed, raise_now)
        self._gradients: dict[str, Any] = {}

    def weights(self, name: str) -> Any:
        return self.image.tables[name].tensors()["weights"]

    def gradient(self, name: str) -> Any:
        if name not in self._gradients:
            table = self.image.tables[name].table
            padded = np.zeros(table.rows * table.stride // 4, np.float32)  # the kernels read whole lines
            self._gradients[name] = padded[: table.size // 4].reshape(self.weights(name).shape)
        return self._gradients[name]

    def set_lr(self, name: str, lr: float) -> None:
        self.image.tables[name].header.lr = checked_rate(lr)

    def push(self, name: str, grad: Any) -> None:
        storage, buffer = self.image.tables[name], self.gradient(name)
        if callable(rate := self._specs[name].optimizer.rate):  # an error could not leave the kernel
            checked_rate(rate(storage.header.updates + 1 - storage.header.origin))
        if grad is not buffer:
            buffer[...] = grad
        request, lock = Request.new(), Lock.new()
        request.rows = buffer.ctypes.data - address_of(request)
        part = Part.new(request=address_of(request), share=1, pushes=1)
        update_alone(storage.address, address_of(part), address_of(lock))
