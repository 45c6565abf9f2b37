"""The optimizers that users name. In the equations w is a weight, g its gradient, and t the update count from 1."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar

from shmps.errors import InputError
from shmps.optimizers import rules
from shmps.optimizers.schedules import SCHEDULES

Rate = float | Callable[[int], float]

_BELOW_ONE = math.nextafter(1, 0)
_RANGES = {
    "momentum": (0, _BELOW_ONE),
    "betas": (0, _BELOW_ONE),
    "eps": (1e-37, 1e37),
    "lr_power": (-1, 0),
    "clip_value": (1e-37, 1e37),
    "clip_norm": (1e-37, 1e37),
}


@dataclass(frozen=True)
class Optimizer:
    """What every optimizer takes.

    `weight_decay` adds weight_decay * w to g or, if `decoupled`, first multiplies w by 1 - lr * weight_decay.
    `clip_norm` scales a table's whole gradient down to that L2 norm, and `clip_value` then bounds each element.
    With `joint_norm`, the norm is of the gradients of all such tables in a sync step or an async request.
    `initial_state` is the first value of the state: one number, or a mapping from the state's names.
    """

    _: KW_ONLY
    weight_decay: float = 0.0
    decoupled: bool = False
    clip_value: float | None = None
    clip_norm: float | None = None
    joint_norm: bool = False
    initial_state: float | Mapping[str, float] | None = field(default=None, hash=False)

    rule: ClassVar[Any]
    state: ClassVar[Mapping[str, float]] = {}  # each name, and where it starts
    never_negative: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.type is bool:
                if value not in (False, True):
                    raise InputError(f"{type(self).__name__}: {setting.name} must be true or false, not {value!r}")
            elif (
                setting.name != "initial_state" and value is not None and not (setting.name == "lr" and callable(value))
            ):
                for number in value if isinstance(value, tuple | list) and setting.name == "betas" else [value]:
                    self._check(setting.name, number, *_RANGES.get(setting.name, (0, 1e37)))
            elif value is None and setting.default is not None:
                raise InputError(f"{type(self).__name__}: {setting.name} cannot be None")
        for name, value in self.starting_state().items():
            if name not in self.state:
                raise InputError(
                    f"{type(self).__name__} has no state {name!r}; it has: {', '.join(self.state) or 'none'}"
                )
            self._check(f"the initial {name}", value, 0 if name == self.never_negative else -1e37, 1e37)

    def _check(self, name: str, value: Any, least: float, most: float) -> None:
        if not isinstance(value, Real) or not least <= float(value) <= most:
            bound = "below 1" if most == _BELOW_ONE else f"up to {most:g}"
            raise InputError(
                f"{type(self).__name__}: {name} must be a number from {least:g} and {bound}, not {value!r}"
            )

    def starting_state(self) -> dict[str, float]:
        given = self.initial_state
        if given is None or isinstance(given, Mapping):
            return {**self.state, **(given or {})}
        return dict.fromkeys(self.state, given)

    @property
    def rate(self) -> Rate:
        rate: Rate = getattr(self, "lr", 1.0)
        return rate

    @property
    def moves_every_row(self) -> bool:
        """Whether the rows of a sparse table that got no gradient move too."""
        return False

    def constants(self) -> dict[str, float]:
        """This rule's fields of `rules.Hyper`."""
        return {}

    def describe(self) -> dict[str, Any]:
        """As JSON. Of a schedule that is not one of ours, only the name can be told."""
        rate, described = self.rate, {setting.name: getattr(self, setting.name) for setting in fields(self)}
        described["joint_norm"] = self.joint_norm or None  # as in the runs that were saved without it
        if callable(rate):
            described["lr"] = repr(rate) if type(rate) in SCHEDULES.values() else getattr(rate, "__name__", "schedule")
        return {"name": type(self).__name__, **described, "initial_state": self.starting_state()}


@dataclass(frozen=True)
class Sum(Optimizer):
    """w += g. In sync mode the workers' pushes are added, not averaged."""

    rule = staticmethod(rules.add)

    def constants(self) -> dict[str, float]:
        return {"decay": 0 if self.decoupled else -self.weight_decay}  # g points uphill here


