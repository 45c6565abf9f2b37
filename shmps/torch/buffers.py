"""Buffers, such as BatchNorm's statistics. Each worker changes its own, and a step averages the changes."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shmps.torch.parts import Part

if TYPE_CHECKING:
    from shmps.runtime.worker import Worker


def write(tensor: torch.Tensor, values: Any) -> None:
    """An integer's table holds a mean, which is rounded."""
    if tensor.dtype == torch.float32:
        tensor.detach().numpy()[...] = values
    else:
        tensor.detach().copy_(torch.tensor(values if tensor.is_floating_point() else np.rint(values)))


class Buffers:
    def __init__(self, worker: "Worker", parts: list[Part], sync: bool) -> None:
        self._parts = [(part.name, *part.owners[0], worker.weights(part.name)) for part in parts]
        # Async changes add up. Statistics from the same old value would then overshoot, but counts would not.
        self._shares = [1 if sync or not part.tensor.is_floating_point() else 1 / worker.count for part in parts]
        self._given = [np.empty(part.tensor.shape, np.float32) for part in parts]
        self.refresh()

    def add_changes(self, pushes: dict[str, Any]) -> None:
        for (name, module, attribute, _), given, share in zip(self._parts, self._given, self._shares, strict=True):
            tensor = getattr(module, attribute)  # which a module may have replaced
            own = tensor.detach().float().numpy()
            if (own != (given if tensor.is_floating_point() else np.rint(given))).any():
                pushes[name] = np.asarray((own - given) * np.float32(share))

    def refresh(self) -> None:
        for (_, module, attribute, shared), given in zip(self._parts, self._given, strict=True):
            given[...] = shared
            write(getattr(module, attribute), given)
