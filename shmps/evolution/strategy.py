"""The maths of the strategy, behind ask and tell. It does no I/O, and any tables with an optimizer will do.

The direction of ascent is the mean of rank * (sigma e + theta_then - theta_now) / sigma_now ** 2: a stale sample
counts as the point that was really evaluated, seen from the current centre.
"""

import math
from collections import Counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from shmps.evolution.noise import Noise
from shmps.evolution.problem import THETA, Problem
from shmps.runtime.pool.history import History

COUNTS = ("evaluations", "stale", "dropped", "failed")


class Tables(Protocol):
    def weights(self, name: str) -> Any: ...
    def gradient(self, name: str) -> Any: ...
    def push(self, name: str, grad: Any) -> None: ...
    def set_lr(self, name: str, lr: float) -> None: ...


class Best(NamedTuple):
    """The best sample seen, with its raw reward."""

    theta: Any
    reward: float
    key: int
    version: int


def centred_ranks(rewards: Any) -> Any:
    """From -0.5 to 0.5. Ties share their mean rank."""
    _, group, sizes = np.unique(rewards, return_inverse=True, return_counts=True)
    return ((np.cumsum(sizes) - (sizes + 1) / 2) / (len(rewards) - 1) - 0.5)[group]


class Strategy:
    """A sample is `pending` from ask to tell. If its mirror image still is, it then waits, so that they rank together.

    Version v is the centre after v updates.
    """

    def __init__(self, problem: Problem, tables: Tables, noise: Noise, max_age: int, saved: dict[str, Any]) -> None:
        self.problem, self._tables, self._noise = problem, tables, noise
        self.max_age = 0 if problem.settings.stale == "drop" else max_age
        self.version: int = saved.get("version", 0)
        self.next_key: int = saved.get("next_key", 0)
        self.pending: dict[int, int] = dict(np.array(saved.get("pending", ())).tolist())  # their versions
        self._waiting: dict[int, tuple[int, int, float]] = {each[0]: each for each in saved.get("waiting", ())}
        self._batch: list[tuple[int, int, float]] = saved.get("batch", [])  # key, version and reward
        self._centres: dict[int, Any] = saved.get("centres", {})  # the older ones that samples still refer to
        self.counts = Counter[str](saved.get("counts", {}))
        self.history = History(saved.get("history"))
        self._best = Best(*saved["best"]) if saved.get("best") else None

    def saved(self) -> dict[str, Any]:
        """The run folder's format includes this."""
        return {
            "version": self.version,
            "next_key": self.next_key,
            "pending": np.array(list(self.pending.items()), np.int64),
            "waiting": list(self._waiting.values()),
            "batch": self._batch,
            "centres": self._centres,
            "counts": dict(self.counts),
            "history": self.history.saved(),
            "best": (best := self.best) and tuple(best),
        }

    def ask(self, count: int) -> range:
        keys = range(self.next_key, self.next_key + count)
        self.pending.update(dict.fromkeys(keys, self.version))
        self.next_key += count
        return keys

    def versions(self) -> set[int]:
        """Those that it holds."""
        return {self.version, *self._centres}

    def point(self, key: int, version: int) -> Any:
        centre = self._tables.weights(THETA) if version == self.version else self._centres[version]
        return self._noise.point(centre.reshape(-1), self.problem.sigma_at(version), key).reshape(self.problem.shape)

    def tell(self, key: int, reward: float) -> None:
        """Of a pending sample. NaN says that it failed."""
        version = self.pending[key]
        held = version == self.version or version in self._centres
        if not held and not math.isnan(reward):
            self.drop(key)
            return
        self.counts["evaluations"] += 1
        best = self._best
        if math.isnan(reward):
            self.counts["failed"] += 1
        elif best is None or reward > best.reward or (reward == best.reward and key < best.key):
            self._best = Best(None, reward, key, version)
        if key ^ 1 in self.pending and self._noise.pair_bit and held:
            self._waiting[key] = key, version, reward
            del self.pending[key]
        else:
            self._batch.append((key, version, reward))
            self.forget(key)

    def drop(self, key: int) -> None:
        self.counts.update(("evaluations", "dropped"))
        self.forget(key)

    def forget(self, key: int) -> None:
        del self.pending[key]
        if partner := self._waiting.pop(key ^ 1, None):
            self._batch.append(partner)

    @property
    def gathered(self) -> int:
        """How many samples the next update has so far, failed ones included."""
        return len(self._batch)

    @property
    def best(self) -> Best | None:
        """Its point is made only when needed, and at the latest before its centre moves."""
        if self._best and self._best.theta is None:
            self._best = self._best._replace(theta=self.point(self._best.key, self._best.version))
        return self._best

    def update(self, everything: bool = False) -> dict[str, float]:
        """Pushes one gradient, unless no reward differs from the rest. Gives the generation's entry of the history."""
        for key, (_, version, _) in list(self._waiting.items()):
            if everything or version <= self.version - self.max_age:  # its last chance
                self._batch.append(self._waiting.pop(key))
        samples = sorted(each for each in self._batch if not math.isnan(each[2]))
        keys, versions, rewards = map(np.array, zip(*samples, strict=True)) if samples else np.empty((3, 0))
        self.counts["stale"] += int(np.count_nonzero(versions != self.version))
        sigma, best = self.problem.sigma_at(self.version), self.best
        moves = bool(samples) and rewards.min() < rewards.max() and sigma > 0
        gradient = self._gradient(keys, versions, rewards, sigma) if moves else None
        self._keep_centres()
        if moves:
            if callable(rate := self.problem.optimizer.rate):  # by generations, as sigma is, and not by pushes
                self._tables.set_lr(THETA, rate(self.version + 1))
            self._tables.push(THETA, gradient)
        self.version, self._batch = self.version + 1, []
        self.next_key += self.next_key & self._noise.pair_bit
        entry = {"generation": self.version, "sigma": sigma, **{name: self.counts[name] for name in COUNTS}}
        if samples and best:
            with np.errstate(all="ignore"):
                entry |= {"reward": float(rewards.mean()), "max": float(rewards.max()), "best": best.reward}
        return entry

    def _gradient(self, keys: Any, versions: Any, rewards: Any, sigma: float) -> Any:
        shares = centred_ranks(rewards) * (self.problem.uphill / (len(keys) * sigma**2))
        gradient, centre = self._tables.gradient(THETA), self._tables.weights(THETA)
        gradient.fill(0)
        for version in sorted(set(versions.tolist())):
            own = versions == version
            if version != self.version:
                gradient += (self._centres[version] - centre) * np.float32(shares[own].sum())
            shares[own] *= self.problem.sigma_at(version)
        self._noise.add_sum(gradient.reshape(-1), keys, shares)
        return gradient

    def _keep_centres(self) -> None:
        wanted = {*self.pending.values(), *(version for _, version, _ in self._waiting.values())}
        self._centres = {
            version: self._tables.weights(THETA).copy() if version == self.version else self._centres[version]
            for version in sorted(wanted)
            if version > self.version - self.max_age and (version == self.version or version in self._centres)
        }
