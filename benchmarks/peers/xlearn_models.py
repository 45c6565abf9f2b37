"""xLearn's lock-free training on two threads, from rows that it holds in memory."""

import re
import statistics
import sys
import tempfile

from benchmarks.click_data import ROWS, click_file
from benchmarks.harness import Figures, run

EPOCHS = 3
TRAIN = f"""
import sys, xlearn
model = xlearn.create_linear()
model.setTrain(sys.argv[1])
model.fit(dict(task="binary", opt="ftrl", nthread=2, epoch={EPOCHS}, log=sys.argv[2]), "none")
"""


def later_epochs(part: str) -> Figures:
    """By the times that xLearn prints for each epoch, which leave out its reading and start-up."""
    with tempfile.TemporaryDirectory() as folder:
        log = run([sys.executable, "-c", TRAIN, click_file(part, "libsvm"), f"{folder}/log"], USER="benchmarks")
    seconds = [float(time) for time in re.findall(r"%.*\s(\d+\.\d+)$", log, re.MULTILINE)]
    assert len(seconds) == EPOCHS, log
    return {"rows/s": ROWS[part] / statistics.mean(seconds[1:])}
