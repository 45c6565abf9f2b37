"""A shared-memory parameter server for one multi-core host.

Names are imported on first use, so that the command line and the scheduler start without NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shmps.checkpoints.reading import attach, load
    from shmps.config import train
    from shmps.errors import (
        InputError,
        JobFailedError,
        JobStoppedError,
        ProcessDiedError,
        RunFolderError,
        SharedMemoryError,
        ShmpsError,
    )
    from shmps.estimators import Classifier as Classifier
    from shmps.estimators import Regressor as Regressor
    from shmps.evolution.ask_tell import Evolution
    from shmps.evolution.environment import Environment
    from shmps.evolution.job import evolve
    from shmps.federated.client import Client
    from shmps.federated.job import federate
    from shmps.federated.partitions import dirichlet_partition, iid_partition
    from shmps.initializers import Gaussian, TruncatedGaussian, Uniform
    from shmps.launching import launch, start
    from shmps.optimizers import FTRL, SGD, Adagrad, Adam, Cosine, Exponential, LazyAdam, Linear, Momentum, Sum
    from shmps.runtime.job import Job
    from shmps.runtime.result import Result
    from shmps.runtime.worker import Worker
    from shmps.snapshots.snapshot import Snapshot
    from shmps.tables.specs import Dense, Sparse

_MODULES = {
    "checkpoints.reading": "attach load",
    "config": "train",
    "errors": "InputError JobFailedError JobStoppedError ProcessDiedError RunFolderError SharedMemoryError ShmpsError",
    "estimators": "Classifier Regressor",  # not in __all__, since they need scikit-learn
    "evolution.ask_tell": "Evolution",
    "evolution.environment": "Environment",
    "evolution.job": "evolve",
    "federated.client": "Client",
    "federated.job": "federate",
    "federated.partitions": "dirichlet_partition iid_partition",
    "initializers": "Gaussian TruncatedGaussian Uniform",
    "optimizers": "FTRL SGD Adagrad Adam Cosine Exponential LazyAdam Linear Momentum Sum",
    "launching": "launch start",
    "runtime.job": "Job",
    "runtime.result": "Result",
    "runtime.worker": "Worker",
    "snapshots.snapshot": "Snapshot",
    "tables.specs": "Dense Sparse",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "Client",
    "Cosine",
    "Dense",
    "Environment",
    "Evolution",
    "Exponential",
    "Gaussian",
    "InputError",
    "Job",
    "JobFailedError",
    "JobStoppedError",
    "LazyAdam",
    "Linear",
    "Momentum",
    "ProcessDiedError",
    "Result",
    "RunFolderError",
    "SharedMemoryError",
    "ShmpsError",
    "Snapshot",
    "Sparse",
    "Sum",
    "TruncatedGaussian",
    "Uniform",
    "Worker",
    "attach",
    "dirichlet_partition",
    "evolve",
    "federate",
    "iid_partition",
    "launch",
    "load",
    "start",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "torch":
        return importlib.import_module("shmps.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'shmps' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"shmps.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
