"""A Gymnasium environment as a fitness function: a small policy, and observations normalised alike in all workers."""

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shmps.errors import InputError
from shmps.evolution.problem import THETA

OBSERVATIONS = "observations"  # a table of two rows: their mean, and the inverse of their deviation
_LEAST_VARIANCE, _CLIP = 1e-6, 10.0
_INHERITED = 1e6  # observations that an earlier run's table counts for


class Environment:
    """`name` is Gymnasium's id, or a function that makes the environment. The reward is the mean of `episodes`.

    The policy has tanh layers of the `hidden` widths. It takes the likeliest of discrete actions, and squeezes
    continuous ones into their bounds. `options` go to `gymnasium.make`, or to the function.
    """

    def __init__(
        self,
        name: str | Callable[..., Any],
        hidden: Sequence[int] = (16,),
        episodes: int = 1,
        normalize: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.options, self.episodes, self.normalize = name, dict(options or {}), episodes, bool(normalize)
        widths = [hidden] if isinstance(hidden, int) else list(hidden)
        if not all(isinstance(each, int | np.integer) and each > 0 for each in (*widths, episodes)):
            raise InputError(f"hidden and episodes must be whole numbers above 0, not {hidden!r} and {episodes!r}")
        self._spec = None
        simulator = self.make()
        self._spec = simulator.spec  # workers lack what the user's script registered
        self._observation_space, self._action_space = simulator.observation_space, simulator.action_space
        simulator.close()
        from gymnasium import spaces

        if not isinstance(self._action_space, spaces.Discrete | spaces.Box):
            raise InputError(f"the built-in policy takes Discrete or Box actions, not {self._action_space}")
        if not self._observation_space.is_np_flattenable:
            raise InputError(f"the built-in policy needs observations of one size, not {self._observation_space}")
        self.inputs = spaces.flatdim(self._observation_space)
        self._layers = list(itertools.pairwise([self.inputs, *map(int, widths), spaces.flatdim(self._action_space)]))

    def make(self) -> Any:
        try:
            import gymnasium
        except ImportError:
            raise InputError("an environment needs Gymnasium: pip install 'shmps[gym]'") from None
        if callable(self.name):
            return self.name(**self.options)
        try:
            return gymnasium.make(self._spec) if self._spec else gymnasium.make(self.name, **self.options)
        except (gymnasium.error.Error, TypeError) as error:
            raise InputError(f"cannot make the environment {self.name!r}: {error}") from None

    def about(self) -> dict[str, Any]:
        name = self.name if isinstance(self.name, str) else None
        options = json.loads(json.dumps(self.options, skipkeys=True, default=lambda value: type(value).__name__))
        policy = {"layers": self._layers, "episodes": self.episodes, "normalize": self.normalize}
        return {"name": name, "options": options, **policy}

    def first_weights(self, seed: int) -> Any:
        """Each layer's matrix and then its bias. The last layer starts at zero, so no action is preferred."""
        rng, parts = np.random.default_rng(seed), []
        for number, (inputs, outputs) in enumerate(self._layers, 1):
            scale = (number < len(self._layers)) / math.sqrt(inputs)
            parts += [scale * rng.standard_normal(inputs * outputs), np.zeros(outputs)]
        return np.concatenate(parts, dtype=np.float32)

    def policy(self, snapshot: Mapping[str, Any]) -> Callable[[Any], Any]:
        """A function from an observation to an action, for the centre of a result's or a loaded run's snapshot."""
        return self._policy(snapshot[THETA], snapshot.get(OBSERVATIONS), None)

    def _policy(self, theta: Any, moments: Any, seen: list[Any] | None) -> Callable[[Any], Any]:
        from gymnasium import spaces

        layers, at, space, choose = [], 0, self._observation_space, self._chooser()
        for inputs, outputs in self._layers:
            layer = theta[at : (at := at + (inputs + 1) * outputs)].reshape(inputs + 1, outputs)
            layers.append((layer[:-1], layer[-1]))
        *inner, (last_matrix, last_bias) = layers
        is_box, (mean, scale) = isinstance(space, spaces.Box), (None, None) if moments is None else moments

        def act(observation: Any) -> Any:
            x = np.array(observation if is_box else spaces.flatten(space, observation), np.float32).ravel()
            if seen is not None:
                seen.append(x)
            if mean is not None:
                x = np.minimum(np.maximum((x - mean) * scale, -_CLIP), _CLIP)
            for matrix, bias in inner:
                x = np.tanh(x.dot(matrix) + bias)
            return choose(x.dot(last_matrix) + last_bias)

        return act

    def _chooser(self) -> Callable[[Any], Any]:
        space = self._action_space
        if not hasattr(space, "low"):
            return lambda scores: int(space.start + scores.argmax())
        if not space.is_bounded():
            return lambda x: np.clip(x.reshape(space.shape), space.low, space.high).astype(space.dtype)
        middle, half = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2
        return lambda x: np.clip(middle + half * np.tanh(x).reshape(space.shape), space.low, space.high).astype(
            space.dtype
        )

    def play(self, theta: Any, rng: np.random.Generator, simulator: Any, moments: Any, tally: Any) -> float:
        """Leaves in `tally` the count of the observations, their sum and the sum of their squares."""
        seen: list[Any] = []
        act, total = self._policy(theta, moments, seen if self.normalize else None), 0.0
        for _ in range(self.episodes):
            (observation, _), over = simulator.reset(seed=int(rng.integers(2**31))), False
            while not over:
                observation, reward, terminated, truncated, _ = simulator.step(act(observation))
                total, over = total + float(reward), terminated or truncated
        if seen:
            rows = np.array(seen, np.float64)
            tally[:] = np.concatenate([[len(rows)], rows.sum(0), np.square(rows).sum(0)])
        return total / self.episodes


class Moments:
    """The observations of all samples so far. Each generation's tallies are added in the order of their keys."""

    def __init__(self, table: Any, saved: dict[str, Any]) -> None:
        mean, scale = table.astype(np.float64)
        inherited = _INHERITED * bool(mean.any())
        self._total = saved.get("total", inherited * np.concatenate([[1], mean, mean**2 + scale**-2]))
        self._tallies: dict[int, Any] = saved.get("tallies", {})

    def saved(self) -> dict[str, Any]:
        return {"total": self._total, "tallies": self._tallies}

    def add(self, key: int, tally: Any) -> None:
        if np.isfinite(tally).all():
            self._tallies[key] = tally.copy()

    def fold(self) -> Any:
        """Gives the table OBSERVATIONS."""
        for key in sorted(self._tallies):
            self._total += self._tallies.pop(key)
        mean, squares = self._total[1:].reshape(2, -1) / max(self._total[0], 1)
        variance = squares - mean**2
        return np.stack([mean, np.where(variance > _LEAST_VARIANCE, variance, 1) ** -0.5])
