"""`start` and `launch`, on this host or on several."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from shmps.errors import InputError
from shmps.kernels import Kernel
from shmps.runtime.events import Logged, Notice
from shmps.runtime.job import Job, listener, run_to_the_end
from shmps.runtime.launcher import Launcher
from shmps.runtime.payload import Payload
from shmps.runtime.processes import Crew
from shmps.runtime.result import Result
from shmps.settings import JobSettings
from shmps.tables.specs import TableSpec, check_tables


def start(
    fn: Callable[..., Any],
    tables: Mapping[str, TableSpec],
    *,
    args: Sequence[Any] = (),
    kernels: Iterable[Kernel[Any, Any]] = (),
    about: Any = None,
    on_event: Callable[[Logged | Notice], None] | None = None,
    _crew: Crew | None = None,
    _wants_weights: bool = True,
    _open_payload: Callable[[ExitStack], Payload] | None = None,
    **settings: Any,
) -> Job:
    """As `launch`, without waiting."""
    # The built-in models start their processes before they read any data, may have no use for a copy of the weights,
    # and open their files again on each host.
    hear, resolved, specs = listener(on_event), JobSettings.checked(**settings).resolved(), check_tables(tables)
    if resolved.hosts:
        if not find_spec("ray"):
            raise InputError("several hosts need Ray: pip install 'shmps[ray]'")
        from shmps.ray.driver import Driver

        (driver := Driver(Payload(fn, args), _open_payload, specs, resolved, kernels, about, hear)).begin()
        return Job(driver)
    launcher = Launcher(Payload(fn, args), specs, resolved, kernels, about, hear, _wants_weights, None)
    launcher.begin(_crew)
    return Job(launcher)


def launch(fn: Callable[..., Any], tables: Mapping[str, TableSpec], **options: Any) -> Result:
    """Runs `fn(worker, *args)` in each worker process, with `tables` in shared memory, and waits for the result.

    The options are `args`, the fields of `JobSettings` (`workers`, `servers`, `mode`, `seed`, `out`, `resume` and
    more), `about` (JSON to keep with the model), `on_event` (called with each `Logged` and `Notice`), and `kernels`
    (to compile beforehand).
    """
    return run_to_the_end(lambda: start(fn, tables, **options))
