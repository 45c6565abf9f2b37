"""What is done to an update, and the weighted mean of updates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shmps.federated.model import Model
from shmps.kernels import F32, F64, I64, address, kernel, pointer

_BLOCK = 2048  # of the sum, which stays in the first cache while the rows pass


@kernel
def add_rows(total: F64, rows: I64, shares: F64, fresh: int) -> None:
    """Adds the float32 rows at these addresses, one after another. If `fresh`, to zeros."""
    for first in range(0, len(total), _BLOCK):
        part, count = pointer(address(total) + 8 * first, np.float64), min(_BLOCK, len(total) - first)
        for at in range(count if fresh else 0):
            part[at] = 0.0
        for index in range(len(rows)):
            row, share = pointer(rows[index] + 4 * first, np.float32), shares[index]
            for at in range(count):
                part[at] += share * row[at]


@kernel
def divide(out: F32, total: F64, by: float) -> None:
    for at in range(len(out)):
        out[at] = total[at] / by


KERNELS = (add_rows, divide)


class Mean:
    """sum(n w) / sum(n), in float64 and in the order of adding, however the rows are grouped."""

    def __init__(self, size: int) -> None:
        self._total, self._row, self._fresh = np.empty(size), np.empty(size, np.float32), True

    def clear(self) -> None:
        self._fresh = True

    def add(self, addresses: Sequence[int], examples: Sequence[float]) -> None:
        add_rows(self._total, np.array(addresses, np.int64), np.array(examples, np.float64), self._fresh)
        self._fresh = False

    def row(self, examples: float) -> Any:
        divide(self._row, self._total, examples)
        return self._row


def privatise(model: Model, row: Any, base: Mapping[str, Any], clip: float | None, noise: float, rng: Any) -> None:
    """Scales the change from `base` down to a norm of `clip`, then adds noise. Statistics and counters take no part."""
    views = model.views(row)
    changes = {each.name: views[each.name] - base[each.name] for each in model.tensors if not each.averaged}
    norm = sum(float(np.square(change, dtype=np.float64).sum()) for change in changes.values()) ** 0.5
    for name, change in changes.items():
        if clip and norm > clip:
            views[name][...] = base[name] + change * np.float32(clip / norm)
        if noise:
            views[name] += rng.standard_normal(views[name].shape, np.float32) * np.float32(noise)


def rebase(model: Model, row: Any, base: Mapping[str, Any], current: Mapping[str, Any], share: float) -> None:
    """Makes a stale update the current model plus a share of its change. Statistics are not changes, and stay."""
    for tensor, view in zip(model.tensors, model.views(row).values(), strict=True):
        if not tensor.averaged:
            view[...] = current[tensor.name] + (view - base[tensor.name]) * np.float32(share)
