"""`evolve`: the strategy on a pool of workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from shmps.errors import InputError
from shmps.evolution import noise
from shmps.evolution.coordination import coordinate, least_queue
from shmps.evolution.environment import OBSERVATIONS, Environment
from shmps.evolution.evaluation import observed_inputs, serve, tally_length
from shmps.evolution.problem import SIGMA, THETA, Problem
from shmps.evolution.settings import GENERATIONS, Limits, StrategySettings
from shmps.evolution.strategy import COUNTS, Best
from shmps.optimizers import Optimizer
from shmps.optimizers.settings import Rate
from shmps.runtime.events import Logged, Notice
from shmps.runtime.launcher import PoolOrder
from shmps.runtime.pool.job import launch_pool, pool_settings, split_settings, task_payload
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.specs import Dense

_AGE = 16  # the default limit, in times that it takes all workers to go through a sample each


@dataclass(frozen=True)
class Evolved:
    snapshot: Snapshot
    """The centre is its "theta"."""
    best: Best | None
    history: list[dict[str, float]]
    generations: int
    evaluations: int
    stale: int
    """Samples that were used although the centre had moved since."""
    dropped: int
    """Samples that came too late."""
    failed: int
    ended_by: str
    """"generations", "evaluations", "seconds" or "target"."""
    busy: float
    """The share of the workers' time that went into evaluations."""
    restarts: int

    def __repr__(self) -> str:
        best = f"best reward {self.best.reward:.6g}" if self.best else "no reward"
        return f"<Evolved for {self.generations} generations and {self.evaluations} evaluations: {best}>"


def evolve(
    fitness: Callable[..., Any] | Environment,
    x0: Any = None,
    *,
    sigma: Rate = SIGMA,
    optimizer: Optimizer | None = None,
    args: Sequence[Any] = (),
    setup: Callable[..., Any] | None = None,
    on_event: Callable[[Logged | Notice], None] | None = None,
    **settings: Any,
) -> Evolved:
    """Maximises `fitness(theta, rng, *args)`, starting from `x0`. docs/evolution.md has all the settings.

    With `setup`, each worker calls `setup(*args)` once, and the fitness is `fitness(theta, rng, what_it_gave)`.
    """
    strategy, limits = split_settings(settings, StrategySettings, Limits)
    job, inputs = pool_settings("evolve", settings), observed_inputs(fitness)
    about: dict[str, Any] = {"mode": job.mode}
    if isinstance(fitness, Environment):
        x0, about["environment"] = _weights_for(fitness, x0, job.seed, bool(args or setup)), fitness.about()
        setup, fitness = fitness.make, fitness.play
    elif isinstance(fitness, str):
        raise InputError(f"the fitness must be a function: for Gymnasium, give shmps.Environment({fitness!r})")
    elif x0 is None:
        raise InputError("evolve needs x0, the first centre")
    problem, centre = Problem.checked(x0, sigma, optimizer, strategy)
    tables = {THETA: centre} | ({OBSERVATIONS: Dense((2, inputs), init=[[0], [1]])} if inputs else {})
    workers, population = job.workers or 1, strategy.population
    if limits.max_age is None:
        limits = msgspec.structs.replace(limits, max_age=_AGE * -(-workers // population))
    if all(limit is None for limit in (limits.generations, limits.evaluations, limits.seconds, limits.target)):
        limits = msgspec.structs.replace(limits, generations=GENERATIONS)
    slots = max(population, workers + least_queue(workers) + population // 2 + 2)
    if job.mode == "async":  # a version must stay in the store while its samples are queued
        job = msgspec.structs.replace(job, keep_snapshots=max(job.keep_snapshots, 2 + slots // population))
    payload = task_payload(fitness, partial(serve, problem, inputs), setup, args)
    result = launch_pool(
        coordinate,
        tables,
        PoolOrder(payload, slots, 8 * tally_length(inputs), 4 * noise.table_length(problem.size)),
        job,
        noise.KERNELS,
        args=(problem, limits, job.mode == "sync", inputs),
        about={"evolve": about | problem.about()},
        on_event=on_event,
        limits=limits,
    )
    ending = result.returns[0]
    counts, history = ending.pop("counts"), ending.pop("history").entries(("generation", *COUNTS))
    return Evolved(
        result.snapshot, history=history, restarts=result.restarts, **{name: counts[name] for name in COUNTS}, **ending
    )


def _weights_for(environment: Environment, x0: Any, seed: int, has_arguments: bool) -> Any:
    first = environment.first_weights(seed)
    if has_arguments:
        raise InputError("an environment takes no args and no setup: give it options")
    if x0 is not None and getattr(x0, "shape", None) != first.shape:
        raise InputError(f"x0 must be an array of shape {first.shape} for this policy, or be left out")
    return first if x0 is None else x0
