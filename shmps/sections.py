"""The jobs that a section of a TOML file describes. Its keys are the keywords of the Python function."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from shmps import config
from shmps.errors import InputError, unknown_name
from shmps.runtime import rehearsal
from shmps.runtime.events import Logged, Notice
from shmps.settings import JobSettings

_PRINT_SECONDS = 1.0
_ALSO_PLAIN = ("x0", "environment", "delay")


def launch_section(kind: str, settings: Mapping[str, Any]) -> None:
    """`settings` has the section under `kind`, and otherwise those of any job."""
    from shmps.optimizers.named import make_optimizer

    keys, job = dict(settings[kind]), {name: value for name, value in settings.items() if name != kind}
    for name in job.keys() - JobSettings.__struct_fields__:
        raise InputError(f"{name} cannot go with [{kind}]")
    for name in keys.keys() & {*JobSettings.__struct_fields__, "on_event"}:
        raise InputError(f"{name} belongs above [{kind}], not in it")
    if "out" not in job and not rehearsal.is_on():
        raise InputError("the result needs a folder to be saved in: give --out RUN")
    if "optimizer" in keys:
        keys["optimizer"] = make_optimizer(keys["optimizer"])
    files: dict[str, dict[str, Any]] = {}
    for name in keys.keys() & config.SECTIONS[kind]:
        if config.names_python(keys[name]):
            keys[name] = _named_in_file(keys[name], files)
        elif name not in _ALSO_PLAIN:
            raise InputError(f'{name} must be "FILE.py:NAME", not {keys[name]!r}')
    print(_LAUNCHERS[kind](keys, on_event=_Progress(), **job), file=sys.stderr)


def _named_in_file(reference: str, files: dict[str, dict[str, Any]]) -> Any:
    """Each file runs once, so that its functions share its globals."""
    path, _, name = reference.rpartition(":")
    if path not in files:
        files[path] = config.run_file(path)
    if name not in files[path]:
        raise InputError(f"{path}: {unknown_name('name', name, files[path])}")
    return files[path][name]


def _evolve(keys: dict[str, Any], **job: Any) -> str:
    import shmps
    from shmps.optimizers.named import construct, make_rate

    if ("fitness" in keys) == ("environment" in keys):
        raise InputError('[evolve] needs either fitness = "FILE.py:FUNCTION" or environment = "NAME"')
    if (given := keys.pop("environment", None)) is not None:
        keys["fitness"] = construct(shmps.Environment, given if isinstance(given, dict) else {"name": given})
    if "sigma" in keys:
        keys["sigma"] = make_rate(keys["sigma"])
    result = shmps.evolve(**keys, **job)
    best = f"; the best reward was {result.best.reward:.6g}" if result.best else ""
    return (
        f"{result.generations:,} generations of {result.evaluations:,} samples in all ({result.stale:,} stale, "
        f"{result.dropped:,} dropped, {result.failed:,} failed){best}; the centre is saved in {job['out']}"
    )


def _federate(keys: dict[str, Any], **job: Any) -> str:
    import shmps

    if not keys.keys() >= {"client", "weights"}:
        raise InputError('[federate] needs client = "FILE.py:FUNCTION" and weights = "FILE.py:NAME"')
    result = shmps.federate(keys.pop("client"), **keys, **job)
    last = result.history[-1] if result.history else {}
    scores = "".join(f"; {name} {value:.6g}" for name, value in last.items() if name.startswith("eval_"))
    return (
        f"{result.rounds:,} rounds ({result.failed:,} failed) of {result.updates:,} updates in all "
        f"({result.dropouts:,} dropouts, {result.refused:,} refused){scores}; the model is saved in {job['out']}"
    )


_LAUNCHERS: dict[str, Callable[..., str]] = {"evolve": _evolve, "federate": _federate}


class _Progress:
    """A line a second at most, but always the first that has a new name in it."""

    def __init__(self) -> None:
        self._next, self._names = 0.0, set[str]()

    def __call__(self, event: Logged | Notice) -> None:
        if isinstance(event, Notice):
            print(event.text, file=sys.stderr)
        elif time.monotonic() >= self._next or event.values.keys() - self._names:
            self._next, self._names = time.monotonic() + _PRINT_SECONDS, self._names | event.values.keys()
            print(", ".join(f"{name} {value:.7g}" for name, value in event.values.items()), file=sys.stderr)
