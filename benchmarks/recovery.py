"""Snapshots, checkpoints and recovery, for two sync workers on a 2 GB model: 16 weights a row, under Adagrad.

A pause is the longest time between two steps while a copy is taken. A snapshot copies the weights and a checkpoint the
optimizer's state too; each stands beside one plain copy of as many bytes, between buffers that were already touched.
The first ones also wait for new memory. Recovery lasts from a worker's SIGKILL to the first log of steps.
Throughput is from the first step until the first default checkpoint, the dearest, is on disk; it is run once.
"""

import functools
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import shmps
from benchmarks.harness import Comparison, Figures, Trial
from shmps.checkpoints.folder import RunFolder
from shmps.runtime.events import Logged

WIDTH, BATCH = 16, 2000
MODEL_BYTES = 2_000_000_000
COPIES = 5  # of each kind. The first three snapshots and two checkpoints take new memory
RECOVERY_ALLOWANCE = 3.0


def tables(size: int) -> dict[str, Any]:
    return {"e": shmps.Sparse(WIDTH, size // (8 * WIDTH), optimizer=shmps.Adagrad(0.01))}


def loop(worker: Any, size: int) -> None:
    """Every 50 ms it logs the time, its steps, and the longest gap between two of them."""
    gradient, longest = np.ones((BATCH, WIDTH), "f4"), 0.0
    last = logged = time.monotonic()
    while True:
        ids = worker.rng.integers(size // (8 * WIDTH), size=BATCH)
        worker.pull("e", ids)
        worker.push("e", gradient, ids)
        worker.step()
        longest, last = max(longest, (now := time.monotonic()) - last), now
        if worker.rank == 0 and now > logged + 0.05:
            worker.log(time=now, gap=longest, pid=os.getpid())
            longest, logged = 0.0, now


class Log(list[Logged]):
    def hear(self, event: Any) -> None:
        if isinstance(event, Logged):
            self.append(event)

    def next(self) -> Logged:
        count, deadline = len(self), time.monotonic() + 120
        while len(self) == count:
            assert time.monotonic() < deadline, "the job makes no steps"
            time.sleep(0.005)
        return self[count]

    def longest_gap(self, action: Any) -> float:
        self.next()
        first = len(self)
        action()
        self.next()
        self.next()
        return max(each.values["gap"] for each in self[first:])


def snapshots(size: int) -> Figures:
    log = Log()
    with shmps.start(loop, tables(size), args=(size,), workers=2, on_event=log.hear) as job:
        gaps = [log.longest_gap(job.snapshot) for _ in range(COPIES + 2)]
    return {"s first snapshot": gaps[0], "s snapshot": statistics.median(gaps[3:])}


def cuts_and_recovery(size: int) -> Figures:
    """With restarts and no run folder, so that the disk does not set the pace."""

    def next_cut() -> None:
        before = segments.numbers("cut")
        while max(segments.numbers("cut"), default=0) == max(before, default=0):
            time.sleep(0.005)

    log, options = Log(), {"workers": 2, "restarts": 1, "checkpoint_seconds": 0.1}
    with shmps.start(loop, tables(size), args=(size,), on_event=log.hear, **options) as job:
        segments = job._launcher.segments
        gaps = [log.longest_gap(next_cut) for _ in range(COPIES)]
        old, killed = job.pids["worker 0"], time.monotonic()
        os.kill(old, signal.SIGKILL)
        while (entry := log.next()).values["pid"] == old:
            pass
    recovery = entry.values["time"] - killed
    return {"s first checkpoint": gaps[0], "s checkpoint": statistics.median(gaps[2:]), "s recovery": recovery}


@functools.cache
def throughput(size: int) -> tuple[Figures, Figures]:
    """With the checkpoint, and before any work on it began. One run gives both, since two would differ by more."""
    log = Log()
    with (
        tempfile.TemporaryDirectory(dir=Path.cwd()) as folder,
        shmps.start(loop, tables(size), args=(size,), on_event=log.hear, workers=2, out=folder) as job,
    ):
        first, segments = log.next(), job._launcher.segments
        while "spare" not in segments.parts() and not segments.numbers("cut"):
            undisturbed = log[-1]
            time.sleep(0.1)
        while not RunFolder(folder).numbers():
            time.sleep(0.1)
        last = log.next()
    with_it, without = (
        {"steps/s": (end.step - first.step) / (end.values["time"] - first.values["time"])}
        for end in (last, undisturbed)
    )
    return with_it, without


def plain_copy(size: int) -> Figures:
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)

    def seconds(count: int) -> float:
        start = time.monotonic()
        target[:count] = source[:count]
        return time.monotonic() - start

    weights, whole = (statistics.median(seconds(count) for _ in range(3)) for count in (size // 2, size))
    return {
        **dict.fromkeys(("s first snapshot", "s snapshot"), weights),
        **dict.fromkeys(("s first checkpoint", "s checkpoint"), whole),
        "s recovery": RECOVERY_ALLOWANCE + whole,
    }


def comparisons(quick: bool) -> list[Comparison]:
    size = MODEL_BYTES // 10 if quick else MODEL_BYTES
    copy, allowed = Trial("plain copy", plain_copy, (size,)), Trial("3 s and a plain copy", plain_copy, (size,))
    readers, cuts = Trial("shmps", snapshots, (size,)), Trial("shmps", cuts_and_recovery, (size,))
    saving, unsaved = (
        Trial("shmps", lambda: throughput(size)[0]),
        Trial("before the checkpoint", lambda: throughput(size)[1]),
    )
    return [
        Comparison("recovery/snapshot", "s snapshot", readers, copy, floor=1.5),
        Comparison("recovery/snapshot", "s first snapshot", readers, copy),
        Comparison("recovery/checkpoint", "s checkpoint", cuts, copy, floor=1.5),
        Comparison("recovery/checkpoint", "s first checkpoint", cuts, copy),
        Comparison("recovery/checkpoint", "s recovery", cuts, allowed, floor=1),
        Comparison("recovery/throughput", "steps/s", saving, unsaved, floor=0.95),
    ]
