"""One set of settings for flags, TOML files and Python keywords, and the job that they describe.

Each setting is defined once, as a field of one of the GROUPS. Nothing heavy is imported until a job runs.
"""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import inspect

from shmps.data.settings import DataSettings
from shmps.errors import InputError, unknown_name
from shmps.models.settings import TrainingSettings
from shmps.settings import RESTARTS, JobSettings

if TYPE_CHECKING:
    import shmps
    from shmps.runtime.events import Logged, Notice

GROUPS = (TrainingSettings, DataSettings, JobSettings)
PATHS = ("train", "valid", "out", "start_from")
SPELLINGS = {"start_from": "from"}  # which Python keeps for itself
SECTIONS = {  # with the keys that may be FILE.py:NAME
    "evolve": ("fitness", "setup", "x0", "environment"),
    "federate": ("client", "weights", "setup", "evaluate", "aggregate", "delay"),
}


class Setting(NamedTuple):
    name: str
    group: type
    annotation: Any
    kind: inspect.Type  # without None and metadata
    default: Any
    description: str

    @property
    def flag(self) -> str:
        return "--" + SPELLINGS.get(self.name, self.name).replace("_", "-")

    @property
    def is_list(self) -> bool:
        return isinstance(self.kind, inspect.VarTupleType)

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(map(str, self.kind.values)) if isinstance(self.kind, inspect.LiteralType) else ()

    def convert(self, given: Any) -> Any:
        """Check a value. One item may stand for a list, and a number for the column or label that is spelled so."""
        value = given.tolist() if hasattr(given, "tolist") else given  # NumPy's numbers and arrays
        if self.is_list and not isinstance(value, list | tuple):
            value = value.split(",") if isinstance(value, str) and self.name not in PATHS else [value]
        if self.is_list:
            value = [self.spell(item) for item in value if item not in ("", None)]
        elif isinstance(self.kind, inspect.StrType):
            value = self.spell(value)
        try:
            return msgspec.convert(value, self.annotation)
        except msgspec.ValidationError as error:
            reason = f"choose from {', '.join(self.choices)}" if self.choices else str(error).replace("Exp", "exp")
            raise InputError(f"{self.flag[2:]} cannot be {given!r}: {reason}") from None

    def spell(self, value: Any) -> Any:
        if self.name in PATHS:
            return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value
        return str(value).lower() if isinstance(value, int) else value


def describe_field(group: type, field: msgspec.structs.FieldInfo) -> Setting:
    kind, description = inspect.type_info(field.type), ""
    while isinstance(kind, inspect.Metadata | inspect.UnionType):
        if isinstance(kind, inspect.Metadata):
            description = (kind.extra_json_schema or {}).get("description", description)
            kind = kind.type
        else:
            kind = next(member for member in kind.types if not isinstance(member, inspect.NoneType))
    return Setting(field.name, group, field.type, kind, field.default, description)


SETTINGS = {field.name: describe_field(group, field) for group in GROUPS for field in msgspec.structs.fields(group)}


def group_settings(values: Mapping[str, Any]) -> tuple[TrainingSettings, DataSettings, JobSettings]:
    grouped: dict[type, dict[str, Any]] = {group: {} for group in GROUPS}
    for name, value in values.items():
        if name not in SETTINGS:
            raise InputError(unknown_name("setting", name, SETTINGS))
        grouped[SETTINGS[name].group][name] = SETTINGS[name].convert(value)
    return (
        TrainingSettings(**grouped[TrainingSettings]),
        DataSettings(**grouped[DataSettings]),
        JobSettings(**grouped[JobSettings]),
    )


def read_toml(path: str) -> dict[str, Any]:
    """A job file's settings by their Python names, with `function` and `tables` if it has them."""
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            document = tomllib.loads(file.read())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    try:
        return dict(read_key(key, value, os.path.dirname(path)) for key, value in document.items())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_key(key: str, value: Any, folder: str) -> tuple[str, Any]:
    def beside(path: str) -> str:
        joined = os.path.join(folder, path)
        tidy = os.path.normpath(joined)  # which is another place if `..` follows a link
        return tidy if os.path.realpath(tidy) == os.path.realpath(joined) else joined

    name = {spelling: name for name, spelling in SPELLINGS.items()}.get(key, key.replace("-", "_"))
    if name == "tables":
        return name, value
    if name in SECTIONS:
        if not isinstance(value, dict):
            raise InputError(f"{name} must be a section: [{name}]")
        keys = {key.replace("-", "_"): each for key, each in value.items()}
        return name, keys | {key: beside(keys[key]) for key in SECTIONS[name] if names_python(keys.get(key))}
    if name == "function":
        return name, beside(str(value))
    if name not in SETTINGS:
        raise InputError(unknown_name("key", key, [*SETTINGS, "function", "tables", *SECTIONS]))
    value = SETTINGS[name].convert(value)
    if name in PATHS:
        value = beside(value) if isinstance(value, str) else tuple(map(beside, value))
    return name, value


def names_python(value: Any) -> bool:
    return isinstance(value, str) and ".py:" in value


