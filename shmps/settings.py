"""The settings of any job. `launch`'s keywords, the command line's flags and TOML's keys are all these fields."""

import os
from typing import Annotated, Any, Literal, Self, get_args, get_type_hints

import msgspec
from msgspec import Meta

from shmps.errors import InputError

MOST_PROCESSES = 1024
RESTARTS = 3  # where shmps itself keeps all of a job's state


def count(description: str, least: int = 1, most: int = 2**62) -> Meta:
    return Meta(ge=least, le=most, description=description)


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    @classmethod
    def checked(cls, **values: Any) -> Self:
        """From Python values, where paths and NumPy's numbers are fine too."""
        for name, value in values.items():
            if name not in cls.__struct_fields__:
                raise InputError(f"unknown setting {name!r}: choose from {', '.join(cls.__struct_fields__)}")
            if isinstance(value, os.PathLike):
                values[name] = os.fspath(value)
            elif getattr(value, "shape", None) == ():
                values[name] = value.item()
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            reason, _, name = str(error).rstrip("`").partition(" - at `$.")
            choices = get_args(get_type_hints(cls)[name]) if "enum" in reason else ()
            reason = f"choose from {', '.join(choices)}" if choices else reason.replace("Exp", "exp")
            raise InputError(f"{name} cannot be {values[name]!r}: {reason}") from None


class JobSettings(Settings, frozen=True, kw_only=True):
    workers: Annotated[int, count("Worker processes. Default: one for each usable CPU.", 1, MOST_PROCESSES)] | None = (
        None
    )
    servers: (
        Annotated[int, count("Server processes. Default: one for every four spare CPUs, 1 to 8.", 1, MOST_PROCESSES)]
        | None
    ) = None
    threads: Annotated[int, count("BLAS and OpenMP threads in each worker. Default: its share of the CPUs.")] | None = (
        None
    )
    mode: Annotated[
        Literal["sync", "async", "bounded"],
        Meta(description="sync repeats bit for bit; async never waits; bounded waits only past --staleness."),
    ] = "sync"
    staleness: Annotated[int, count("In bounded mode, the most steps that a worker may lead the slowest.", 0)] = 4
    seed: Annotated[int, count("Seeds initial weights, shuffles and each worker's generator.", 0, 2**63 - 1)] = 0
    servers_only: Annotated[bool, Meta(description="Queue every request for the servers: workers apply none.")] = False
    out: Annotated[str, Meta(min_length=1, description="The run folder, for checkpoints and the model.")] | None = None
    overwrite: Annotated[bool, Meta(description="Replace the run that is already in --out.")] = False
    resume: Annotated[bool, Meta(description="Continue the run in --out from its newest sound checkpoint.")] = False
    start_from: Annotated[str, Meta(description="Start with the tables of this earlier run.")] | None = None
    checkpoint_every: Annotated[int, count("Steps between checkpoints. Default: go by time.")] | None = None
    checkpoint_seconds: Annotated[
        float,
        Meta(gt=0, description="Seconds between checkpoints, stretched where they would cost over 3% of the run."),
    ] = 30.0
    keep: Annotated[int, count("Checkpoints to keep on disk, besides the best.")] = 2
    snapshot_every: Annotated[int, count("Steps between numbered snapshots. Default: when a reader asks.")] | None = (
        None
    )
    keep_snapshots: Annotated[int, count("Numbered snapshots to keep in shared memory.")] = 3
    restarts: Annotated[
        int, count("Times to recover from a dead process. Default: 3; for your own loop on one host, 0.", 0)
    ] = 0
    no_cache: Annotated[bool, Meta(description="Neither read nor write the cache of kernels and data.")] = False
    hosts: Annotated[int, count("Nodes of a Ray cluster to run on, each with --workers.", 1, MOST_PROCESSES)] | None = (
        None
    )
    ray_address: Annotated[str, Meta(min_length=1, description="The cluster's HOST:PORT, or auto.")] | None = None
    exchange_every: Annotated[int, count("Steps between the hosts' exchanges.")] = 100
    row_mean: Annotated[
        Literal["touching", "all"], Meta(description="The hosts over which a sparse row's changes are averaged.")
    ] = "touching"

    @classmethod
    def checked(cls, **values: Any) -> Self:
        return super().checked(**({"restarts": RESTARTS} if values.get("hosts") else {}) | values)

    @property
    def all_workers(self) -> int:
        return (self.workers or 1) * (self.hosts or 1)

    def resolved(self) -> Self:
        """With every count filled in, and combinations checked."""
        from shmps.linux import usable_cpus

        if self.resume and self.overwrite:
            raise InputError("resume and overwrite contradict each other")
        if self.resume and self.out is None:
            raise InputError("resume needs out, the run folder to continue")
        if self.ray_address and not self.hosts:
            raise InputError("ray_address needs hosts, the number of nodes to run on")
        cpus = max(1, usable_cpus() // (1 if self.ray_address or "RAY_ADDRESS" in os.environ else self.hosts or 1))
        workers = self.workers or min(cpus, MOST_PROCESSES)
        servers = self.servers or max(1, min(8, (cpus - workers) // 4))
        threads = self.threads or max(1, cpus // workers)
        return msgspec.structs.replace(self, workers=workers, servers=servers, threads=threads)
