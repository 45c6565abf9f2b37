"""The scheduler's loop: it hands out keys, takes in rewards, and updates the centre."""

import math
import time
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from shmps.evolution.environment import OBSERVATIONS, Moments
from shmps.evolution.evaluation import EVICTED, shared_noise, tally_length
from shmps.evolution.problem import Problem
from shmps.evolution.settings import Limits
from shmps.evolution.strategy import Strategy
from shmps.runtime.pool.faults import Fault
from shmps.runtime.pool.pool import Finished

if TYPE_CHECKING:
    from shmps.runtime.pool.coordinator_main import Coordinator

_JUDGED = 200  # the latest samples, of which most must not fail
_QUEUED_SECONDS = 0.004  # of work for each worker. Less would starve them, and more would make samples stale


def least_queue(workers: int) -> int:
    return max(2, workers // 4)


def coordinate(coordinator: "Coordinator", problem: Problem, limits: Limits, sync: bool, inputs: int | None) -> Any:
    return _Evolution(coordinator, problem, limits, inputs).run(sync)


class _Evolution:
    def __init__(self, coordinator: "Coordinator", problem: Problem, limits: Limits, inputs: int | None) -> None:
        self._coordinator, self._pool, self._limits, saved = coordinator, coordinator.pool, limits, coordinator.state
        self._population, self._pool.time_limit = problem.settings.population, limits.timeout
        self._noise = shared_noise(problem, self._pool.slots, coordinator.seed)
        self._noise.fill()
        self._strategy = Strategy(problem, coordinator, self._noise, limits.max_age or 0, saved.get("strategy", {}))
        self._moments = Moments(coordinator.weights(OBSERVATIONS), saved.get("moments", {})) if inputs else None
        self._tallies = self._pool.slots.buffers(np.float64, tally_length(inputs))
        self._reward = saved.get("reward", math.nan)
        self._deadline = coordinator.began + limits.seconds if limits.seconds else None
        self._outcomes = deque[bool](maxlen=_JUDGED)  # whether each failed
        coordinator.save = self._saved

    def _saved(self) -> dict[str, Any]:
        saved = {"strategy": self._strategy.saved(), "reward": self._reward}
        return saved | ({"moments": self._moments.saved()} if self._moments else {})

    def run(self, sync: bool) -> dict[str, Any]:
        strategy = self._strategy
        self._coordinator.publish(strategy.version)
        unfinished = [key for key, version in strategy.pending.items() if version == strategy.version]
        for key in strategy.pending.keys() - {*(again := unfinished[: len(self._pool.free)])}:
            strategy.forget(key)
        if not self._reached_limit():
            self._hand_out(again)
            (self._run_generations if sync else self._run_freely)()
        if 2 * sum(self._outcomes) > len(self._outcomes):
            raise self._failure()
        return {
            "best": strategy.best,
            "history": strategy.history,
            "counts": strategy.counts,
            "generations": strategy.version,
            "ended_by": self._reached_limit(),
            "busy": self._pool.busy_share(),
        }

    def _reached_limit(self) -> str | None:
        limits, strategy = self._limits, self._strategy
        if limits.target is not None and self._reward >= limits.target:
            return "target"
        if limits.generations is not None and strategy.version >= limits.generations:
            return "generations"
        if limits.evaluations is not None and strategy.counts["evaluations"] >= limits.evaluations:
            return "evaluations"
        return "seconds" if self._deadline and time.monotonic() >= self._deadline else None

    def _ask(self, count: int) -> None:
        if (most := self._limits.evaluations) is not None:
            count = min(count, most - self._strategy.counts["evaluations"] - self._pool.outstanding)
        if count > 0:
            self._hand_out(self._strategy.ask(count))

    def _hand_out(self, keys: Any) -> None:
        """Neighbouring windows overlap, so in this order most of a sample's noise is in the cache."""
        if keys:
            self._pool.hand_out(sorted(keys, key=self._noise.place), self._strategy.version)

    def _run_generations(self) -> None:
        pool, strategy = self._pool, self._strategy
        while not self._reached_limit():
            if not pool.outstanding:
                self._ask(self._population - strategy.gathered)
            # Most rewards are taken in while the last samples still run.
            for finished in pool.wait(max(pool.outstanding * 7 // 8, min(pool.outstanding, 32)), self._deadline):
                self._take(finished)
            if strategy.gathered >= self._population:
                self._update()

    def _run_freely(self) -> None:
        pool, strategy = self._pool, self._strategy
        queue, last = least_queue(pool.workers), time.monotonic()
        while not self._reached_limit():
            room = min(pool.workers + queue - pool.outstanding, len(pool.free))
            self._ask(min(room + (room & self._noise.pair_bit), len(pool.free)))
            ended = pool.wait(max(1, queue // 2), self._deadline)
            for finished in ended:
                self._take(finished)
                if strategy.gathered >= self._population:
                    self._update()
                    if self._reached_limit():
                        return
            rate, last = len(ended) / ((now := time.monotonic()) - last), now
            wanted = min(int(rate * _QUEUED_SECONDS), 2 * queue, self._population // 2)
            queue = max(least_queue(pool.workers), wanted)

    def _take(self, finished: Finished) -> None:
        slot, key, reward, note, fault = finished
        self._pool.free.append(slot)
        if note == EVICTED:
            self._strategy.drop(key)
            return
        self._strategy.tell(key, reward)
        self._outcomes.append(failed := reward != reward)
        if failed:
            self._coordinator.faults.add(f"sample {key}", "failed", fault or Fault("its reward is NaN"))
            self._judge()
        elif self._moments:
            self._moments.add(key, self._tallies[slot])

    def _judge(self) -> None:
        """Early on, a majority must be beyond what chance would give."""
        seen = len(self._outcomes)
        if 2 * sum(self._outcomes) - seen >= (1 if seen == _JUDGED else 3 * math.sqrt(seen)):
            raise self._failure()

    def _failure(self) -> Exception:
        self._coordinator.checkpoint()
        return self._coordinator.faults.error(f"{sum(self._outcomes)} of the last {len(self._outcomes)} samples failed")

    def _update(self) -> None:
        coordinator = self._coordinator
        entry = self._strategy.update() | {"seconds": coordinator.seconds()}
        self._strategy.history.add(entry)
        self._reward = entry.get("reward", math.nan)
        if self._moments:
            coordinator.writable(OBSERVATIONS)[...] = self._moments.fold()
        coordinator.step()
        coordinator.publish(self._strategy.version)
        coordinator.report(self._strategy.version, entry)
