"""xLearn's lock-free training on two threads, from rows that it holds in memory."""

import re
import statistics
import sys
import tempfile
from typing import Any

from benchmarks.click_data import ROWS, click_file
from benchmarks.harness import Figures, run

EPOCHS = 3
TRAIN = f"""
import sys, xlearn
model = xlearn.create_linear()
model.setTrain(sys.argv[1])
model.fit(dict(task="binary", opt="ftrl", nthread=2, epoch={EPOCHS}, log=sys.argv[2]), "none")
"""
TRAIN_FM = """
import sys, xlearn
model = xlearn.create_fm()
model.setTrain(sys.argv[1])
model.setValidate(sys.argv[2])
model.disableEarlyStop()
settings = {"task": "binary", "k": 16, "opt": "adagrad", "lr": 0.5, "lambda": 2e-5, "init": 0.02, "nthread": 2}
model.fit(settings | {"epoch": int(sys.argv[3]), "log": sys.argv[4]}, "none")
"""


def later_epochs(part: str) -> Figures:
    """By the times that xLearn prints for each epoch, which leave out its reading and start-up."""
    seconds = [line[-1] for line in epoch_lines(TRAIN, click_file(part, "libsvm"))]
    assert len(seconds) == EPOCHS, seconds
    return {"rows/s": ROWS[part] / statistics.mean(seconds[1:])}


def fm(part: str, epochs: int) -> Figures:
    """An epoch's time would include scoring the test file, so the rate comes from a run without one."""
    files = click_file(part, "libsvm"), click_file("test", "libsvm")
    timed = epoch_lines(TRAIN_FM.replace("model.setValidate(sys.argv[2])", ""), *files, str(epochs))
    judged = epoch_lines(TRAIN_FM, *files, str(epochs))
    rate = ROWS[part] / statistics.mean(line[-1] for line in timed[1:])
    return {"rows/s": rate, "log loss": min(line[-2] for line in judged)}


def epoch_lines(script: str, *arguments: Any) -> list[list[float]]:
    """The losses and then the seconds that xLearn prints for each epoch."""
    with tempfile.TemporaryDirectory() as folder:
        log = run([sys.executable, "-c", script, *arguments, f"{folder}/log"], USER="benchmarks")
    return [
        list(map(float, re.findall(r"\d+\.\d+", line))) for line in re.findall(r"%(.*\s\d+\.\d+)$", log, re.MULTILINE)
    ]
