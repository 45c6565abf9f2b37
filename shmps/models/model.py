"""A built-in model: the linear part and perhaps a network, on the job's tables."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shmps
from shmps.data.batch import Batch
from shmps.data.schema import Schema
from shmps.errors import InputError
from shmps.kernels import Kernel
from shmps.models.curves import Curves
from shmps.models.divergence import Watch, divergence
from shmps.models.linear import BIAS_ID, WEIGHTS, Linear
from shmps.models.networks import EMBEDDINGS, Arrays, Backward, FactorizationMachine, Network, Perceptron
from shmps.models.objective import Objective, scores_to_slopes
from shmps.models.plan import Plan
from shmps.models.scratch import Floats, Scratch
from shmps.tables.records import INDEX_BYTES_PER_ID

_SAMPLED_ROWS = 2048

Ids = NDArray[np.uint64]
Lookup = Callable[[str, Ids | None], Floats]  # a worker's or a snapshot's; no ids for a dense table


def likely_needs() -> "tuple[dict[str, shmps.Sparse], list[Kernel[Any, Any]]]":
    """The tables and kernels of most runs, so that they can be compiled before the data is read."""
    return {WEIGHTS: shmps.Sparse(1, optimizer=shmps.Adagrad())}, [scores_to_slopes, *Linear(1).kernels]


class Model:
    """It holds no weights, only scratch arrays, and is pickled to each worker."""

    def __init__(self, name: str, schema: Schema, plan: Plan) -> None:
        self.objective, self.plan = Objective.of(schema.label, plan.mean_weight), plan
        outputs = self.objective.outputs
        self.linear = Linear(outputs)
        self.network: Network | None = None
        self.kernels: list[Kernel[Any, Any]] = [self.objective.kernel, *self.linear.kernels]
        self._dims = {WEIGHTS: outputs}
        if plan.network:
            if name == "mlp":
                self.network = Perceptron(plan.network, outputs)
            else:
                self.network = FactorizationMachine(plan.network, schema.fields, outputs)
            self.kernels += self.network.kernels
            self._dims[EMBEDDINGS] = plan.network.width
        self.dense_names = list(self.first_dense_weights())
        self._scratch, self._watch = Scratch(), Watch(self.objective, plan)

    def first_dense_weights(self) -> dict[str, Floats]:
        if not (self.network and self.plan.network):
            return {}
        return self.network.first_weights(np.random.default_rng(self.plan.network.seed))

    def keyed_tables(self) -> "dict[str, shmps.Sparse]":
        """Under a cap on their size, each has room for the same number of ids."""
        plan, network = self.plan, self.plan.network
        specs: dict[str, dict[str, Any]] = {WEIGHTS: {"init": 0.0, "optimizer": plan.make_optimizer()}}
        if network:
            init = shmps.Uniform(-network.spread, network.spread)
            specs[EMBEDDINGS] = {"init": init, "optimizer": network.make_optimizer(plan.optimizer)}
        if plan.max_size:
            forms = {name: shmps.Sparse(self._dims[name], **spec).form for name, spec in specs.items()}
            sizes = {name: form.row_bytes + INDEX_BYTES_PER_ID for name, form in forms.items()}
            ids = max(int(plan.max_size * 1e6) // sum(sizes.values()), 1)
            specs = {name: spec | {"max_bytes": ids * sizes[name]} for name, spec in specs.items()}
        return {
            name: shmps.Sparse(self._dims[name], reduce="sum", admit=plan.admit, **spec) for name, spec in specs.items()
        }

    def tables(self) -> "dict[str, shmps.Dense | shmps.Sparse]":
        optimizer = shmps.Adam(self.plan.network.layer_rate if self.plan.network else 0)
        dense = {
            name: shmps.Dense(first.shape, init=first, optimizer=optimizer, reduce="sum")
            for name, first in self.first_dense_weights().items()
        }
        return {**self.keyed_tables(), **dense}

    def set_pace(self, worker: "shmps.Worker", pace: float) -> None:
        """Set each table's learning rate to this multiple of the planned one."""
        # FTRL derives each weight from the rate, so a new rate would rescale all that it has learned.
        if self.plan.optimizer != "ftrl":
            worker.set_lr(WEIGHTS, self.plan.learning_rate * pace)
        if network := self.plan.network:
            worker.set_lr(EMBEDDINGS, network.rate * pace)
            for name in self.dense_names:
                worker.set_lr(name, network.layer_rate * pace)

    def learn(
        self, worker: "shmps.Worker", batch: Batch, linear_only: bool = False, curves: Curves | None = None
    ) -> float:
        """Pull, and push the gradient summed over the rows. Gives the sum of their losses. The loop steps."""
        scratch, ids = self._scratch, self._ids(batch, linear_only)
        shapes = {name: (len(some), self._dims[name]) for name, some in ids.items()}
        weights = {name: scratch.array(name, *shape) for name, shape in shapes.items()}
        gradients = {name: scratch.array(f"gradient of {name}", *shape) for name, shape in shapes.items()}
        worker.pull(ids, out=weights)
        for name in () if linear_only else self.dense_names:
            weights[name], gradients[name] = worker.weights(name), worker.gradient(name)
        scores, backward = self.forward(weights, batch, scratch)
        if curves:
            curves.add(scores, batch, _SAMPLED_ROWS)
        loss = self.objective.differentiate(scores, batch.labels, batch.weights)
        self._watch.check(loss, batch)
        backward(scores, gradients)
        try:
            worker.push(gradients, ids=ids)
        except InputError as refusal:  # the shapes are right, so the gradient has overflowed
            raise divergence(self.plan, "a gradient overflowed") from refusal
        return loss

    def score(self, lookup: Lookup, batch: Batch, linear_only: bool = False) -> Floats:
        """A line of scores for each row. Changes nothing, and may run in several threads at once."""
        wanted = self._ids(batch, linear_only) | dict.fromkeys(() if linear_only else self.dense_names)
        return self.forward({name: lookup(name, ids) for name, ids in wanted.items()}, batch, Scratch())[0]

    def forward(self, weights: Arrays, batch: Batch, scratch: Scratch) -> tuple[Floats, Backward]:
        """The scores, and a function from their slopes to the gradients."""
        scores = scratch.array("scores", batch.rows, self.objective.outputs)
        self.linear.forward(weights[WEIGHTS], batch, scratch, scores)
        network = self.network if EMBEDDINGS in weights else None
        through_network = network.forward(weights, batch, scratch, scores) if network else None

        def backward(slopes: Floats, gradients: Arrays) -> None:
            self.linear.backward(slopes, batch, scratch, gradients[WEIGHTS])
            if through_network:
                through_network(slopes, gradients)

        return scores, backward

    def _ids(self, batch: Batch, linear_only: bool) -> dict[str, Ids]:
        ids = {WEIGHTS: np.concatenate((batch.ids, BIAS_ID))}
        return ids if linear_only or not self.network else ids | {EMBEDDINGS: batch.ids}
