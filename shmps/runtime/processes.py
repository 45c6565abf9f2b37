"""Starting and ending a job's processes."""

import io
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from multiprocessing import popen_spawn_posix, reduction, spawn
from multiprocessing.connection import Connection, Pipe
from multiprocessing.context import SpawnProcess, set_spawning_popen
from multiprocessing.util import Finalize
from typing import Any, Self, cast

from shmps.errors import InputError
from shmps.linux import HUGE_PAGE_MALLOC
from shmps.runtime import child
from shmps.segments import hold, release
from shmps.settings import JobSettings

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
# The modules that the workers and the scheduler run, less "shmps." and "_main".
PLAIN, POOLED = ("runtime.worker", "runtime.scheduler"), ("runtime.pool.runner", "runtime.pool.coordinator")
_FILES_FOR_A_CHILD, _OTHER_FILES = 5, 100


class _Spawn(popen_spawn_posix.Popen):
    """multiprocessing's spawn, less what a library cannot afford.

    The stock one runs the host's script again in every child, fixes the host's start method, leaves a tracker process
    behind, and can pass settings only through the host's own environment.
    """

    _fds: list[int]

    def _launch(self, process: Any) -> None:
        message = io.BytesIO()
        set_spawning_popen(self)
        try:
            reduction.dump({"name": process.name, "sys_path": sys.path.copy(), "sys_argv": sys.argv}, message)
            reduction.dump(process, message)
        finally:
            set_spawning_popen(None)
        theirs, lifeline = os.pipe()
        self.sentinel, their_pulse = os.pipe()
        self.finalizer = Finalize(self, _close, (hold(lifeline), self.sentinel))
        command = spawn.get_command_line(pipe_handle=theirs)
        threads = dict.fromkeys(_THREAD_VARIABLES, str(process.threads))
        keep = [(os.POSIX_SPAWN_DUP2, kept, kept) for kept in (*self._fds, theirs, their_pulse)]
        try:
            # In a group of its own, a child is spared the terminal's signals, and its own children end with it.
            self.pid = os.posix_spawn(
                command[0],
                [command[0], "-P", *command[1:]],
                (HUGE_PAGE_MALLOC if process.role == "worker" else {}) | dict(os.environ) | threads,
                file_actions=keep,
                setpgroup=0,
                setsigmask=(),
            )
        finally:
            os.close(theirs)
            os.close(their_pulse)
        with suppress(BrokenPipeError), open(lifeline, "wb", closefd=False) as pipe:
            pipe.write(message.getvalue())


def _close(lifeline: int, sentinel: int) -> None:
    release(lifeline)
    os.close(sentinel)


class Child(SpawnProcess):
    def __init__(self, role: str, rank: int, threads: int, others: list[Connection], main: str, *modules: str) -> None:
        ours, theirs = Pipe()
        name = role if role == "scheduler" else f"{role} {rank}"
        self.role, self.rank, self.threads, self.modules = role, rank, threads, (main, *modules)
        imports = (f"shmps.{main}_main", *modules)
        super().__init__(target=child.main, name=name, args=(rank, theirs, others, imports), daemon=False)
        with theirs:
            self.start()
        self.link = ours

    def start(self) -> None:
        """The stock one refuses a daemonic host, such as a pool's worker, for fear of orphans. Lifelines allow none."""
        self._popen = _Spawn(self)
        self._sentinel = self._popen.sentinel

    def __reduce__(self) -> Any:
        """The child gets a plain process with the platform's start method, and need not import this module."""
        state = {name: value for name, value in vars(self).items() if name.startswith("_")}
        return SpawnProcess, (), state | {"_start_method": None}

    def exit_status(self) -> int | None:
        """Of a child whose pipe has closed. Its own children may keep its sentinel open, so `join` would not do."""
        deadline = time.monotonic() + 1
        while self.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.exitcode

    def manner_of_death(self) -> str:
        if (code := self.exit_status()) is None:
            return "closed its pipe to the launcher"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def cause_of_death(self) -> str:
        return f"{self.name} (pid {self.pid}) {self.manner_of_death()}"

    def kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(cast(int, self.pid), signal.SIGKILL)

    def reap(self) -> None:
        self.join()
        self.link.close()
        with suppress(ValueError):  # the host reaped it
            self.close()


def _allow_open_files(more: int) -> None:
    """The usual soft limit of 1,024 is too low for a worker on each CPU of a large host."""
    needed, (soft, hard) = len(os.listdir("/dev/fd")) + more, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise InputError(f"the job needs {needed:,} open files, and {hard:,} are allowed: raise ulimit -n")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


class Crew:
    """A scheduler, the servers and the workers. The scheduler has a pipe to each worker and to the first server."""

    def __init__(self, settings: JobSettings, modules: tuple[str, ...] = (), mains: tuple[str, str] = PLAIN) -> None:
        """The workers import `modules` while they wait for the job. Those of a pool have no pipe to the scheduler."""
        workers, servers, threads = settings.workers or 1, settings.servers or 1, settings.threads or 1
        self.children: list[Child] = []
        pooled = mains == POOLED
        _allow_open_files(_FILES_FOR_A_CHILD * (workers + servers + 1) + _OTHER_FILES)
        pipes = [Pipe() for _ in range(1 if pooled else workers + 1)]
        try:
            for rank in range(workers):
                others = [] if pooled else [pipes[rank + 1][1]]
                self.children.append(Child("worker", rank, threads, others, mains[0], *modules))
            for rank in range(servers):
                self.children.append(Child("server", rank, 1, [] if rank else [pipes[0][1]], "runtime.server"))
            self.scheduler = Child("scheduler", 0, 1, [end for end, _ in pipes], mains[1])
            self.children.append(self.scheduler)
        except BaseException:
            self.end()
            raise
        finally:
            for pipe in pipes:
                for end in pipe:
                    end.close()
        self.pids = {each.name: cast(int, each.pid) for each in self.children}

    def replace(self, old: Child) -> Child:
        """A pool's worker."""
        old.kill_group()
        new = Child(old.role, old.rank, old.threads, [], *old.modules)
        self.children[self.children.index(old)] = new
        self.pids[new.name] = cast(int, new.pid)
        old.reap()
        return new

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self, grace: float = 0) -> None:
        """Workers get `grace` seconds to exit by themselves, flushing their files and joining their children."""
        deadline = time.monotonic() + grace
        for each in reversed(self.children):
            while each.role == "worker" and each.is_alive() and time.monotonic() < deadline:
                time.sleep(0.002)
            each.kill_group()
        while self.children:
            self.children.pop().reap()
