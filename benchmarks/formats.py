"""The same click rows in each format and from Python: logistic regression, one epoch, two workers.

Commands are timed as whole processes, with kernels compiled and the file unseen, and calls from Python inside a process
that already holds the data. Each is set against the command on the CSV file. Vowpal Wabbit reads the same text.
"""

import functools
import gzip
import json
import sys
import tempfile
import time
from bisect import bisect
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.click_data import BLANK_COUNTS, CARDINALITIES, COUNT_BINS, FOLDER, ROWS, click_file, warm_click_file
from benchmarks.clicks import KERNEL_CACHE, SHMPS, fresh_folder, launch
from benchmarks.harness import Comparison, Figures, Trial, peer, run

SIZES = {"50k": 50_000, "500k": 500_000}
FILES = ("csv", "csv.gz", "parquet", "libsvm", "libffm", "vw")
OBJECTS = ("pandas", "polars", "numpy", "scipy")
SINGLE_CALLS = 200
FIRST_INDICES = list(accumulate([1, *[COUNT_BINS] * len(BLANK_COUNTS), *CARDINALITIES]))


def data_file(suffix: str, rows: int) -> Path:
    """The first rows of the small click log, written on first use."""
    path = FOLDER / f"formats-{rows}.{suffix}"
    if not path.exists():
        write_file(partial := path.with_name(path.name + ".partial"), suffix, rows)
        partial.rename(path)
    path.read_bytes()
    return path


def write_file(path: Path, suffix: str, rows: int) -> None:
    if suffix == "parquet":
        import pyarrow.csv
        import pyarrow.parquet

        options = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(data_file("csv", rows), convert_options=options), path)
    elif suffix == "csv.gz":
        path.write_bytes(gzip.compress(data_file("csv", rows).read_bytes(), 3))
    elif suffix == "libffm":
        path.write_bytes(b"".join(map(with_fields, data_file("libsvm", rows).read_bytes().splitlines())))
    else:
        with click_file("small", "tsv" if suffix == "csv" else suffix).open("rb") as file:
            path.write_bytes(b"".join(islice(file, rows + (suffix == "csv"))).replace(b"\t", b","))


def with_fields(line: bytes) -> bytes:
    """Each column has a range of indices in the libsvm file."""
    label, *words = line.split()
    return label + b"".join(b" %d:%b" % (bisect(FIRST_INDICES, int(word[:-2])) - 1, word) for word in words) + b"\n"


def with_commands(suffix: str, rows: int) -> Figures:
    path = data_file(suffix, rows)
    compile_line_kernels()
    with fresh_folder() as folder:
        training = launch(folder, path)
        start = time.monotonic()
        lines = run([SHMPS, "predict", folder / "run", path], SHMPS_CACHE_DIR=str(folder / "cache")).count("\n")
        predicting = time.monotonic() - start
    assert lines == rows
    return {"trained rows/s": rows / training, "predicted rows/s": rows / predicting}


@functools.cache
def compile_line_kernels() -> None:
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        launch(Path(folder), data_file("vw", min(SIZES.values())), cache=KERNEL_CACHE)


def from_python(kind: str, rows: int) -> Figures:
    compile_line_kernels()
    with fresh_folder() as folder:
        command = [sys.executable, "-m", "benchmarks.formats", kind, str(rows)]
        return dict(json.loads(run(command, SHMPS_CACHE_DIR=str(folder / "cache"))))


def load(kind: str, rows: int) -> tuple[Any, Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(data_file("parquet", rows))
    labels, features = table["label"].to_numpy(), table.drop_columns("label")
    if kind == "pandas":
        return features.to_pandas(), labels
    if kind == "polars":
        import polars

        return polars.from_arrow(features), labels
    codes = [column.combine_chunks().dictionary_encode("encode").indices.to_numpy() for column in features.columns]
    if kind == "numpy":
        return np.column_stack(codes).astype(np.float64), labels
    from sklearn.preprocessing import OneHotEncoder

    return OneHotEncoder().fit_transform(np.column_stack(codes)), labels


def time_estimator(kind: str, rows: int) -> Figures:
    import shmps

    (features, labels), model = load(kind, rows), shmps.Classifier(workers=2, epochs=1)
    start = time.monotonic()
    model.fit(features, labels)
    trained = time.monotonic()
    assert len(model.predict_proba(features)) == rows
    predicted, singles = time.monotonic(), [features[row : row + 1] for row in range(SINGLE_CALLS)]
    single = time.monotonic()
    for row in singles:
        model.predict_proba(row)
    return {
        "trained rows/s": rows / (trained - start),
        "predicted rows/s": rows / (predicted - trained),
        "ms for one row": 1000 * (time.monotonic() - single) / SINGLE_CALLS,
    }


def vw_text(part: str) -> Figures:
    train, test = warm_click_file(part, "vw"), click_file("test", "vw")
    compile_line_kernels()
    with fresh_folder() as folder:
        seconds = launch(folder, train)
        metrics = run([SHMPS, "evaluate", folder / "run", test, "--json"], SHMPS_CACHE_DIR=str(KERNEL_CACHE))
    return {"rows/s": ROWS[part] / seconds, "log loss": json.loads(metrics)["log_loss"]}


def comparisons(quick: bool) -> list[Comparison]:
    part, found = "small" if quick else "train", []
    for size, rows in list(SIZES.items())[: 1 if quick else None]:
        trials = {suffix: Trial(f"shmps, {suffix}", with_commands, (suffix, rows)) for suffix in FILES}
        trials |= {kind: Trial(f"shmps, {kind}", from_python, (kind, rows)) for kind in OBJECTS}
        for name, trial in list(trials.items())[1:]:
            for unit in ("trained rows/s", "predicted rows/s"):
                found.append(Comparison(f"formats/{name}/{size}", unit, trial, trials["csv"]))
            if name in OBJECTS and rows == min(SIZES.values()):
                found.append(Comparison(f"formats/{name}/{size}", "ms for one row", trial, trials["pandas"]))
    ours = Trial("shmps", vw_text, (part,))
    faster, more_exact = (peer(f"Vowpal Wabbit, {bits} bits", "vowpal.one_pass", part, bits) for bits in (22, 24))
    return [
        *found,
        Comparison("formats/vowpal-wabbit", "rows/s", ours, faster, 1.5),
        Comparison("formats/vowpal-wabbit", "log loss", ours, more_exact, 1),
    ]


if __name__ == "__main__":
    print(json.dumps(time_estimator(sys.argv[1], int(sys.argv[2]))))
