"""A worker process."""

import sys
from typing import Any

import llvmlite.binding  # noqa: F401 (now, while the launcher is still busy)

from shmps.cache import folder as cache
from shmps.runtime import payload
from shmps.runtime.child import Link
from shmps.runtime.meetings import pour
from shmps.runtime.plan import Plan
from shmps.runtime.queues import serve
from shmps.runtime.session import SYNC, Session
from shmps.runtime.worker import Worker


def run(plan: Plan, rank: int, launcher: Link, scheduler: Link) -> None:
    session = Session(plan, rank, is_server=False, fail=launcher.fail)
    session.context.serve = serve.entry
    session.context.pour = pour.entry if session.context.mode == SYNC else 0
    record: dict[str, Any] = {}
    if span := plan.records[rank]:
        from shmps.checkpoints import plain

        record = plain.loads(session.payload.read(*span))
    worker = Worker(session, launcher, scheduler, record)
    if not record.get("skip"):
        function, args = payload.unpack(session.payload, plan.function)
        _stand_in_for_main(function)
        refusal = "what the job's function returned cannot be sent back"
        launcher.send(("returned", payload.pickle_value(function(worker, *args), refusal)))
    if trouble := cache.trouble():
        launcher.send(("cache", trouble))
    sys.stdout.flush()
    worker._finish()
    launcher.send(("gone",))


def _stand_in_for_main(function: Any) -> None:
    """The user's script is not run again here. Its functions must still be found by the worker's own children."""
    names = getattr(function, "__globals__", {})
    if names.get("__name__") == "__main__":
        vars(sys.modules["__main__"]).update({name: value for name, value in names.items() if name != "__builtins__"})
