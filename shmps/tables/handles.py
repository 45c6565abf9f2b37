"""Ties live tables to their optimizers and kernels, so that this process can serve requests on them."""

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from shmps.errors import InputError
from shmps.initializers import Initializer, draw_rows
from shmps.kernels import Kernel
from shmps.optimizers import SGD, Momentum, Optimizer, Sum
from shmps.optimizers.rules import GRADIENT_LIMIT, LANES, Hyper, measure, update
from shmps.structs import address_of
from shmps.tables import index, rows
from shmps.tables.apply import apply_dense, apply_sparse, read_sparse
from shmps.tables.image import Image, first_values
from shmps.tables.keyed import KeyedStorage
from shmps.tables.records import Scratch
from shmps.tables.specs import Sparse, TableSpec

AnyKernel = Kernel[Any, Any]


def _entries(spec: TableSpec) -> dict[str, AnyKernel]:
    """The kernels that a `Table` record points to, by field."""
    form = spec.form
    tail = form.dim % LANES if form.rowwise or form.kind != "dense" else 0
    states = 0 if form.rowwise else len(form.state)
    entries: dict[str, AnyKernel] = {
        "update": update.specialize(rule=spec.optimizer.rule, STATES=states, ROWWISE=form.rowwise, TAIL=tail),
        "apply": apply_dense if form.kind == "dense" else apply_sparse,
    }
    if form.kind != "dense":
        entries |= {"locate": index.locate, "read": read_sparse, "gather": rows.gather.specialize(TAIL=tail)}
    if spec.optimizer.clip_norm:
        entries["measure"] = measure.specialize(TAIL=tail)
    return entries


def kernels_for(spec: TableSpec) -> list[AnyKernel]:
    """What a table needs in an ordinary job. The rest is compiled when it is first called."""
    kernels = list(_entries(spec).values())
    if isinstance(spec, Sparse):
        kernels += [rows.merge_ids, rows.scatter.specialize(TAIL=spec.dim % LANES), rows.same_ids, rows.start_of]
        if spec.rows is None:
            state_gather = rows.gather.specialize(TAIL=spec.form.state_dim % LANES)  # for checkpoints
            kernels += [index.insert, index.renumber, index.read_words, state_gather]
    return [*kernels, draw_rows] if isinstance(spec.init, Initializer) else kernels


class Handles:
    """For one thread. A kernel cannot go on after an error in a callback, so `fail` must end the process."""

    def __init__(
        self, image: Image, specs: Mapping[str, TableSpec], seed: int, fail: Callable[[BaseException], NoReturn]
    ) -> None:
        self.image, self._fail = image, fail
        self._hypers: dict[Any, Hyper] = {}
        self._kept: list[Any] = []
        self._scratch = self.new_scratch()
        for name, spec in specs.items():
            self._connect(name, spec, seed)
        self.addresses = np.array([storage.address for storage in image.tables.values()], np.int64)

    def new_scratch(self) -> Scratch:
        return Scratch.new(refused=self._callback(_out_of_memory, 1))

    def _connect(self, name: str, spec: TableSpec, seed: int) -> None:
        storage = self.image.tables[name]
        table = storage.table
        for field, kernel in _entries(spec).items():
            setattr(table, field, kernel.entry)
        table.averages, table.every_row = spec.averages, spec.optimizer.moves_every_row
        table.hyper, table.scratch = address_of(self._hyper(spec.optimizer)), address_of(self._scratch)
        if isinstance(storage, KeyedStorage) and isinstance(spec, Sparse):
            self.let_grow(name, spec, seed)
        elif isinstance(spec, Sparse):
            self._kept.append(nothing := np.zeros(table.stride // 4 + table.dim, np.float32))
            table.template = nothing.ctypes.data

    def let_grow(self, name: str, spec: TableSpec, seed: int, with_state: bool = True) -> None:
        """All that a keyed table needs for this process to create rows in it."""
        if isinstance(storage := self.image.tables[name], KeyedStorage) and isinstance(spec, Sparse):
            init, state = first_values(name, spec, seed)
            storage.set_first_values(init, state if with_state else {})
            table = storage.table
            table.admit, table.cap, table.grow = spec.admit, spec.most_ids or 0, self._callback(storage.grow, 2)

    def _hyper(self, optimizer: Optimizer) -> Hyper:
        """Tables with the same optimizer share its numbers, which are then worked out once for a step."""
        key = (repr(optimizer), id(optimizer.rate) if callable(optimizer.rate) else 0)
        if key not in self._hypers:
            unbounded = math.inf if isinstance(optimizer, Sum | SGD | Momentum) else GRADIENT_LIMIT
            numbers = {
                "decoupled_decay" if optimizer.decoupled else "decay": optimizer.weight_decay,
                "limit": optimizer.clip_value or unbounded,
                "clip_norm": optimizer.clip_norm or 0,
                "joint": bool(optimizer.clip_norm and optimizer.joint_norm),
            }
            hyper = self._hypers[key] = Hyper.new(**numbers | optimizer.constants())
            if callable(rate := optimizer.rate):
                hyper.schedule = self._callback(lambda t: setattr(hyper, "base_lr", checked_rate(rate(t))), 1)
            else:
                hyper.base_lr = rate
        return self._hypers[key]

    def _callback(self, function: Callable[..., None], arguments: int) -> int:
        def guarded(*values: int) -> None:
            try:
                function(*values)
            except BaseException as error:
                self._fail(error)

        self._kept.append(ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(guarded))
        return ctypes.cast(self._kept[-1], ctypes.c_void_p).value or 0


def raise_now(error: BaseException) -> NoReturn:
    """A `fail` for tables that no child of a job holds."""
    raise error


def _out_of_memory(size: int) -> NoReturn:
    raise MemoryError(f"out of memory: {size:,} bytes are needed to serve a request; use smaller batches")


def as_number(value: Any) -> float:
    """NaN for what is not one real number, such as text or an array."""
    try:
        return float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def checked_rate(lr: Any) -> float:
    if not 0 <= as_number(lr) < 1e37:
        raise InputError(f"a learning rate must be a finite number and not negative, not {lr!r}")
    return float(lr)
