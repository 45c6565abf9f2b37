"""The start of every child process. It imports little, since the scheduler needs little."""

import gc
import importlib
import os
import signal
import sys
import threading
import time
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from shmps import linux
from shmps.segments import hold


class Failure(NamedTuple):
    """An exception on its way to the launcher."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        import traceback

        import cloudpickle

        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
        return cls(pickled, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class Link:
    """A pipe to another process. If that one dies, this one waits for the launcher, which then names the right one."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._sending = connection, threading.Lock()
        os.set_inheritable(hold(connection.fileno()), False)

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Any) -> None:
        try:
            with self._sending:
                self.connection.send(message)
        except OSError:
            wait_for_the_end()

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            wait_for_the_end()

    def ask(self, message: Any) -> Any:
        self.send(message)
        return self.receive()

    def fail(self, error: BaseException) -> NoReturn:
        sys.stdout.flush()
        self.send(Failure.of(error))
        wait_for_the_end()


def wait_for_the_end() -> NoReturn:
    while True:
        time.sleep(60)


def main(rank: int, to_launcher: Connection, others: list[Connection], modules: tuple[str, ...]) -> None:
    """The first of `modules` has the role's `run`."""
    parent = parent_process()
    assert parent is not None
    os.set_inheritable(parent.sentinel, False)
    linux.die_with(parent.sentinel)
    linux.reuse_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    launcher = Link(to_launcher)
    try:
        # These come while the launcher still prepares the job. They make no garbage, so collecting would only delay.
        gc.disable()
        own, *_ = map(importlib.import_module, modules)
        gc.freeze()
        gc.enable()
        plan = launcher.receive()
        if plan.settings.out:
            _checkpoint_on_sigterm(plan.open_control())
        own.run(plan, rank, launcher, *map(Link, others))
    except BaseException as error:
        launcher.fail(error)


def _checkpoint_on_sigterm(control: Any) -> None:
    """Service managers and batch schedulers send it to every process at once."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(control.board, "stop_asked", 1))
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
