"""Starting a job that has a pool."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shmps.errors import InputError, unknown_name
from shmps.kernels import Kernel
from shmps.runtime.job import Job, listener, run_to_the_end
from shmps.runtime.launcher import Launcher, PoolOrder
from shmps.runtime.payload import Payload
from shmps.runtime.pool import slots
from shmps.runtime.rehearsal import Rehearsed
from shmps.runtime.result import Result
from shmps.settings import RESTARTS, JobSettings, Settings
from shmps.tables.specs import TableSpec

MEANINGLESS = ("staleness", "servers_only", "snapshot_every", "hosts", "ray_address", "exchange_every", "row_mean")


def split_settings(given: dict[str, Any], *groups: type[Settings]) -> list[Any]:
    """Takes each group's settings out of `given`, and leaves those of any job."""
    known = [*JobSettings.__struct_fields__, *(name for group in groups for name in group.__struct_fields__)]
    for name in given.keys() - known:
        raise InputError(unknown_name("setting", name, known))
    return [
        group.checked(**{name: given.pop(name) for name in group.__struct_fields__ if name in given})
        for group in groups
    ]


def pool_settings(caller: str, given: Mapping[str, Any]) -> JobSettings:
    """One thread unless told: BLAS sums differ with their number, which must not follow from the workers'."""
    for name in MEANINGLESS:
        if name in given:
            raise InputError(f"{caller} has no use for {name}")
    settings = JobSettings.checked(**{"restarts": RESTARTS, "threads": 1, **given}).resolved()
    if settings.mode == "bounded":
        raise InputError(f"{caller} has the modes sync and async")
    return settings


def task_payload(function: Any, serve: Callable[..., Any], setup: Any, args: Sequence[Any]) -> Payload:
    """The user's function gets `args`; or with a `setup`, what `setup(*args)` gave in its worker."""
    if not (setup is None or callable(setup)):
        raise InputError(f"setup must be callable, not {type(setup).__name__}")
    return Payload(function, (serve, setup, *args) if isinstance(args, tuple | list) else args)


def launch_pool(
    coordinate: Callable[..., Any],
    tables: Mapping[str, TableSpec],
    order: PoolOrder,
    settings: JobSettings,
    kernels: Iterable[Kernel[Any, Any]],
    args: Sequence[Any],
    about: Any,
    on_event: Any,
    limits: Settings,
) -> Result:
    """Runs `coordinate(coordinator, *args)` in the scheduler. Its steps are sync, whatever the mode of its tasks."""
    kernels = [*kernels, *slots.KERNELS]
    launcher = Launcher(Payload(coordinate, args), tables, settings, kernels, about, listener(on_event), True, order)

    def start() -> Job:
        launcher.begin(None)
        return Job(launcher)

    try:
        return run_to_the_end(start)
    except Rehearsed as rehearsed:
        rehearsed.limits = limits
        raise
