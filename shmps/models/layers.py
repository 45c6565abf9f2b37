"""Dense layers with ReLU. NumPy's BLAS multiplies, and kernels do the rest of a layer in one pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shmps.kernels import F32, F32x2, Kernel, kernel
from shmps.models.scratch import Floats, Scratch

FIRST, OUTPUT = "layer-1", "output"


@kernel
def activate(units: F32x2, bias: F32) -> None:
    for row in range(len(units)):
        for unit in range(len(bias)):
            units[row, unit] = max(units[row, unit] + bias[unit], np.float32(0))


@kernel
def gate_slopes(slopes: F32x2, units: F32x2, bias_gradient: F32) -> None:
    """Takes slopes back through `activate`."""
    for unit in range(len(bias_gradient)):
        bias_gradient[unit] = 0
    for row in range(len(units)):
        for unit in range(len(bias_gradient)):
            slope = slopes[row, unit] * np.float32(units[row, unit] > 0)
            slopes[row, unit] = slope
            bias_gradient[unit] += slope


def slopes_of_inputs(slopes: Floats, matrix: Floats, out: Floats) -> Floats:
    """For a single output `matmul` does without BLAS, and for more `dot` first clears `out`."""
    return np.dot(slopes, matrix.T, out=out) if matrix.shape[1] == 1 else np.matmul(slopes, matrix.T, out=out)


class Layers:
    """Where `weights` lack the FIRST matrix, the caller has made that layer's product. With no `inputs` it has none."""

    kernels: Sequence[Kernel[Any, Any]] = (activate, gate_slopes)

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int) -> None:
        self._widths, self._outputs = (inputs, *hidden), outputs
        self._names = [(f"layer-{number}", f"bias-{number}") for number in range(1, len(hidden) + 1)]

    def first_weights(self, rng: "np.random.Generator") -> dict[str, Floats]:
        """The biases start at zero, so that inputs of zero add nothing to a score."""
        weights = {}
        for (layer, bias), inputs, units in zip(self._names, self._widths, self._widths[1:], strict=False):
            if inputs:
                weights[layer] = rng.standard_normal((inputs, units), np.float32) * (2 / inputs) ** 0.5
            weights[bias] = np.zeros(units, np.float32)
        last = self._widths[-1]
        return weights | {OUTPUT: rng.standard_normal((last, self._outputs), np.float32) / last**0.5}

    def forward(self, weights: Mapping[str, Floats], inputs: Floats, scratch: Scratch) -> list[Floats]:
        """The inputs, each layer's units, and the outputs."""
        values = [inputs]
        for (layer, bias), width in zip(self._names, self._widths[1:], strict=True):
            units = values[-1]
            if layer in weights:
                units = np.matmul(units, weights[layer], out=scratch.array(layer, len(inputs), width))
            activate(units, weights[bias])
            values.append(units)
        return [*values, values[-1] @ weights[OUTPUT]]

    def backward(
        self,
        weights: Mapping[str, Floats],
        values: list[Floats],
        slopes: Floats,
        scratch: Scratch,
        gradients: Mapping[str, Floats],
    ) -> Floats:
        """Fills `gradients`, and gives the slopes of the inputs."""

        def through(name: str, inputs: Floats, slopes: Floats) -> Floats:
            np.matmul(inputs.T, slopes, out=gradients[name])
            return slopes_of_inputs(slopes, weights[name], scratch.array(f"into {name}", *inputs.shape))

        slopes = through(OUTPUT, values[-2], slopes)
        for number, (layer, bias) in reversed(list(enumerate(self._names))):
            gate_slopes(slopes, values[number + 1], gradients[bias])
            if layer in weights:
                slopes = through(layer, values[number], slopes)
        return slopes
