"""A worker process."""

import sys
from collections.abc import Callable
from typing import Any

import llvmlite.binding  # noqa: F401 (now, while the launcher is still busy)
from xxhash import xxh3_64_intdigest

from shmps.cache import folder as cache
from shmps.runtime import payload
from shmps.runtime.child import Link
from shmps.runtime.meetings import pour
from shmps.runtime.plan import Plan
from shmps.runtime.queues import serve
from shmps.runtime.seeding import seed_torch
from shmps.runtime.session import SYNC, Session
from shmps.runtime.worker import Worker


def run(plan: Plan, rank: int, launcher: Link, scheduler: Link) -> None:
    work(plan, rank, launcher, scheduler, Worker)
    launcher.send(("gone",))


def work(plan: Plan, rank: int, launcher: Link, scheduler: Link, kind: Callable[..., Worker]) -> None:
    session = Session(plan, rank, is_server=False, fail=launcher.fail)
    session.context.serve = serve.entry
    session.context.pour = pour.entry if session.context.mode == SYNC else 0
    record: dict[str, Any] = {}
    if span := plan.records[rank]:
        from shmps.checkpoints import plain

        record = plain.loads(session.payload.read(*span))
    worker = kind(session, launcher, scheduler, record)
    if not record.get("skip"):
        function, args = payload.unpack(session.payload, plan.function)
        seed_torch(xxh3_64_intdigest(b"%d" % worker.rank, plan.settings.seed))
        worker._seat.started = 1
        refusal = "what the job's function returned cannot be sent back"
        launcher.send(("returned", payload.pickle_value(function(worker, *args), refusal)))
    if trouble := cache.trouble():
        launcher.send(("cache", trouble))
    sys.stdout.flush()
    worker._finish()
