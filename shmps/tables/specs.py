"""The tables that users declare."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from shmps import initializers
from shmps.errors import InputError
from shmps.initializers import Initializer
from shmps.optimizers import OPTIMIZERS, Optimizer, Sum
from shmps.tables.records import INDEX_BYTES_PER_ID, MOST_SIGHTINGS

MOST_DIM = 1 << 20
MOST_EXACT_INTEGER = 1 << 24  # float32 holds every one up to this


class Form(NamedTuple):
    """All that decides how a table is stored."""

    kind: Literal["dense", "fixed", "keyed"]
    shape: tuple[int, ...]  # of the weights; a keyed table has 0 rows here
    state: tuple[str, ...] = ()
    rowwise: bool = False

    @property
    def dim(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def state_dim(self) -> int:
        return 1 if self.rowwise else self.dim

    @property
    def row_bytes(self) -> int:
        return 4 * (self.dim + len(self.state) * self.state_dim)

    def weights_only(self) -> "Form":
        return Form(self.kind, self.shape)


def _whole(what: str, value: Any, least: int, most: int = 2**62) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        limit = f" to {most:,}" if most < 2**62 else ""
        raise InputError(f"{what} must be a whole number from {least}{limit}, not {value!r}")
    return operator.index(value)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSpec:
    init: Any = 0.0
    """A number, an array, an initializer or its string."""
    optimizer: Optimizer = Sum()  # noqa: RUF009 (frozen)
    reduce: Literal["mean", "sum"] | None = None
    """How sync mode combines the workers' gradients. By default "sum" for `Sum`, and else "mean"."""
    role: str | None = field(default=None, repr=False)
    """For shmps.torch: "trained" or "kept", if it stands for a tensor of a module."""

    @property
    def form(self) -> Form:
        raise NotImplementedError

    @property
    def averages(self) -> bool:
        return self.reduce == "mean" or (self.reduce is None and not isinstance(self.optimizer, Sum))

    def _check(self, init_shape: tuple[int, ...]) -> None:
        if not isinstance(self.optimizer, Optimizer):
            choices = ", ".join(f"shmps.{name}()" for name in OPTIMIZERS)
            raise InputError(f"unknown optimizer {self.optimizer!r}: choose from {choices}")
        if self.reduce not in ("mean", "sum", None):
            raise InputError(f"reduce must be 'mean' or 'sum', not {self.reduce!r}")
        init = initializers.parse(self.init) if isinstance(self.init, str) else self.init
        if not isinstance(init, Initializer):
            try:
                init = as_float32(init)
                np.broadcast_to(init, init_shape)
            except (TypeError, ValueError):
                found = f"shape {init.shape}" if isinstance(init, np.ndarray) else repr(init)
                raise InputError(
                    f"init must be a number, an initializer or fit shape {init_shape}, not {found}"
                ) from None
            if not np.isfinite(init).all():
                raise InputError("init holds a value that is not finite in float32")
        object.__setattr__(self, "init", init)

    def _form(self, kind: Any, shape: tuple[int, ...]) -> Form:
        rowwise = getattr(self.optimizer, "rowwise", False) and math.prod(shape[1:]) > 1
        return Form(kind, shape, tuple(self.optimizer.state), bool(rowwise))


def as_float32(values: Any) -> Any:
    """Refuses text and complex numbers, which NumPy would convert."""
    array = np.asarray(values)
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C", casting="same_kind", copy=False)


@dataclass(frozen=True, eq=False)
class Dense(TableSpec):
    """A float32 array that is pulled and pushed whole."""

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        axes = self.shape if isinstance(self.shape, tuple | list) else [self.shape]
        object.__setattr__(self, "shape", tuple(_whole("each axis of a dense table", axis, 0) for axis in axes))
        self._check(self.form.shape if isinstance(self.optimizer, Optimizer) else ())

    @property
    def form(self) -> Form:
        assert isinstance(self.shape, tuple)
        return self._form("dense", self.shape)


@dataclass(frozen=True, eq=False)
class Sparse(TableSpec):
    """Rows of `dim` floats, by id: 0 to `rows` - 1, or with `rows=None` any 64-bit id, and the table grows."""

    dim: int
    rows: int | None = None
    _: KW_ONLY
    admit: int = 0
    """An id reads as zeros and ignores pushes until it has been in this many pushes."""
    max_bytes: int | None = None
    """Once the table has this size, new ids read as zeros and ignore pushes, until `shrink` makes room."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", _whole("dim", self.dim, 1, MOST_DIM))
        object.__setattr__(self, "admit", _whole("admit", self.admit, 0, MOST_SIGHTINGS))
        if self.rows is not None:
            object.__setattr__(self, "rows", _whole("rows", self.rows, 1))
            if self.admit or self.max_bytes is not None:
                raise InputError("admit and max_bytes are for keyed tables, which have rows=None")
        self._check((self.dim,) if self.rows is None else (self.rows, self.dim))
        if self.max_bytes is not None:
            _whole("max_bytes", self.max_bytes, self.form.row_bytes + INDEX_BYTES_PER_ID)

    @property
    def form(self) -> Form:
        return self._form("keyed" if self.rows is None else "fixed", (self.rows or 0, self.dim))

    @property
    def most_ids(self) -> int | None:
        """How many ids, admitted or still being counted, fit in `max_bytes`."""
        return self.max_bytes and int(self.max_bytes) // (self.form.row_bytes + INDEX_BYTES_PER_ID)


def check_tables(tables: Any) -> dict[str, TableSpec]:
    if not isinstance(tables, Mapping):
        raise InputError(f"tables must be a dict from names to Dense or Sparse, not {type(tables).__name__}")
    for name, spec in tables.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"a table's name must be text, not {name!r}")
        if not isinstance(spec, Dense | Sparse):
            raise InputError(f"table {name!r} must be a shmps.Dense or shmps.Sparse, not {type(spec).__name__}")
    return dict(tables)
