"""FM and DeepFM with 16 factors on Criteo-shaped rows, with two workers.

A rate is that of the epochs after the first, by each program's own clock. shmps's first epoch also reads the text and
creates the rows of its tables, which the peer's does not. Log loss is on a separate test file, after three epochs of FM
or two of DeepFM (layers of 256 and 128, batches of 1,024).
"""

import functools
import json
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.click_data import FOLDER, ROWS, click_file, warm_click_file
from benchmarks.clicks import KERNEL_CACHE, SHMPS, fresh_folder
from benchmarks.harness import Comparison, Figures, Trial, peer, run

FM_EPOCHS, DEEPFM_EPOCHS = 3, 2


def launch(train: Path, flags: tuple[str, ...], out: Path, cache: Path) -> str:
    """What it wrote to standard error."""
    command = [str(SHMPS), "launch", "--workers", "2", "--train", str(train), "--out", str(out), *flags]
    environment = os.environ | {"SHMPS_CACHE_DIR": str(cache)}
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, check=True).stderr


@functools.cache
def compile_kernels(model: str) -> None:
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        few_rows = Path(folder, "rows.csv")
        few_rows.write_text("colour,label\nred,1\nblue,0\n")
        launch(few_rows, ("--model", model, "--epochs", "1"), Path(folder, "run"), KERNEL_CACHE)


def train(part: str, model: str, *flags: str) -> tuple[list[float], float]:
    """Each epoch's rows a second, and the test log loss."""
    compile_kernels(model)
    with fresh_folder() as folder:
        out, cache = folder / "run", folder / "cache"
        log = launch(warm_click_file(part, "tsv"), ("--model", model, "--factors", "16", *flags), out, cache)
        metrics = run([SHMPS, "evaluate", out, click_file("test", "tsv"), "--json"], SHMPS_CACHE_DIR=str(cache))
    rates = [float(rate.replace(",", "")) for rate in re.findall(r"([\d,]+) rows/s$", log, re.MULTILINE)]
    return rates, json.loads(metrics)["log_loss"]


def fm(part: str) -> Figures:
    rates, loss = train(part, "fm", "--epochs", str(FM_EPOCHS))
    return {"rows/s": statistics.harmonic_mean(rates[1:]), "log loss": loss}


def deepfm(part: str) -> Figures:
    rates, loss = train(part, "deepfm", "--hidden", "256,128", "--batch-size", "1024", "--epochs", str(DEEPFM_EPOCHS))
    return {"rows/s": rates[-1], "first epoch's rows/s": rates[0], "log loss": loss}


def comparisons(quick: bool) -> list[Comparison]:
    found = []
    for part in ["small"] if quick else ["small", "train"]:
        xlearn = peer("xLearn", "xlearn_models.fm", part, FM_EPOCHS)
        torch = peer("torch Hogwild", "torch_models.deepfm", part, DEEPFM_EPOCHS)
        for name, measure, other, floor in (("fm", fm, xlearn, 1.5), ("deepfm", deepfm, torch, 2)):
            case, ours = f"models/{name}/{ROWS[part]}", Trial(f"shmps, {name}", measure, (part,))
            found += [Comparison(case, "rows/s", ours, other, floor, 3), Comparison(case, "log loss", ours, other, 1)]
        found.append(Comparison(case, "first epoch's rows/s", ours, other, 2, 3))
    return found
