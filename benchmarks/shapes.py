"""Inputs of awkward shapes, each beside an ordinary one of the same size: logistic regression, one epoch.

The ordinary table has 100,000 rows of 20 columns, half words and half numbers, and every table is about 10 MB as CSV.
Commands are timed as whole processes, with kernels compiled and the files unseen, and calls from Python inside a
process that already holds the data. Many parameter tables are set against two that hold as many weights.
"""

import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.click_data import FOLDER
from benchmarks.clicks import KERNEL_CACHE, SHMPS, fresh_folder
from benchmarks.harness import Comparison, Figures, Trial, run

# Rows, columns, and letters in a word.
SHAPES = {"plain": (100_000, 20, 4), "wide": (500, 4000, 4), "narrow": (1_500_000, 1, 4), "long": (2500, 2, 4000)}
FILES = 1000
TABLES = 600


def make_table(shape: str) -> Any:
    import pyarrow as pa

    (rows, columns, letters), random = SHAPES[shape], np.random.default_rng(0)
    words = pa.array(["w" + random.bytes(letters).hex()[: letters - 1] for _ in range(1000)])
    cells = {
        f"c{number}": random.random(rows).round(3) if number % 2 else words.take(random.integers(1000, size=rows))
        for number in range(columns)
    }
    return pa.table({"label": random.integers(2, size=rows)} | cells)


def data_folder(shape: str, suffix: str, files: int) -> Path:
    """Written on first use."""
    import pyarrow.csv
    import pyarrow.parquet

    folder = FOLDER / f"shapes-{shape}-{files}-{suffix}"
    if not folder.exists():
        (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        table, bare = make_table(shape), pyarrow.csv.WriteOptions(quoting_style="none")
        for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
            if suffix == "csv":
                pyarrow.csv.write_csv(table.take(rows), partial / f"{number}.csv", bare)
            else:
                pyarrow.parquet.write_table(table.take(rows), partial / f"{number}.parquet")
        partial.rename(folder)
    for file in folder.iterdir():
        file.read_bytes()
    return folder


def seconds(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    start = time.monotonic()
    function(*arguments, **keywords)
    return time.monotonic() - start


def with_commands(shape: str, suffix: str = "csv", files: int = 1, workers: int = 2) -> Figures:
    data = data_folder(shape, suffix, files)
    compile_for_spare_cpus()
    with fresh_folder() as folder:
        shmps, out = functools.partial(run, SHMPS_CACHE_DIR=str(folder / "cache")), folder / "run"
        flags = ["--workers", str(workers), "--train", data, "--label", "label", "--epochs", "1", "--out", out]
        return {
            "s to train": seconds(shmps, [SHMPS, "launch", *flags]),
            "s to predict": seconds(shmps, [SHMPS, "predict", out, data]),
        }


def from_python(function: str, argument: str) -> Figures:
    compile_table_kernels()
    with fresh_folder() as folder:
        return in_new_process(function, argument, folder / "cache")


def in_new_process(function: str, argument: str, cache: Path) -> Figures:
    command = [sys.executable, "-m", "benchmarks.shapes", function, argument]
    return dict(json.loads(run(command, SHMPS_CACHE_DIR=str(cache))))


@functools.cache
def compile_for_spare_cpus() -> None:
    """With one worker a server helps, in a kernel of its own."""
    with tempfile.TemporaryDirectory() as out:
        flags = ["--workers", "1", "--train", data_folder("plain", "csv", 1), "--label", "label", "--epochs", "1"]
        run([SHMPS, "launch", *flags, "--out", out], SHMPS_CACHE_DIR=str(KERNEL_CACHE))


@functools.cache
def compile_table_kernels() -> None:
    in_new_process("tables", "2", KERNEL_CACHE)


def time_frame(shape: str) -> Figures:
    import shmps

    features, model = make_table(shape).to_pandas(), shmps.Classifier(workers=2, epochs=1)
    labels = features.pop("label")
    return {"s to train": seconds(model.fit, features, labels), "s to predict": seconds(model.predict_proba, features)}


def push_once(worker: Any, pairs: int, rows: int) -> None:
    gradient = np.ones((rows, 8), np.float32)
    for number in range(pairs):
        worker.push(f"dense{number}", gradient)
        worker.push(f"keyed{number}", gradient, ids=np.arange(rows))
    worker.step()


def time_tables(count: str) -> Figures:
    """A job of one step, which ends with a checkpoint."""
    import shmps

    pairs, rows, optimizer = int(count) // 2, 16 * TABLES // int(count), shmps.Adagrad(0.1)
    tables: dict[str, Any] = {f"dense{number}": shmps.Dense((rows, 8), optimizer=optimizer) for number in range(pairs)}
    tables |= {f"keyed{number}": shmps.Sparse(8, optimizer=optimizer) for number in range(pairs)}
    with tempfile.TemporaryDirectory() as out:
        return {
            "s to train": seconds(shmps.launch, push_once, tables, args=(pairs, rows), workers=2, out=out),
            "s to load": seconds(shmps.load, out),
        }


def comparisons(quick: bool) -> list[Comparison]:
    plain, both = Trial("shmps, plain CSV", with_commands, ("plain",)), ("s to train", "s to predict")
    cases: dict[str, tuple[Trial, Trial, tuple[str, ...]]] = {
        shape: (Trial("shmps", with_commands, (shape,)), plain, both) for shape in list(SHAPES)[1:]
    }
    for suffix in ("csv", "parquet"):
        cases[f"{FILES}-{suffix}-files"] = Trial("shmps", with_commands, ("plain", suffix, FILES)), plain, both
    for workers in (1,) if quick else (1, 16):
        cases[f"workers-{workers}"] = Trial("shmps", with_commands, ("plain", "csv", 1, workers)), plain, both[:1]
    frame = Trial("shmps, plain frame", from_python, ("frame", "plain"))
    cases["wide-frame"] = Trial("shmps", from_python, ("frame", "wide")), frame, both
    many, two = (Trial(f"shmps, {count} tables", from_python, ("tables", str(count))) for count in (TABLES, 2))
    cases[f"{TABLES}-tables"] = many, two, ("s to train", "s to load")
    return [
        Comparison(f"shapes/{name}", unit, ours, other)
        for name, (ours, other, units) in cases.items()
        for unit in units
    ]


if __name__ == "__main__":
    print(json.dumps({"frame": time_frame, "tables": time_tables}[sys.argv[1]](sys.argv[2])))