@dataclass(frozen=True)
class SGD(Optimizer):
    """w -= lr g"""

    lr: Rate = 0.001
    rule = staticmethod(rules.sgd)


@dataclass(frozen=True)
class Momentum(Optimizer):
    """a = momentum a + g; w -= lr a, or with `nesterov` w -= lr (g + momentum a).

    As in torch, every row of a sparse table moves. With `lazy`, only those that were pushed to.
    """

    lr: Rate = 0.001
    momentum: float = 0.9
    nesterov: bool = False
    lazy: bool = False
    rule = staticmethod(rules.momentum)
    state: ClassVar = {"a": 0.0}

    @property
    def moves_every_row(self) -> bool:
        return not self.lazy

    def constants(self) -> dict[str, float]:
        return {"beta1": self.momentum, "of_gradient": self.nesterov, "of_state": self.momentum if self.nesterov else 1}


@dataclass(frozen=True)
class Adam(Optimizer):
    """Kingma and Ba's rule. Every row of a sparse table moves, with g = 0 where nothing was pushed.

    m = b1 m + (1-b1) g; v = b2 v + (1-b2) g^2; w -= lr (m / (1-b1^t)) / (sqrt(v / (1-b2^t)) + eps).
    `nesterov` puts b1 m + (1-b1) g in place of m in the last step.
    """

    lr: Rate = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    nesterov: bool = False
    rule = staticmethod(rules.adam)
    state: ClassVar = {"m": 0.0, "v": 0.0}
    never_negative = "v"

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"{type(self).__name__}: betas must be two numbers, not {self.betas!r}")
        object.__setattr__(self, "betas", tuple(self.betas))
        super().__post_init__()

    @property
    def moves_every_row(self) -> bool:
        return True

    def constants(self) -> dict[str, float]:
        first, second = self.betas
        of_gradient, of_state = (1 - first, first) if self.nesterov else (0, 1)
        return {"beta1": first, "beta2": second, "eps": self.eps, "of_gradient": of_gradient, "of_state": of_state}


@dataclass(frozen=True)
class LazyAdam(Adam):
    """Adam on the rows that were pushed to. The others keep their bits."""

    @property
    def moves_every_row(self) -> bool:
        return False


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """n += g^2; w -= lr g / (sqrt(n) + eps). With `rowwise`, each row has one n, fed the mean of g^2."""

    lr: Rate = 0.01
    eps: float = 1e-10
    rowwise: bool = False
    rule = staticmethod(rules.adagrad)
    state: ClassVar = {"n": 0.0}
    never_negative = "n"

    def constants(self) -> dict[str, float]:
        return {"eps": self.eps}


@dataclass(frozen=True)
class FTRL(Optimizer):
    """McMahan's FTRL-Proximal, with q = -lr_power. One number as `initial_state` sets n alone.

    n' = n + g^2; z += g - w (n'^q - n^q) / lr; w = (sign(z) l1 - z) / (n'^q / lr + 2 l2) where |z| > l1, else 0.
    """

    lr: Rate = 0.001
    l1: float = 0.0
    l2: float = 0.0
    lr_power: float = -0.5
    rule = staticmethod(rules.ftrl)
    state: ClassVar = {"n": 0.1, "z": 0.0}
    never_negative = "n"

    def starting_state(self) -> dict[str, float]:
        if isinstance(self.initial_state, Mapping | None):
            return super().starting_state()
        return {**self.state, "n": self.initial_state}

    def constants(self) -> dict[str, float]:
        return {"l1": self.l1, "l2": self.l2, "power": -self.lr_power}


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.__name__: kind for kind in (Sum, SGD, Momentum, Adam, LazyAdam, Adagrad, FTRL)
}


def uphill(optimizer: Optimizer) -> int:
    """The sign of a push that moves weights along it."""
    if isinstance(optimizer, FTRL):
        raise InputError("FTRL makes the weights from its own state, so it cannot start from given ones")
    return 1 if isinstance(optimizer, Sum) else -1
