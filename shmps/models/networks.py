"""What fm, deepfm and mlp add to the linear part. This is arithmetic on arrays, and knows nothing of tables."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from shmps.data.batch import Batch
from shmps.kernels import Kernel
from shmps.models.layers import Layers, slopes_of_inputs
from shmps.models.pairs import Pairs
from shmps.models.plan import NetworkPlan
from shmps.models.pooling import Pooling
from shmps.models.scratch import Floats, Scratch

EMBEDDINGS = "embeddings"
PAIRS = "pairs"
MOST_FIELDS = 128

Arrays = Mapping[str, Floats]
Backward = Callable[[Floats, Arrays], None]  # from the slopes of the scores, fills a gradient for each of the weights


class Network(Protocol):
    kernels: list[Kernel[Any, Any]]

    def first_weights(self, rng: "np.random.Generator") -> dict[str, Floats]:
        """Of the dense tables. With these and no embeddings, the network adds exactly nothing."""

    def forward(self, weights: Arrays, batch: Batch, scratch: Scratch, scores: Floats) -> Backward:
        """Adds to `scores`. `weights` has the dense tables, and the embeddings of the batch's ids."""


class FactorizationMachine:
    """With hidden layers it is DeepFM. A single output is the sum of the factors; classes learn a weight for each."""

    def __init__(self, plan: NetworkPlan, fields: int, outputs: int) -> None:
        self._outputs, self._ones = outputs, np.ones((plan.width, 1), np.float32)
        self._pairs = Pairs(plan.width, min(fields, MOST_FIELDS) if plan.hidden else 0)
        self._layers = Layers(self._pairs.inputs, plan.hidden, outputs) if plan.hidden else None
        self.kernels = [*self._pairs.kernels, *(Layers.kernels if plan.hidden else ())]

    def first_weights(self, rng: "np.random.Generator") -> dict[str, Floats]:
        weights = self._layers.first_weights(rng) if self._layers else {}
        if self._outputs > 1:
            weights[PAIRS] = rng.standard_normal((self._pairs.width, self._outputs), np.float32)
        return weights

    def forward(self, weights: Arrays, batch: Batch, scratch: Scratch, scores: Floats) -> Backward:
        pairs, inputs = self._pairs.forward(weights[EMBEDDINGS], batch, scratch)
        mixture = weights.get(PAIRS, self._ones)
        scores += pairs @ mixture
        if self._layers:
            values = self._layers.forward(weights, inputs, scratch)
            scores += values[-1]

        def backward(slopes: Floats, gradients: Arrays) -> None:
            if PAIRS in weights:
                np.matmul(pairs.T, slopes, out=gradients[PAIRS])
            of_inputs = self._layers.backward(weights, values, slopes, scratch, gradients) if self._layers else inputs
            of_pairs = slopes_of_inputs(slopes, mixture, pairs)
            self._pairs.backward(weights[EMBEDDINGS], of_pairs, of_inputs, batch, scratch, gradients[EMBEDDINGS])

        return backward


class Perceptron:
    """An id's embedding is its line of the first layer's matrix."""

    def __init__(self, plan: NetworkPlan, outputs: int) -> None:
        self._pooling, self._layers = Pooling(plan.width), Layers(0, plan.hidden, outputs)
        self.kernels = [*self._pooling.kernels, *Layers.kernels]

    def first_weights(self, rng: "np.random.Generator") -> dict[str, Floats]:
        return self._layers.first_weights(rng)

    def forward(self, weights: Arrays, batch: Batch, scratch: Scratch, scores: Floats) -> Backward:
        sums = scratch.array("sums", batch.rows, self._pooling.width)
        self._pooling.forward(weights[EMBEDDINGS], batch, scratch, sums)
        values = self._layers.forward(weights, sums, scratch)
        scores += values[-1]

        def backward(slopes: Floats, gradients: Arrays) -> None:
            of_sums = self._layers.backward(weights, values, slopes, scratch, gradients)
            self._pooling.backward(of_sums, batch, scratch, gradients[EMBEDDINGS])

        return backward