def train(**settings: Any) -> "shmps.Result":
    """Train a built-in model. The keywords are the flags of `shmps launch`, with `start_from` for `--from`."""
    return launch_training(settings, wants_weights=True)


def launch_training(settings: Mapping[str, Any], wants_weights: bool, quiet: bool = False) -> "shmps.Result":
    training, data, job = group_settings({"restarts": RESTARTS, **settings})
    if not training.train:
        raise InputError("there is nothing to train on: give --train FILE")
    from shmps.runtime import rehearsal
    from shmps.runtime.processes import Crew

    # The children start up while this process imports NumPy and reads its sample of the data.
    with (
        nullcontext()
        if job.hosts or rehearsal.is_on()
        else Crew(job.resolved(), modules=("shmps.models.loop", "numpy.random")) as crew
    ):
        from shmps.cache import folder
        from shmps.models.training import train_model

        with folder.limited("off" if job.no_cache else None):
            return train_model(training, data, job, quiet, _crew=crew, _wants_weights=wants_weights)


def launch_function(function: str, tables: Any = None, **settings: Any) -> "shmps.Result":
    """Run FILE.py:FUNCTION in each worker. The tables are as TOML has them, or else the file's own `tables`."""
    *_, job = group_settings(settings)
    for name in settings:
        if SETTINGS[name].group is not JobSettings:
            raise InputError(f"{SETTINGS[name].flag} is for the built-in models, not for {function}")
    run, found = load_job(function, tables)
    import shmps

    return shmps.launch(run, found, on_event=print_event, **{name: getattr(job, name) for name in settings})


def explain_cache(function: str | None = None, tables: Any = None, **settings: Any) -> list[str]:
    """What a launch would find in the cache, which this leaves as it is."""
    from shmps.cache import folder
    from shmps.models.explanation import explain_training
    from shmps.runtime.built import explain_build
    from shmps.runtime.launcher import job_kernels
    from shmps.tables.specs import check_tables

    for kind in settings.keys() & SECTIONS:
        raise InputError(f"a job with [{kind}] keeps only kernels in the cache, so there is nothing to explain")
    training, data, job = group_settings(settings)
    if not function and not training.train:
        raise InputError("there is no job to explain: give JOB.toml, FILE.py:FUNCTION or --train FILE")
    with folder.limited("off" if job.no_cache else "look"):
        if not function:
            return explain_training(training, data, job.resolved())
        specs = check_tables(load_job(function, tables)[1])
        return explain_build(specs, job_kernels(specs, job.resolved()))


def load_job(function: str, tables: Any) -> tuple[Callable[..., Any], Mapping[str, Any]]:
    declared = None if tables is None else make_tables(tables)
    path, run, names = load_function(function)
    if not isinstance(found := declared or names.get("tables"), Mapping):
        raise InputError(f"{path} has no dict named tables: define one, or use a TOML file with [tables.NAME]")
    return run, found


def load_function(function: str) -> tuple[str, Callable[..., Any], dict[str, Any]]:
    """Gives the file's path, the function and all the file's names."""
    path, colon, name = function.rpartition(":")
    if not colon or not path.endswith(".py"):
        raise InputError(f"{function} is neither JOB.toml nor FILE.py:FUNCTION")
    names = run_file(path)
    if not callable(names.get(name)):
        raise InputError(f"{path}: {unknown_name('function', name, names)}")
    return path, names[name], names


def run_file(path: str) -> dict[str, Any]:
    """As Python would, but not as `__main__`."""
    import runpy

    if not os.path.isfile(path):
        raise InputError(f"cannot read {path}: no such file")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    return runpy.run_path(path, run_name="__shmps_job__")


def make_tables(tables: Any) -> "dict[str, shmps.Dense | shmps.Sparse]":
    if not isinstance(tables, dict) or not all(isinstance(keys, dict) for keys in tables.values()):
        raise InputError("tables must be given as sections named [tables.NAME]")
    made = {}
    for name, keys in tables.items():
        try:
            made[name] = make_table(dict(keys))
        except InputError as error:
            raise InputError(f"[tables.{name}]: {error}") from None
    return made


def make_table(keys: dict[str, Any]) -> "shmps.Dense | shmps.Sparse":
    import shmps
    from shmps.optimizers.named import construct, make_optimizer

    if ("shape" in keys) == ("dim" in keys):
        raise InputError("give either shape, for a dense table, or dim, for a sparse one")
    if "optimizer" in keys:
        keys["optimizer"] = make_optimizer(keys["optimizer"])
    table: shmps.Dense | shmps.Sparse = construct(shmps.Dense if "shape" in keys else shmps.Sparse, keys)
    return table


def print_event(event: "Logged | Notice") -> None:
    from shmps.runtime.events import Notice

    if isinstance(event, Notice):
        print(event.text, file=sys.stderr)
    else:
        values = ", ".join(f"{name} {value:.6g}" for name, value in event.values.items())
        print(f"worker {event.rank}, step {event.step}: {values}", file=sys.stderr)
