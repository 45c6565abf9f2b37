"""Optimizers and schedules as plain keys, the way a TOML file or a run folder has them."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from shmps.errors import InputError
from shmps.optimizers.schedules import SCHEDULES
from shmps.optimizers.settings import OPTIMIZERS, Optimizer


def make_optimizer(given: Any) -> Optimizer:
    if isinstance(given, dict) and "lr" in given:
        given = {**given, "lr": make_rate(given["lr"])}
    optimizer: Optimizer = make_named("optimizer", given, OPTIMIZERS)
    return optimizer


def make_rate(given: Any) -> Any:
    """A number stays as it is."""
    return make_named("schedule", given, SCHEDULES) if isinstance(given, dict) else given


def as_keys(value: Any) -> Any:
    """What `make_optimizer` or `make_rate` would make this from. A function of the user's gives None."""
    if type(value) in (*OPTIMIZERS.values(), *SCHEDULES.values()):
        return {"name": type(value).__name__} | {name: as_keys(each) for name, each in vars(value).items()}
    return None if callable(value) else value


def make_named(what: str, given: Any, kinds: Mapping[str, Any]) -> Any:
    """From a name, or from keys that include one. `lazy_adam` and `LazyAdam` are the same."""
    keys = dict(given) if isinstance(given, dict) else {"name": given}
    name = keys.pop("name", "")
    for known, kind in kinds.items():
        if known.lower() == str(name).lower().replace("_", "").replace("-", ""):
            return construct(kind, keys)
    raise InputError(f"unknown {what} {name!r}: choose from {', '.join(kinds)}")


def construct(kind: Any, keys: dict[str, Any]) -> Any:
    parameters = signature(kind).parameters
    for key in keys:
        if key not in parameters:
            raise InputError(f"unknown key {key!r}: {kind.__name__} takes {', '.join(parameters)}")
    try:
        return kind(**keys)
    except TypeError as error:
        raise InputError(f"{kind.__name__} cannot be made from {keys}: {error}") from None
