"""`federate`: rounds of simulated clients on a pool of workers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from shmps.errors import InputError
from shmps.federated import averaging
from shmps.federated.client import COUNTS, Host
from shmps.federated.coordination import Federation, Update, coordinate
from shmps.federated.model import Model
from shmps.federated.schedule import Delay, checked_delay
from shmps.federated.settings import Limits, RoundSettings
from shmps.optimizers import Optimizer, Sum
from shmps.optimizers.settings import uphill
from shmps.runtime.events import Logged, Notice
from shmps.runtime.launcher import PoolOrder
from shmps.runtime.pool.job import launch_pool, pool_settings, split_settings, task_payload
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.specs import Dense

_SLOTS_A_WORKER = 3  # so that a slow client holds up none of those after it for a while
_SMALL_SLOTS_BYTES = 64 << 20  # within which there may be more


@dataclass(frozen=True)
class Federated:
    snapshot: Snapshot
    weights: Any
    """The same model, in the form that it was given."""
    history: list[dict[str, float]]
    rounds: int
    failed: int
    """Rounds that kept the model."""
    updates: int
    dropouts: int
    refused: int
    stale: int
    """Async updates that were used although the model had moved since."""
    dropped: int
    """Async updates that were too old."""
    restarts: int

    def __repr__(self) -> str:
        return f"<Federated for {self.rounds} rounds ({self.failed} failed) and {self.updates} updates>"


def federate(
    fn: Callable[..., Any],
    weights: Any,
    *,
    optimizer: Optimizer | None = None,
    averaged: Iterable[str] = (),
    aggregate: Callable[[list[Update], Any], Any] | None = None,
    evaluate: Callable[..., Any] | None = None,
    delay: Delay = None,
    args: Sequence[Any] = (),
    setup: Callable[..., Any] | None = None,
    on_event: Callable[[Logged | Notice], None] | None = None,
    **settings: Any,
) -> Federated:
    """Rounds in which `fn(client, weights, *args)` gives `(weights, examples)`. docs/federated.md has all the settings.

    With `setup`, each worker calls `setup(*args)` once, and the function is `fn(client, weights, what_it_gave)`.
    """
    if "clients" not in settings:
        raise InputError("federate needs clients, how many there are")
    for name, hook in {"aggregate": aggregate, "evaluate": evaluate}.items():
        if not (hook is None or callable(hook)):
            raise InputError(f"{name} must be callable, not {type(hook).__name__}")
    rounds, limits = split_settings(settings, RoundSettings, Limits)
    job, model = pool_settings("federate", settings), Model(weights, averaged)
    sync = job.mode == "sync"
    rounds = rounds.resolved(sync, delay is not None)
    delay = delay if callable(delay) else checked_delay(not sync if delay is None else delay)
    first, stepping = model.views(model.row_of(weights)), Sum() if optimizer is None else optimizer
    tables = {
        each.name: Dense(each.shape, init=first[each.name], optimizer=Sum() if each.averaged else stepping)
        for each in model.tensors
    }
    direction = 0 if optimizer is None else uphill(optimizer)
    at_once = max(_SLOTS_A_WORKER * (job.workers or 1), _SMALL_SLOTS_BYTES // (4 * model.size))
    slots = (rounds.buffer if aggregate else min(rounds.buffer, at_once)) + bool(evaluate)
    about = {"mode": job.mode, "delay": "a function" if callable(delay) else delay, "aggregates": bool(aggregate)}
    result = launch_pool(
        coordinate,
        tables,
        PoolOrder(task_payload(fn, partial(Host, model, rounds, evaluate), setup, args), slots, 4 * model.size, 8),
        msgspec.structs.replace(job, keep_snapshots=max(job.keep_snapshots, rounds.max_age + 1)),
        averaging.KERNELS,
        args=(Federation(model, rounds, limits, sync, delay, aggregate, direction, bool(evaluate)),),
        about={"federate": about | msgspec.structs.asdict(rounds)},
        on_event=on_event,
        limits=limits,
    )
    ending = result.returns[0]
    return Federated(
        result.snapshot,
        model.shaped(result.snapshot, copy=True),
        ending["history"].entries(COUNTS),
        ending["rounds"],
        restarts=result.restarts,
        **{name: ending["counts"][name] for name in COUNTS[1:]},
    )
