"""What is fixed for a whole run: the first centre, sigma, the optimizer and the strategy's settings."""

import dataclasses
from typing import Any

import msgspec
import numpy as np

from shmps.errors import InputError
from shmps.evolution.settings import StrategySettings
from shmps.optimizers import Adam, Optimizer
from shmps.optimizers.named import as_keys
from shmps.optimizers.settings import Rate, uphill
from shmps.tables.handles import as_number
from shmps.tables.specs import Dense, as_float32

THETA = "theta"
SIGMA = 0.1
_STEP = 0.25  # of sigma: the default learning rate
_LEAST_SIGMA, _MOST_SIGMA = 1e-12, 1e12


@dataclasses.dataclass(frozen=True)
class Problem:
    shape: tuple[int, ...]
    sigma: Rate
    optimizer: Optimizer
    uphill: int
    settings: StrategySettings

    @classmethod
    def checked(cls, x0: Any, sigma: Any, optimizer: Any, settings: StrategySettings) -> "tuple[Problem, Dense]":
        """Also gives the centre's table."""
        try:
            centre = as_float32(x0)
        except (TypeError, ValueError):
            raise InputError(f"x0 must be an array of real numbers, not {type(x0).__name__}") from None
        if not centre.size or not np.isfinite(centre).all():
            raise InputError("x0 is empty" if not centre.size else "x0 holds a value that is not finite in float32")
        sigma = sigma if callable(sigma) else _checked_sigma(sigma)
        table = Dense(centre.shape, init=centre, optimizer=Adam(_rate_for(sigma)) if optimizer is None else optimizer)
        problem = cls(centre.shape, sigma, table.optimizer, uphill(table.optimizer), settings)
        if not problem.sigma_at(0):
            raise InputError("sigma must begin above 0")
        return problem, table

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def sigma_at(self, version: int) -> float:
        """A schedule counts generations from 1, and may end at 0."""
        if not callable(self.sigma):
            return self.sigma
        value = self.sigma(version + 1)
        return 0.0 if 0 <= as_number(value) < _LEAST_SIGMA else _checked_sigma(value)

    def about(self) -> dict[str, Any]:
        """As JSON. The run folder's format includes this."""
        keys = {"sigma": as_keys(self.sigma), "optimizer": as_keys(self.optimizer)}
        return keys | msgspec.structs.asdict(self.settings)


def _checked_sigma(sigma: Any) -> float:
    if not _LEAST_SIGMA <= as_number(sigma) <= _MOST_SIGMA:
        raise InputError(f"sigma must be a number from {_LEAST_SIGMA:g} to {_MOST_SIGMA:g}, not {sigma!r}")
    return float(sigma)


def _rate_for(sigma: Any) -> Any:
    """Adam moves each weight by about its rate, which should stay within what the samples have seen."""
    if not callable(sigma):
        return _STEP * sigma
    if as_keys(sigma) is None:
        return lambda t: _STEP * sigma(t)
    return dataclasses.replace(
        sigma, **{name: _STEP * vars(sigma)[name] for name in ("lr", "end") if name in vars(sigma)}
    )
