import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import shmps

ROOT = Path(__file__).parents[2]


def output_of(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_regression_finds_the_planted_weights():
    assert float(output_of("examples/regression.py").split()[-1]) < 0.01


def test_embeddings_explain_the_ratings():
    first, *_, last = map(float, re.findall(r"error ([\d.]+)", output_of("examples/embeddings.py")))
    assert last < first / 10


def test_the_job_file_runs_from_the_command_line(tmp_path):
    output_of("-m", "shmps_cli", "launch", "--workers", "2", "examples/job.py:train", "--out", tmp_path / "run")
    np.testing.assert_allclose(shmps.load(tmp_path / "run")["w"], [1, -2, 3], atol=0.3)
