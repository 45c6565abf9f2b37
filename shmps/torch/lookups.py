"""Rows of a sparse table in autograd. Their gradients wait here until the step, however many lookups it has."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch

from shmps.errors import InputError
from shmps.snapshots.snapshot import Snapshot

if TYPE_CHECKING:
    from shmps.runtime.worker import Worker


class Lookup(NamedTuple):
    ids: Any
    offsets: Any = None  # with the end of the last bag
    pool: str | None = None
    learns: Any = None  # which of the ids take a gradient, if not all


class Source(Protocol):
    def rows(self, ids: Any, training: bool, skipped: int | None = None) -> torch.Tensor: ...
    def bags(self, ids: Any, offsets: Any, pool: str, training: bool) -> torch.Tensor | None: ...


class SavedRows:
    """A table of a loaded run. It takes no gradient."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self.snapshot, self.name = snapshot, name

    def rows(self, ids: Any, training: bool, skipped: int | None = None) -> torch.Tensor:
        return torch.from_numpy(self.snapshot.lookup(self.name, ids))

    def bags(self, ids: Any, offsets: Any, pool: str, training: bool) -> None:
        return None


class _Read(torch.autograd.Function):
    """The weight is an input only so that autograd comes here."""

    @staticmethod
    def forward(context: Any, weight: torch.Tensor, table: "LiveRows", lookup: Lookup, rows: Any) -> torch.Tensor:
        context.table, context.lookup = table, lookup
        return torch.from_numpy(rows)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        context.table.keep(context.lookup, gradient.detach().numpy().copy())  # a parameter may adopt its memory
        return None, None, None, None


class LiveRows:
    """While gradients wait, the weight has an empty one. `zero_grad` removes or zeroes that, and so discards them."""

    def __init__(self, worker: "Worker", name: str, weight: torch.Tensor, keyed: bool) -> None:
        self._worker, self._name, self._weight, self._keyed = worker, name, weight, keyed
        self._waiting: list[tuple[Lookup, Any]] = []

    def __reduce__(self) -> Any:
        raise InputError(f"{self._name!r} lives in the job, and cannot be copied: load a new model from the result")

    def rows(self, ids: Any, training: bool, skipped: int | None = None) -> torch.Tensor:
        """The id `skipped` takes no gradient. Nor does an unknown one outside training: it would get a row."""
        rows = (self._worker.pull if training else self._worker.lookup)(self._name, ids)
        if not (torch.is_grad_enabled() and self._weight.requires_grad):
            return torch.from_numpy(rows)
        learns = rows.any(-1) if self._keyed and not training else None if skipped is None else ids != skipped
        return self._tracked(Lookup(ids.copy(), learns=learns), rows)

    def bags(self, ids: Any, offsets: Any, pool: Any, training: bool) -> torch.Tensor | None:
        """None if the caller must pool the rows itself."""
        tracked = torch.is_grad_enabled() and self._weight.requires_grad
        if tracked and self._keyed and not training:
            return None
        rows = (self._worker.pull if training else self._worker.lookup)(self._name, ids, offsets=offsets, pool=pool)
        return self._tracked(Lookup(ids.copy(), offsets, pool), rows) if tracked else torch.from_numpy(rows)

    def _tracked(self, lookup: Lookup, rows: Any) -> torch.Tensor:
        tracked: torch.Tensor = _Read.apply(self._weight, self, lookup, rows)  # type: ignore[no-untyped-call]
        return tracked

    def keep(self, lookup: Lookup, gradient: Any) -> None:
        if self._weight.grad is None:
            self._waiting.clear()
            layout = torch.strided if self._keyed else torch.sparse_coo
            self._weight.grad = torch.zeros(self._weight.shape, layout=layout)
            vars(self._weight.grad)["zero_"] = self._zero
        if lookup.learns is not None:
            lookup, gradient = Lookup(lookup.ids[lookup.learns]), gradient[lookup.learns]
        self._waiting.append((lookup, gradient))

    def _zero(self) -> torch.Tensor:
        assert self._weight.grad is not None
        self._waiting.clear()
        return torch.Tensor.zero_(self._weight.grad)

    def take(self) -> tuple[Lookup, Any] | None:
        """All of the step's gradients as one push."""
        waiting, own, self._waiting, self._weight.grad = self._waiting, self._weight.grad, [], None
        if own is None:
            return None
        if not own.is_sparse and len(own):  # the weight was also used as a whole
            waiting.append((Lookup(np.arange(len(own))), own.detach().numpy()))
        elif own.is_sparse and own._nnz():
            waiting.append((Lookup(own._indices()[0].numpy()), own._values().detach().numpy()))
        if len(waiting) <= 1:
            return waiting[0] if waiting else None
        ids = np.concatenate([lookup.ids.ravel() for lookup, _ in waiting])
        if not any(lookup.pool for lookup, _ in waiting):
            return Lookup(ids), np.concatenate([gradient.reshape(-1, own.shape[1]) for _, gradient in waiting])
        sizes, gradients = zip(*(_as_sums(lookup, gradient) for lookup, gradient in waiting), strict=True)
        return Lookup(ids, np.cumsum(np.concatenate([[0], *sizes])), "sum"), np.concatenate(gradients)


def _as_sums(lookup: Lookup, gradient: Any) -> tuple[Any, Any]:
    """The size of each bag, and the gradient of its sum."""
    if lookup.pool is None:
        return np.ones(lookup.ids.size, np.int64), gradient.reshape(-1, gradient.shape[-1])
    sizes = np.diff(lookup.offsets)
    return sizes, gradient if lookup.pool == "sum" else gradient / np.maximum(sizes, 1)[:, None].astype(np.float32)
