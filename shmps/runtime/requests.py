"""A pull or push of some tables, worked out once for each tuple of names that a worker uses."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shmps.runtime import ports, staging
from shmps.runtime.ports import DensePort, Floats, Port, SparsePort
from shmps.runtime.queues import submit
from shmps.runtime.session import Session
from shmps.tables.records import PUSH

Each = Sequence[Any]  # one item for each name


class Route:
    """The dense tables' requests are always the same. Those of the sparse ones follow them in the list."""

    def __init__(self, session: Session, chosen: list[Port], pushing: bool) -> None:
        self._context, self._submit, self._ports = session.address, submit.function, chosen
        self._through_servers = bool(session.context.servers_only)
        self.dense = [(position, port) for position, port in enumerate(chosen) if isinstance(port, DensePort)]
        self._sparse = [(position, port) for position, port in enumerate(chosen) if isinstance(port, SparsePort)]
        self.nothing = (None,) * len(chosen)
        slots = [
            (position, port.push_request, port.size, id(port.gradient))
            if pushing
            else (position, port.pull_request, port.size, id(port.table_view))
            for position, port in self.dense
        ]
        self._slots = np.array(slots, np.int64)
        self._requests = np.array([slot[1] for slot in slots] + [0] * len(self._sparse), np.int64)
        self._slots_at, self._requests_at = self._slots.ctypes.data, self._requests.ctypes.data
        self._count = len(slots)
        if slots:
            self._stage: Any = (staging.stage_pushes if pushing else staging.aim_pulls).function

    def push(self, gradients: tuple[Any, ...], ids: Each, offsets: Each, pools: Each) -> None:
        count = self._count
        if count and ids is not self.nothing:
            self._refuse_dense_ids(ids)
        for position, port in self._sparse:
            given = port.prepare(ids[position], offsets[position], pools[position])
            port.stage(given, gradients[position])
            self._requests[count], count = port.parcel.address, count + (given > 0)
        if self._count and self._stage(self._context, self._slots_at, self._count, id(gradients)):
            self._stage_converted(gradients)
        if count:  # no server answers an empty queue
            self._submit(self._context, self._requests_at, count, PUSH)

    def _stage_converted(self, gradients: tuple[Any, ...]) -> None:
        listed = list(gradients)
        for position, port in self.dense:
            listed[position] = port.floats(listed[position], port.shape, "the gradient")
        converted = tuple(listed)
        index, code = divmod(self._stage(self._context, self._slots_at, self._count, id(converted)), staging.CODES)
        if code == staging.PUSHED_TWICE:
            raise self.dense[index][1].refusal("its gradient buffer is already pushed in this step: add up, then push")
        if code:
            raise self.dense[index][1].refusal(ports.NOT_FINITE)

    def pull(self, kind: int, outs: tuple[Any, ...], ids: Each, offsets: Each, pools: Each) -> Each:
        count = self._count
        if count and ids is not self.nothing:
            self._refuse_dense_ids(ids)
        if not self._sparse and not self._through_servers and not self._stage(self._slots_at, count, id(outs)):
            self._submit(self._context, self._requests_at, count, kind)
            return outs
        sizes, results = [], list(outs)
        for position, port in self._sparse:
            sizes.append(given := port.prepare(ids[position], offsets[position], pools[position]))
            if outs[position] is not None:
                port.check_out(outs[position], port.shape)
            self._requests[count], count = port.parcel.address, count + (given > 0)
        targets = self._aim(results) if self._count else ()
        if count:
            self._submit(self._context, self._requests_at, count, kind)
        for (position, port), given in zip(self._sparse, sizes, strict=True):
            results[position] = port.deliver(given, outs[position])
        for position, _ in self.dense:
            if results[position] is not targets[position]:
                results[position][...] = targets[position]
        return results

    def _aim(self, results: list[Any]) -> tuple[Floats, ...]:
        """Fills in the dense results that the caller gave no array for, and gives where the replies will land."""
        for position, port in self.dense:
            if results[position] is None:
                results[position] = np.empty(port.shape, np.float32)
            else:
                port.check_out(results[position], port.shape)
        targets = self._replies if self._through_servers else tuple(results)
        while code := self._stage(self._slots_at, self._count, id(targets)):
            position, port = self.dense[code // staging.CODES]
            targets = (*targets[:position], np.empty(port.shape, np.float32), *targets[position + 1 :])
        return targets

    @cached_property
    def _replies(self) -> tuple[Any, ...]:
        return tuple(port.reply if isinstance(port, DensePort) else None for port in self._ports)

    def _refuse_dense_ids(self, ids: Each) -> None:
        for position, port in self.dense:
            if ids[position] is not None:
                raise port.refusal("a dense table takes no ids; to ask for several tables, give a list of names")
