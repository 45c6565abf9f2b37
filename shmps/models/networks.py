"""What fm, deepfm and mlp add to the linear part. This is arithmetic on arrays, and knows nothing of tables."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from shmps.data.batch import Batch
from shmps.kernels import Kernel
from shmps.models.fields import FieldLayer
from shmps.models.layers import FIRST, Layers, slopes_of_inputs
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
        self._pairs, self._fields = Pairs(plan.width), min(fields, MOST_FIELDS) if plan.hidden else 0
        self._layers = Layers(self._fields * plan.width, plan.hidden, outputs) if plan.hidden else None
        self._by_id = FieldLayer(plan.width, self._fields, plan.hidden[0]) if plan.hidden else None
        self.kernels = [*self._pairs.kernels, *((*Layers.kernels, *self._by_id.kernels) if self._by_id else ())]

    def first_weights(self, rng: "np.random.Generator") -> dict[str, Floats]:
        weights = self._layers.first_weights(rng) if self._layers else {}
        if self._outputs > 1:
            weights[PAIRS] = rng.standard_normal((self._pairs.width, self._outputs), np.float32)
        return weights

    def forward(self, weights: Arrays, batch: Batch, scratch: Scratch, scores: Floats) -> Backward:
        vectors, by_id = weights[EMBEDDINGS], self._by_id
        ids = by_id.arrange(vectors, batch, scratch) if by_id else None
        pairs, inputs = self._pairs.forward(vectors, batch, 0 if ids else self._fields, scratch)
        mixture = weights.get(PAIRS, self._ones)
        scores += pairs @ mixture
        if self._layers:
            rest = {name: array for name, array in weights.items() if not (ids and name == FIRST)}
            first = by_id.forward(ids, weights[FIRST], scratch) if by_id and ids else inputs
            values = self._layers.forward(rest, first, scratch)
            scores += values[-1]

        def backward(slopes: Floats, gradients: Arrays) -> None:
            if PAIRS in weights:
                np.matmul(pairs.T, slopes, out=gradients[PAIRS])
            of_first = self._layers.backward(rest, values, slopes, scratch, gradients) if self._layers else inputs
            if by_id and ids:
                of_ids = by_id.backward(ids, weights[FIRST], of_first, scratch, gradients[FIRST])
                of_ids.take(ids.places, 0, gradients[EMBEDDINGS], "clip")  # the default mode copies twice
            else:
                gradients[EMBEDDINGS].view(np.uint8).fill(0)
            of_pairs = slopes_of_inputs(slopes, mixture, pairs)
            self._pairs.backward(vectors, of_pairs, inputs if ids else of_first, batch, scratch, gradients[EMBEDDINGS])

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
