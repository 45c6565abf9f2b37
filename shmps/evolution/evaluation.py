"""What a worker does with a key: it rebuilds the sample from the store and the noise table, and gives its reward."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shmps.errors import InputError
from shmps.evolution.environment import OBSERVATIONS, Environment
from shmps.evolution.noise import Noise, table_length
from shmps.evolution.problem import THETA, Problem
from shmps.runtime.pool.slots import Slots, Task
from shmps.runtime.pool.streams import Streams
from shmps.runtime.seeding import seed_globals

if TYPE_CHECKING:
    from shmps.runtime.pool.runner_main import Runner

EVICTED = "evicted"


def shared_noise(problem: Problem, slots: Slots, seed: int) -> Noise:
    return Noise(slots.common(np.float32, table_length(problem.size)), problem.size, seed, problem.settings.mirrored)


def as_reward(value: Any) -> float:
    """NaN is one too: it says that the evaluation failed."""
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    found = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)[:40]
    raise InputError(f"a reward must be one number, not {found}")


def serve(
    problem: Problem, inputs: int | None, runner: "Runner", fitness: Any, arguments: Sequence[Any]
) -> Callable[[int, Task], float]:
    """`inputs` is an `Environment`'s, whose `play` is then the fitness."""
    noise, shape = shared_noise(problem, runner.slots, runner.seed), problem.shape
    start_stream = Streams(runner.seed, b"sample").start
    tallies = runner.slots.buffers(np.float64, tally_length(inputs))
    sigma_at, flat = lru_cache(maxsize=2)(problem.sigma_at), len(shape) == 1

    def evaluate(slot: int, task: Task) -> float:
        key, version = task.key, task.version
        if (model := runner.store.weights(version)) is None:
            runner.send_note(slot, EVICTED)
            return 0.0
        theta = noise.point(model[THETA] if flat else model[THETA].reshape(-1), sigma_at(version), key)
        rng = start_stream(pair := key >> noise.pair_bit)  # the same luck for both of a pair
        seed_globals(xxh3_64_intdigest(b"%d" % pair, runner.seed))
        more = () if inputs is None else (model.get(OBSERVATIONS), tallies[slot])
        reward = fitness(theta if flat else theta.reshape(shape), rng, *arguments, *more)
        return reward if type(reward) is float else as_reward(reward)

    return evaluate


def tally_length(inputs: int | None) -> int:
    return 1 + 2 * inputs if inputs else 0


def observed_inputs(fitness: Any) -> int | None:
    """0 for an environment whose observations are not normalised, and None for a plain function."""
    return fitness.inputs * fitness.normalize if isinstance(fitness, Environment) else None
