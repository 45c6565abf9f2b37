"""Vowpal Wabbit's FTRL, timed as a whole process from text to a saved model."""

import sys
import tempfile
import time

from vowpalwabbit import Workspace

from benchmarks.click_data import ROWS, click_file, warm_click_file
from benchmarks.harness import Figures, run

TRAIN = "import sys, vowpalwabbit; vowpalwabbit.Workspace(arg_list=sys.argv[1:]).finish()"
COMMON = ["--quiet", "--loss_function", "logistic"]
FTRL = ["--ftrl", "--ftrl_alpha", "0.09", "--ftrl_beta", "1"]  # The best alpha between 0.03 and 0.12.


def one_pass(part: str, bits: int) -> Figures:
    train, test = warm_click_file(part, "vw"), click_file("test", "vw")
    with tempfile.NamedTemporaryFile() as model:
        flags = [*COMMON, *FTRL, "-b", str(bits), "-d", train, "-f", model.name, "--predict_only_model"]
        start = time.monotonic()
        run([sys.executable, "-c", TRAIN, *flags])
        seconds = time.monotonic() - start
        tested = Workspace(arg_list=[*COMMON, "--testonly", "-i", model.name, "-d", str(test)])
    assert tested.get_weighted_examples() == ROWS["test"]
    return {"rows/s": ROWS[part] / seconds, "log loss": tested.get_sum_loss() / ROWS["test"]}
