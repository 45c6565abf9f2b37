"""What the training loop and prediction need from a model, and the models by name."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

import shmps
from shmps.data.batch import Batch
from shmps.data.schema import Schema
from shmps.kernels import Kernel
from shmps.models.linear import LinearModel
from shmps.models.objective import Objective
from shmps.models.plan import Plan

Lookup = Callable[[str, NDArray[np.uint64]], NDArray[np.float32]]  # a worker's or a snapshot's


class Model(Protocol):
    """A model holds no weights, only scratch arrays. It is pickled to each worker."""

    kernels: ClassVar[Sequence[Kernel[Any, Any]]]
    objective: Objective

    def __init__(self, schema: Schema, plan: Plan) -> None: ...

    @staticmethod
    def likely_tables() -> "dict[str, shmps.Dense | shmps.Sparse]":
        """Before the data is read, to tell which kernels to compile."""

    def tables(self) -> "dict[str, shmps.Dense | shmps.Sparse]": ...

    def set_pace(self, worker: "shmps.Worker", pace: float) -> None:
        """Set each table's learning rate to this multiple of the planned one."""

    def learn(self, worker: "shmps.Worker", batch: Batch) -> float:
        """Pull, and push the gradient summed over the rows. Gives the sum of their losses. The loop steps."""

    def score(self, lookup: Lookup, batch: Batch) -> NDArray[np.float32]:
        """Each row's score. Changes nothing, and may run in several threads at once."""


MODELS: dict[str, type[Model]] = {"lr": LinearModel}
