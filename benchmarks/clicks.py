"""Logistic regression on Criteo-shaped text, with two workers and default settings.

A pass is timed as a whole process, with kernels compiled and the file unseen (but in the system's page cache, as the
peers' files are). Log loss is on a separate test file. Memory is the peak of the whole process tree, leaving out shared
memory and mapped files.
"""

import contextlib
import functools
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.click_data import FOLDER, ROWS, click_file, warm_click_file
from benchmarks.harness import Comparison, Figures, Trial, peer, run

SHMPS = Path(sys.executable).with_name("shmps")
KERNEL_CACHE = FOLDER / "cache"


def launch(folder: Path, train: Path, mode: str = "sync", epochs: int = 1, cache: Path | None = None) -> float:
    """The seconds that the command took."""
    flags = ["--workers", "2", "--train", train, "--label", "label", "--epochs", str(epochs), "--mode", mode]
    start = time.monotonic()
    run([SHMPS, "launch", *flags, "--out", folder / "run"], SHMPS_CACHE_DIR=str(cache or folder / "cache"))
    return time.monotonic() - start


@functools.cache
def compile_kernels(mode: str, epochs: int) -> None:
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        launch(Path(folder), click_file("test", "tsv"), mode, epochs, KERNEL_CACHE)


@contextlib.contextmanager
def fresh_folder(mode: str = "sync", epochs: int = 1) -> Iterator[Path]:
    """A folder with a cache that holds the kernels and has never seen a training file."""
    compile_kernels(mode, epochs)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        shutil.copytree(KERNEL_CACHE, Path(folder, "cache"))
        yield Path(folder)


def one_pass(part: str, mode: str) -> Figures:
    train, test = warm_click_file(part, "tsv"), click_file("test", "tsv")
    with fresh_folder(mode) as folder:
        seconds = launch(folder, train, mode)
        metrics = run([SHMPS, "evaluate", folder / "run", test, "--json"], SHMPS_CACHE_DIR=str(KERNEL_CACHE))
    return {"rows/s": ROWS[part] / seconds, "seconds": seconds, "log loss": json.loads(metrics)["log_loss"]}


def later_epochs(part: str) -> Figures:
    """Epochs three to five, as the difference between two whole runs."""
    train = warm_click_file(part, "tsv")
    seconds = {}
    for epochs in (2, 5):
        with fresh_folder(epochs=epochs) as folder:
            seconds[epochs] = launch(folder, train, epochs=epochs)
    return {"rows/s": 3 * ROWS[part] / (seconds[5] - seconds[2])}


def private_bytes(process: psutil.Process) -> int:
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - memory.shared


def peak_memory(part: str) -> Figures:
    """A run of its own, since sampling takes CPU time from the job."""
    train, peak = click_file(part, "tsv"), 0
    others = set(psutil.Process().children())
    with fresh_folder() as folder, ThreadPoolExecutor(1) as pool:
        job = pool.submit(launch, folder, train)
        while not job.done():
            peak = max(peak, sum(map(private_bytes, set(psutil.Process().children(recursive=True)) - others)))
            time.sleep(0.005)
        job.result()
    return {"MB": peak / 1e6}


def comparisons(quick: bool) -> list[Comparison]:
    part = "small" if quick else "train"
    synchronous, asynchronous = (Trial(f"shmps, {mode}", one_pass, (part, mode)) for mode in ("sync", "async"))
    # Fewer bits make Vowpal Wabbit faster and more make it more exact: each figure is set against the better one.
    faster, more_exact = (peer(f"Vowpal Wabbit, {bits} bits", "vowpal.one_pass", part, bits) for bits in (22, 24))
    xlearn = peer("xLearn", "xlearn_models.later_epochs", part)
    later, scikit = Trial("shmps", later_epochs, (part,)), peer("scikit-learn's SGD", "scikit.later_epochs", part)
    memory, small_memory = (Trial(f"shmps, {ROWS[each]:,} rows", peak_memory, (each,)) for each in (part, "small"))
    return [
        Comparison("clicks/one-pass", "rows/s", synchronous, faster, 2, 4),
        Comparison("clicks/one-pass", "log loss", synchronous, more_exact, 1),
        Comparison("clicks/modes", "seconds", synchronous, asynchronous, 1.3),
        Comparison("clicks/modes", "log loss", synchronous, asynchronous),
        Comparison("clicks/later-epochs", "rows/s", later, xlearn, 3),
        Comparison("clicks/later-epochs", "rows/s", later, scikit, None, 2),
        Comparison("clicks/memory", "MB", memory, Trial("limit", lambda: {"MB": 1000}), 1),
        *([] if quick else [Comparison("clicks/memory", "MB", memory, small_memory, 1.1, 1)]),
    ]
