"""The global generators, from which dropout layers and loaders draw."""

import random
import sys
from importlib.machinery import PathFinder
from typing import Any

import numpy as np


def seed_globals(seed: int) -> None:
    """For each task of a pool, since they would otherwise carry one task's luck to the next."""
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    _AwaitingTorch.seed = seed
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    elif _AwaitingTorch not in sys.meta_path:
        sys.meta_path.insert(0, _AwaitingTorch)


class _AwaitingTorch:
    """For a function that imports torch only as it runs."""

    seed = 0

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> Any:
        spec: Any = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda torch: (execute(torch), torch.default_generator.manual_seed(cls.seed))
        return spec
