"""Optimizers are frozen settings. The table owns their state, and rules.py holds their arithmetic."""

from shmps.optimizers.schedules import Cosine, Exponential, Linear
from shmps.optimizers.settings import FTRL, OPTIMIZERS, SGD, Adagrad, Adam, LazyAdam, Momentum, Optimizer, Sum

__all__ = [
    "FTRL",
    "OPTIMIZERS",
    "SGD",
    "Adagrad",
    "Adam",
    "Cosine",
    "Exponential",
    "LazyAdam",
    "Linear",
    "Momentum",
    "Optimizer",
    "Sum",
]
