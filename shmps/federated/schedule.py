"""Which clients answer in a round, and in what order. The clock is simulated and seeded, so a run repeats.

A client is run only once its answer is known to count. One that is too late or drops out costs nothing.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmps.errors import InputError
from shmps.federated.settings import RoundSettings
from shmps.runtime.pool.streams import Streams
from shmps.tables.handles import as_number

Delay = float | Callable[[int, np.random.Generator], float] | None
_MOST_ARRIVALS = 100  # in an async round, for each client at work


class Arrival(NamedTuple):
    time: float
    client: int
    version: int  # of the model that it was given
    answers: bool


def checked_delay(seconds: Any) -> float:
    if not 0 <= as_number(seconds) < math.inf:
        raise InputError(f"a delay must be a number of seconds from 0, not {seconds!r}")
    return float(seconds)


class Schedule:
    """`begin` a round, `draw` arrivals until it has enough or there are none, and `end` it."""

    def __init__(self, settings: RoundSettings, delay: Delay, seed: int, saved: dict[str, Any]) -> None:
        self._settings, self._delay, self._streams = settings, delay, Streams(seed, b"round")
        self._at_once = settings.per_round or 1
        self.clock: float = saved.get("clock", 0.0)
        self._coming = [Arrival(*each) for each in saved.get("coming", ())]
        self.lost = Counter[str]()  # in this round

    def saved(self) -> dict[str, Any]:
        """Between rounds. The run folder's format includes this."""
        return {"clock": self.clock, "coming": list(map(tuple, self._coming))}

    def begin(self, version: int) -> None:
        self._version, self._rng = version, self._streams.start(version)
        self.lost.clear()

    def draw(self, count: int) -> list[Arrival]:
        """The next so many that answer, or none if there are not as many."""
        raise NotImplementedError

    def end(self, closed: bool) -> None:
        """`closed` is whether it got its updates."""

    def _dispatch(self, client: int) -> Arrival:
        delay, dropout = self._delay, self._settings.dropout
        seconds = checked_delay(delay(client, self._rng)) if callable(delay) else delay and self._rng.exponential(delay)
        return Arrival(self.clock + (seconds or 0), client, self._version, not dropout or self._rng.random() >= dropout)


class Rounds(Schedule):
    """Without delays, the chosen clients answer in a random order."""

    def begin(self, version: int) -> None:
        super().begin(version)
        self._closing = self.clock + (self._settings.window or math.inf)
        chosen = list(map(self._dispatch, self._rng.choice(self._settings.clients, self._at_once, False).tolist()))
        self._last = max(each.time for each in chosen)
        in_time = [each for each in chosen if each.answers and each.time <= self._closing]
        self._coming = sorted(in_time, key=lambda each: each.time)
        self.lost["dropouts"] = len(chosen) - len(in_time)

    def draw(self, count: int) -> list[Arrival]:
        if len(self._coming) < count:
            return []
        drawn, self._coming = self._coming[:count], self._coming[count:]
        self.clock = drawn[-1].time
        return drawn

    def end(self, closed: bool) -> None:
        self._coming = []
        if not closed:
            self.clock = self._closing if self._settings.window else self._last


class Buffered(Schedule):
    """As one client answers, another starts from the current model. No client answers twice in a round."""

    def begin(self, version: int) -> None:
        super().begin(version)
        self._taken, self._arrivals = {each.client for each in self._coming}, 0

    def draw(self, count: int) -> list[Arrival]:
        drawn: list[Arrival] = []
        while len(drawn) < count:
            self._top_up()
            self._arrivals += 1
            if not self._coming or self._arrivals > _MOST_ARRIVALS * max(self._at_once, self._settings.buffer or 0):
                return []
            arrival = heapq.heappop(self._coming)
            self.clock = arrival.time
            if not arrival.answers:
                self.lost["dropouts"] += 1
            elif self._version - arrival.version > (self._settings.max_age or 0):
                self.lost["dropped"] += 1
            else:
                drawn.append(arrival)
                continue
            self._taken.remove(arrival.client)
        return drawn

    def _top_up(self) -> None:
        while len(self._coming) < self._at_once and len(self._taken) < self._settings.clients:
            if (client := int(self._rng.integers(self._settings.clients))) not in self._taken:
                self._taken.add(client)
                heapq.heappush(self._coming, self._dispatch(client))
