"""Whole commands on a file of 2,000 rows, with two workers and default settings. The first has an empty cache."""

import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.click_data import click_file
from benchmarks.clicks import SHMPS
from benchmarks.harness import Comparison, Figures, Trial, run

ROWS = 2000


def timed(*command: Any, **environment: str) -> Figures:
    start = time.monotonic()
    run(list(command), **environment)
    return {"seconds": time.monotonic() - start}


def launch(earlier_launches: int) -> Figures:
    with click_file("small", "tsv").open("rb") as source, tempfile.TemporaryDirectory() as folder:
        train = Path(folder, "train.tsv")
        train.write_bytes(b"".join(itertools.islice(source, ROWS + 1)))
        command = [SHMPS, "launch", "--workers", "2", "--train", train, "--out"]
        runs = [timed(*command, f"{folder}/{number}", SHMPS_CACHE_DIR=folder) for number in range(earlier_launches + 1)]
    return runs[-1]


def limit(seconds: float) -> Trial:
    return Trial("limit", lambda: {"seconds": seconds})


def comparisons(quick: bool) -> list[Comparison]:
    warm, numba = Trial("shmps", launch, (1,)), Trial("import numba", timed, (sys.executable, "-c", "import numba"))
    return [
        Comparison("startup/warm", "seconds", warm, limit(1.5), 1, 0.7 / 1.5),
        Comparison("startup/warm", "seconds", warm, numba),
        Comparison("startup/first", "seconds", Trial("shmps", launch, (0,)), limit(10), 1),
        Comparison("startup/help", "seconds", Trial("shmps", timed, (SHMPS, "--help")), limit(0.15), 1),
    ]
