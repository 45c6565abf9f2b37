import os
import runpy
import subprocess
import sys

import pytest

from shmps.cache import folder
from tests.cache.copies import copy_code

KERNEL = """from shmps.kernels import helper, kernel
@helper
def inner(x): return x + {}
@kernel
def outer(x: int) -> int: return inner(x) * {}
"""
JOB = "import shmps\ntables = {{'w': shmps.Dense({}, optimizer=shmps.SGD({}))}}\ndef run(worker): pass\n"


def shmps(*arguments, **environment):
    command = [sys.executable, "-m", "shmps_cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_editing_a_kernel_or_its_helper_changes_the_key(tmp_path):
    def key(*numbers):
        (tmp_path / "edited.py").write_text(KERNEL.format(*numbers))
        return runpy.run_path(str(tmp_path / "edited.py"))["outer"].cache_entry().name

    assert key(1, 2) == key(1, 2)
    assert len({key(1, 2), key(3, 2), key(1, 3)}) == 3


def test_a_shape_misses_and_a_rate_does_not(tmp_path):
    def command(*words, shape, rate):
        (tmp_path / "job.py").write_text(JOB.format(shape, rate))
        return shmps(*words, f"{tmp_path}/job.py:run", "--workers", 2)

    command("launch", shape=20, rate=0.1)
    assert "built job (w): hit" in command("cache", "explain", shape=20, rate=0.5)
    assert "table w shape changed from" in command("cache", "explain", shape=20_011, rate=0.1)


@pytest.mark.timeout(300)
def test_a_model_is_the_same_from_a_miss_a_hit_and_a_full_cache(tmp_path, monkeypatch):
    data = tmp_path / "data.csv"
    data.write_text("a,b,y\n" + "".join(f"w{n % 50},{n % 17},{n % 3 % 2}\n" for n in range(20_000)))
    flags = ["--train", data, "--workers", 2, "--epochs", 2]

    def train(run, **environment):
        said = shmps("launch", *flags, "--out", tmp_path / run, **environment)
        return said.count("cannot add to the cache"), shmps("predict", tmp_path / run, data)

    first, shared = train("first"), folder.path()
    monkeypatch.setenv("SHMPS_CACHE_DIR", str(tmp_path))
    copy_code(shared, folder.path())
    assert train("full", SHMPS_CACHE_SIZE="1K") == (1, first[1])
    assert train("miss") == first
    assert shmps("cache", "explain", *flags).count(": hit") == 3
    assert train("hit") == first
    assert 'ignore changed from [] to ["b"]' in shmps("cache", "explain", *flags, "--ignore", "b")
    assert str(data) in shmps("cache", "list")
