"""A worker process of a pool: it builds what its tasks share, once, and then runs one task after another."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding  # noqa: F401 (now, while the launcher is still busy)

from shmps.runtime import payload
from shmps.runtime.child import Link, wait_for_the_end
from shmps.runtime.plan import Plan
from shmps.runtime.pool.faults import Fault
from shmps.runtime.pool.slots import RAISED, RETURNED, Slots, Task, claim, finish
from shmps.runtime.seeding import seed_globals
from shmps.runtime.session import take_contents
from shmps.snapshots.store import Reader

_PATIENCE = 3_000_000  # nanoseconds, for a worker with a CPU of its own


class Runner:
    """What a job's `serve(runner, function, arguments)` gets. That gives `run(slot, task)`, which gives a number."""

    def __init__(self, plan: Plan) -> None:
        assert plan.pool
        self.slots, self.store, self.seed = (
            Slots(plan.segments, plan.pool.places),
            Reader(plan.segments),
            plan.settings.seed,
        )

    def take_note(self, slot: int) -> Any:
        return pickle.loads(self.slots.take_note(slot)) if self.slots.tasks[slot].noted else None

    def send_note(self, slot: int, note: Any) -> None:
        self.slots.write_note(slot, pickle.dumps(note))


def run(plan: Plan, rank: int, launcher: Link) -> None:
    assert plan.pool
    take_contents(plan)
    runner = Runner(plan)
    function, (serve, setup, *arguments) = payload.unpack(plan.open("payload"), plan.pool.function, read_only=True)
    seed_globals(runner.seed)  # so that each worker sets up alike
    run_task: Callable[[int, Task], float] = serve(runner, function, [setup(*arguments)] if setup else arguments)
    context, tasks, next_slot, end = runner.slots.address, runner.slots.tasks, claim.function, finish.function
    patience = _PATIENCE * (plan.pool.workers <= plan.pool.cpus)
    launcher.send(("ready",))
    while (slot := next_slot(context, patience)) >= 0:
        try:
            outcome, value = RETURNED, run_task(slot, tasks[slot])
        except BaseException as error:
            outcome, value = RAISED, float("nan")
            runner.send_note(slot, Fault.of(error))
        if not end(context, slot, outcome, value):
            wait_for_the_end()
    sys.stdout.flush()
    launcher.send(("gone",))
