"""Runs compiler processes, one for each CPU, and feeds them kernels."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe, wait
from typing import cast

from shmps.linux import usable_cpus

_MOST_COMPILERS = 8  # each pays for importing numba, and takes some 200 MB


def _start(stack: ExitStack) -> Connection:
    ours, theirs = Pipe()
    # numba's own optimisation would run again for each helper; the compiler optimises the finished module once.
    settings = {"NUMBA_OPT": "0", "NUMBA_LOOP_VECTORIZE": "0", "OPENBLAS_NUM_THREADS": "1"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "shmps.kernels.compiler", str(theirs.fileno())],
            env=inherited | settings | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            process_group=0,
        )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return stack.enter_context(ours)


def compile_all(pickled_kernels: list[bytes]) -> Iterator[tuple[int, bytes]]:
    """Gives each kernel's position and object code, as they finish."""
    waiting = list(enumerate(pickled_kernels))
    with ExitStack() as stack:
        idle = [_start(stack) for _ in range(min(len(waiting), usable_cpus(), _MOST_COMPILERS))]
        busy: dict[Connection, int] = {}
        while waiting or busy:
            while idle and waiting:
                compiler = idle.pop()
                busy[compiler], message = waiting.pop(0)
                compiler.send_bytes(message)
            idle = cast(list[Connection], wait(list(busy)))
            for compiler in idle:
                if isinstance(answer := compiler.recv(), str):
                    raise RuntimeError(f"a kernel did not compile:\n{answer}")
                yield busy.pop(compiler), answer
