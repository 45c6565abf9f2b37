"""`Evolution`: the strategy for rewards that come from outside, in any order and from any process."""

import fcntl
import os
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from shmps.checkpoints import plain
from shmps.checkpoints.folder import RunFolder
from shmps.errors import InputError, RunFolderError
from shmps.evolution import noise
from shmps.evolution.evaluation import as_reward
from shmps.evolution.problem import SIGMA, THETA, Problem
from shmps.evolution.settings import MOST_POPULATION, StrategySettings
from shmps.evolution.strategy import COUNTS, Best, Strategy
from shmps.kernels import build
from shmps.memory import Arena
from shmps.optimizers import Optimizer
from shmps.optimizers.named import make_optimizer, make_rate
from shmps.optimizers.settings import Rate
from shmps.runtime.budget import table_bytes
from shmps.runtime.events import Notice
from shmps.runtime.job import print_notice
from shmps.runtime.journal import log_search
from shmps.runtime.origin import Origin, identify
from shmps.settings import JobSettings
from shmps.snapshots.recovery import Cut
from shmps.tables.handles import kernels_for
from shmps.tables.local import LocalTables, update_alone

_KIND = "ask and tell"
_WHOLE = ("generation", *COUNTS)


class Sample(NamedTuple):
    key: int
    version: int
    theta: Any


