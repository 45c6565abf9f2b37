"""Learning rates that change. A schedule is any pure function of t, the table's update count from 1."""

import math
from dataclasses import dataclass
from numbers import Real

from shmps.errors import InputError


@dataclass(frozen=True)
class _Schedule:
    lr: float
    steps: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or not (name == "steps") <= float(value) < math.inf:
                raise InputError(f"{type(self).__name__}: {name} cannot be {value!r}")


@dataclass(frozen=True)
class Linear(_Schedule):
    """Rises to `lr` over `warmup` updates, then falls in a line to `end` over `steps` more, and stays there."""

    end: float = 0.0
    warmup: int = 0

    def __call__(self, t: int) -> float:
        if t <= self.warmup:
            return self.lr * t / self.warmup
        return self.end + (self.lr - self.end) * self._left(min((t - 1 - self.warmup) / self.steps, 1))

    def _left(self, progress: float) -> float:
        return 1 - progress


@dataclass(frozen=True)
class Cosine(Linear):
    """As `Linear`, along half a cosine."""

    def _left(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Exponential(_Schedule):
    """Multiplies `lr` by `factor` after every `steps` updates."""

    factor: float = 0.1

    def __call__(self, t: int) -> float:
        return self.lr * self.factor ** ((t - 1) // self.steps)


SCHEDULES = {kind.__name__: kind for kind in (Linear, Cosine, Exponential)}
