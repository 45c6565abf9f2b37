"""The settings of federated rounds. `federate`'s keywords and a TOML file's [federate] keys are these fields."""

import math
from fractions import Fraction
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from shmps.errors import InputError
from shmps.settings import Settings, count

MOST_A_ROUND = 1_000_000
_AGE = 8  # the default limit, in times that it takes all clients at work to come back


class RoundSettings(Settings, frozen=True, kw_only=True):
    clients: Annotated[int, count("How many there are.")]
    per_round: Annotated[int, count("Clients chosen for a round; in async mode, at work at a time.")] | None = None
    threshold: Annotated[float, Meta(gt=0, le=1, description="The share of them whose updates close a round.")] = 1.0
    window: Annotated[float, Meta(gt=0, description="Simulated seconds after which a round closes.")] | None = None
    dropout: Annotated[float, Meta(ge=0, le=1, description="The chance that a chosen client never answers.")] = 0.0
    buffer: Annotated[int, count("In async mode, the updates that close a round.")] | None = None
    discount: Annotated[float, Meta(ge=0, le=100, description="An update counts (1 + age) ** -discount.")] = 0.5
    max_age: Annotated[int, count("Drop an update whose model is more than so many rounds old.", 0)] | None = None
    clip: Annotated[float, Meta(gt=0, description="The greatest L2 norm of a client's update.")] | None = None
    noise: Annotated[float, Meta(ge=0, le=1e12, description="Deviation of the noise on each of its elements.")] = 0.0

    def resolved(self, sync: bool, has_delay: bool) -> Self:
        """With `buffer` as the updates that a round needs, in either mode."""
        chosen = self.per_round or self.clients
        if max(chosen, self.buffer or 0) > min(self.clients, MOST_A_ROUND):
            raise InputError(f"a round cannot take more than {min(self.clients, MOST_A_ROUND):,} clients")
        if sync and (self.buffer or self.max_age is not None):
            raise InputError("buffer and max_age are for mode='async'")
        if not sync and (self.threshold < 1 or self.window):
            raise InputError("threshold and window are for sync rounds: an async one closes when its buffer is full")
        if self.window and not has_delay:
            raise InputError("window is on the simulated clock, so it needs a delay; timeout is in real seconds")
        if sync:
            needed, age = math.ceil(chosen * Fraction(self.threshold).limit_denominator(10**9)), 0
        else:
            needed = self.buffer or -(-chosen // 2)
            age = _AGE * -(-chosen // needed) if self.max_age is None else self.max_age
        return msgspec.structs.replace(self, per_round=chosen, buffer=max(needed, 1), max_age=age)


class Limits(Settings, frozen=True, kw_only=True):
    """A resumed run may have other ones."""

    rounds: Annotated[int, count("Stop after so many rounds.", 0)] = 10
    timeout: Annotated[float, Meta(gt=0, description="Real seconds after which a client drops out.")] | None = None
    patience: Annotated[int, count("Stop after so many failed rounds in a row.")] = 10
    evaluate_every: Annotated[int, count("Rounds between evaluations. The last round always has one.")] = 1