class Evolution:
    """`ask` for samples, and `tell` their rewards. The centre moves each time that `population` of them are in.

    Once it is saved or opened, each call reads what other processes did to the folder, and writes its own change.
    `keep` is the most versions of the centre that it holds, the current one included. Older samples are dropped.
    """

    def __init__(
        self,
        x0: Any,
        *,
        sigma: Rate = SIGMA,
        optimizer: Optimizer | None = None,
        seed: int = 0,
        keep: int = 8,
        **settings: Any,
    ) -> None:
        self._job = JobSettings.checked(workers=1, seed=seed, keep=keep)
        self._problem, centre = Problem.checked(x0, sigma, optimizer, StrategySettings.checked(**settings))
        self._specs, size = {THETA: centre}, self._problem.size
        about = {_KIND: self._problem.about() | {"keep": self._job.keep}}
        self._identity = identify(self._specs, self._job, about, {})
        build([*kernels_for(centre), *noise.KERNELS, update_alone])
        table = np.empty(noise.table_length(size), np.float32)
        self._noise = noise.Noise(table, size, self._job.seed, self._problem.settings.mirrored)
        self._noise.fill()
        self._folder: RunFolder | None = None
        self._id: str | None = None  # of the search, once it has a folder
        self._stamp: Any = None  # of the folder, as it was last read or written
        self._load()

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Continues what `save` left there."""
        run = RunFolder(folder)
        run.marker()
        with _locked(run):
            saved = run.model()
            job = saved.manifest["job"]
            if not isinstance(job["about"], dict) or _KIND not in job["about"]:
                raise RunFolderError(f"{folder} was not saved by shmps.Evolution: shmps.load reads any run")
            keys = job["about"][_KIND]
            keys |= {"sigma": make_rate(keys["sigma"]), "optimizer": make_optimizer(keys["optimizer"])}
            opened = cls(np.zeros(saved.forms[THETA].shape, np.float32), seed=job["seed"], **keys)
            opened._folder = run
            opened._load()
        return opened

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Makes it a run folder, which from now on always holds this search."""
        run, about = RunFolder(folder), self._problem.about()
        if about["sigma"] is None or about["optimizer"].get("lr", 0) is None:
            raise InputError("a function cannot be saved: use shmps.Linear, Cosine or Exponential as the schedule")
        if self._folder and self._folder.root.resolve() == run.root.resolve():
            return
        with self._turn(), run.claimed("none", resume=False, overwrite=overwrite), _locked(run):
            self._write(run, logged=0)
            self._folder = run

    def ask(self, count: int | None = None) -> list[Sample]:
        """So many new samples around the current centre: by default, a population."""
        count = self._problem.settings.population if count is None else count
        if not isinstance(count, int | np.integer) or not 0 <= count <= MOST_POPULATION:
            raise InputError(f"count must be a whole number from 0 to {MOST_POPULATION:,}, not {count!r}")
        with self._turn(changes=True) as strategy:
            return [
                Sample(key, strategy.version, strategy.point(key, strategy.version)) for key in strategy.ask(int(count))
            ]

    def tell(self, samples: Any, rewards: Any = None) -> None:
        """A sample or its key with a reward, a list of each, or a dict from keys to rewards. NaN says that one failed.

        An unknown or repeated sample is refused alone: the others are taken, and InputError then names it.
        """
        refusals = []
        pairs = _paired(samples, rewards)
        with self._turn(changes=True) as strategy:
            for sample, reward in pairs:
                try:
                    strategy.tell(self._pending_key(sample), as_reward(reward))
                except InputError as error:
                    refusals.append(str(error))
            if strategy.gathered >= self._problem.settings.population:
                strategy.history.add(strategy.update())
        if refusals:
            more = f", and {len(refusals) - 3} more" * (len(refusals) > 3)
            taken = f"; the other {len(pairs) - len(refusals)} were taken" * (len(pairs) > len(refusals))
            raise InputError("; ".join(refusals[:3]) + more + taken)

    def update(self) -> None:
        """Moves the centre now, by the rewards that are in."""
        with self._turn(changes=True) as strategy:
            strategy.history.add(strategy.update(everything=True))

    def pending(self) -> list[Sample]:
        """The samples that are still out, and whose rewards would still count."""
        with self._turn() as strategy:
            young = ((key, version) for key, version in strategy.pending.items() if version in strategy.versions())
            return [Sample(key, version, strategy.point(key, version)) for key, version in young]

    @property
    def centre(self) -> Any:
        with self._turn():
            return self._tables.weights(THETA).copy()

    @property
    def generations(self) -> int:
        with self._turn() as strategy:
            return strategy.version

    @property
    def best(self) -> Best | None:
        with self._turn() as strategy:
            return (best := strategy.best) and best._replace(theta=best.theta.copy())

    @property
    def counts(self) -> dict[str, int]:
        """Of evaluations, and of stale, dropped and failed samples."""
        with self._turn() as strategy:
            return {name: strategy.counts[name] for name in COUNTS}

    @property
    def history(self) -> list[dict[str, float]]:
        with self._turn() as strategy:
            return strategy.history.entries(_WHOLE)

    def _pending_key(self, sample: Any) -> int:
        key, strategy = sample.key if isinstance(sample, Sample) else sample, self._strategy
        key = int(key) if isinstance(key, str) and key.isdecimal() else key  # as JSON's keys are
        if not isinstance(key, int | np.integer) or isinstance(key, bool) or not 0 <= key < strategy.next_key:
            raise InputError(f"sample {key!r} is unknown")
        if key not in strategy.pending:
            raise InputError(f"sample {key} has been told already")
        if isinstance(sample, Sample) and sample.version != strategy.pending[int(key)]:
            raise InputError(f"sample {key} of version {sample.version} is unknown")
        return int(key)

    @contextmanager
    def _turn(self, changes: bool = False) -> Iterator[Strategy]:
        if self._folder is None:
            yield self._strategy
            return
        with _locked(self._folder):
            if self._stamp != _stamp_of(self._folder):
                self._load()
            if changes:
                self._stamp = None  # if the change is not written, the next turn forgets it
            version = self._strategy.version
            yield self._strategy
            if changes:
                self._write(self._folder, logged=version)

    def _load(self) -> None:
        origin = Origin(self._specs, self._job, self._identity, lambda text: print_notice(Notice(text)))
        origin.find(self._folder)
        if self._folder and origin.saved is None:
            raise RunFolderError(f"{self._folder.path} has no checkpoint")
        arena = Arena.private(table_bytes({THETA: self._specs[THETA].form}, 1, {}) + (1 << 20))
        saved = plain.loads(record) if (record := origin.cut().records[0]) else {}
        if self._folder and self._id not in (None, saved.get("id")):
            raise RunFolderError(f"{self._folder.path} now holds another search")
        self._id, self._tables = saved.get("id"), LocalTables(origin.create_tables(arena), self._specs, self._job.seed)
        self._strategy = Strategy(self._problem, self._tables, self._noise, self._job.keep - 1, saved)
        self._stamp = self._folder and _stamp_of(self._folder)

    def _write(self, run: RunFolder, logged: int) -> None:
        """The folder's log has the generations up to `logged`."""
        version, self._id = self._strategy.version, self._id or os.urandom(8).hex()
        cut = Cut(run.next_number(), version, None, [version], [plain.dumps(self._strategy.saved() | {"id": self._id})])
        run.save(cut, self._tables.image.arena, None, self._identity, keep=1)
        self._stamp = _stamp_of(run)
        if version > logged:
            log_search(run, self._strategy.history.entries(_WHOLE)[logged - version :])


def _stamp_of(run: RunFolder) -> Any:
    """Numbers only rise, also when a run is overwritten."""
    run.marker()
    return run.numbers()


@contextmanager
def _locked(run: RunFolder) -> Iterator[None]:
    try:
        descriptor = os.open(run.root / "checkpoints", os.O_RDONLY)
    except OSError as error:
        raise RunFolderError(f"cannot read {run.path}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _paired(samples: Any, rewards: Any) -> list[tuple[Any, Any]]:
    if isinstance(samples, Mapping) and rewards is None:
        return list(samples.items())
    if isinstance(samples, Sample | str) or not hasattr(samples, "__iter__"):
        return [(samples, rewards)]
    if isinstance(rewards, Mapping | Set):
        raise InputError("rewards must be in the order of the samples; a dict by key is given alone")
    listed, values = list(samples), list(rewards) if hasattr(rewards, "__iter__") else []
    if len(listed) != len(values):
        raise InputError(f"tell needs a reward for each of the {len(listed)} samples, and got {len(values)}")
    return list(zip(listed, values, strict=True))
