"""First values of weights. A value depends only on the seed, the table's name, the id and the column."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from xxhash import xxh3_64_intdigest

from shmps.errors import InputError
from shmps.kernels import Struct, helper, kernel, pointer
from shmps.kernels.primitives import local, shift_right

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_MIX_FIRST, _MIX_SECOND = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
_TWO_DEVIATIONS = math.erf(math.sqrt(2))


class Draw(Struct):
    """value = offset + scale * f(u), with u uniform over `spread` around zero, and f the identity or the probit."""

    seed: int
    gaussian: int
    spread: float
    offset: float
    scale: float


@dataclass(frozen=True)
class Initializer:
    """`seed=0` stands for the job's seed."""

    spelling: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (
                isinstance(value, Integral) if name == "seed" else isinstance(value, Real) and abs(float(value)) < 1e37
            ):
                raise InputError(f"{type(self).__name__}: {name} cannot be {value!r}")
        if self._shape()["scale"] < 0:
            raise InputError(f"{self} has a negative spread")

    def _shape(self) -> dict[str, float]:
        raise NotImplementedError

    def draw(self, table: str, job_seed: int) -> Draw:
        seed = xxh3_64_intdigest(table.encode(), seed=int(vars(self)["seed"] or job_seed) % 2**64)
        return Draw.new(seed=seed, **self._shape())


@dataclass(frozen=True)
class Uniform(Initializer):
    low: float = -1.0
    high: float = 1.0
    seed: int = 0
    spelling = "uniform_random"

    def _shape(self) -> dict[str, float]:
        return {"spread": 1, "offset": (self.low + self.high) / 2, "scale": self.high - self.low}


@dataclass(frozen=True)
class Gaussian(Initializer):
    mean: float = 0.0
    std: float = 1.0
    seed: int = 0
    spelling = "gaussian_random"

    def _shape(self) -> dict[str, float]:
        return {"gaussian": 1, "spread": 1, "offset": self.mean, "scale": self.std}


@dataclass(frozen=True)
class TruncatedGaussian(Gaussian):
    """Cut at two deviations."""

    spelling = "truncated_gaussian_random"

    def _shape(self) -> dict[str, float]:
        return super()._shape() | {"spread": _TWO_DEVIATIONS}


def parse(text: str) -> Initializer | float:
    name, *parts = (part.strip() for part in text.split("&"))
    kinds: dict[str, Any] = {kind.spelling: kind for kind in (Uniform, Gaussian, TruncatedGaussian)}
    try:
        numbers = [int(parts[0]), *map(float, parts[1:])] if name in kinds else list(map(float, parts))
    except (ValueError, IndexError):
        numbers = []
    if name == "fill_constant" and len(numbers) == 1:
        return numbers[0]
    if name in kinds and len(numbers) == 3:
        initializer: Initializer = kinds[name](*numbers[1:], seed=numbers[0])
        return initializer
    raise InputError(
        f"unknown initializer {text!r}: choose from fill_constant&value, uniform_random&seed&min&max, "
        "gaussian_random&seed&mean&std, truncated_gaussian_random&seed&mean&std"
    )


@helper
def _scramble(word: int) -> Any:
    """SplitMix64's finaliser. Stored runs rely on it, as new ids must start where they always would have."""
    word = (word ^ shift_right(word, 30)) * _MIX_FIRST
    word = (word ^ shift_right(word, 27)) * _MIX_SECOND
    return word ^ shift_right(word, 31)


@helper
def _probit(centred: float) -> float:
    """The normal quantile of 0.5 + centred, to seven digits (Wichura's algorithm AS 241)."""
    if abs(centred) <= 0.425:
        r = 0.180625 - centred * centred
        above = ((59.109374720 * r + 159.29113202) * r + 50.434271938) * r + 3.3871327179
        return centred * above / (((67.187563600 * r + 78.757757664) * r + 17.895169469) * r + 1)
    r = math.sqrt(-math.log(0.5 - abs(centred))) - 1.6
    above = ((0.17023821103 * r + 1.3067284816) * r + 2.7568153900) * r + 1.4234372777
    return math.copysign(above / ((0.12021132975 * r + 0.73700164250) * r + 1), centred)


@kernel
def draw_rows(draw_at: int, first_id: int, count: int, dim: int, stride: int, target: int) -> None:
    """Writes the first values of `count` consecutive ids, `stride` bytes apart."""
    draw = local(Draw.at(draw_at))
    for index in range(count):
        row, start = pointer(target + index * stride, np.float32), _scramble((first_id + index) ^ draw.seed)
        for column in range(dim):
            bits = _scramble(start + (column + 1) * _GOLDEN) >> 32
            centred = (bits + 0.5) * 2.0**-32 * draw.spread
            row[column] = draw.offset + draw.scale * (_probit(centred) if draw.gaussian else centred)
