"""Whole launches with a cache that is empty, read-only or turned off."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import shmps
from shmps.cache import folder
from shmps_cli.main import commands
from tests.cache.copies import copy_code

JOB = """import shmps
tables = {"w": shmps.Dense(3)}
def run(worker):
    worker.push("w", [1, 2, 3])
"""


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data.csv").write_text(
        "a,b,y\n" + "".join(f"w{n % 50},{n % 17},{n % 3 % 2}\n" for n in range(999))
    )
    return path


def launch(data, run, *flags):
    """In this process, which keeps its kernels whatever the cache holds."""
    words = ["launch", "--train", data, "--workers", 2, "--epochs", 2, "--out", data.parent / run, *flags]
    commands.main(list(map(str, words)), standalone_mode=False)
    return weights(data.parent / run)


def weights(run):
    return max(run.glob("checkpoints/*/weights.safetensors")).read_bytes()


def stored(kinds="*"):
    return {path: path.stat().st_ino for path in Path(folder.path()).glob(f"{kinds}-*/*")}


@pytest.mark.timeout(300)
def test_two_launches_that_race_on_an_empty_cache_both_succeed_and_leave_it_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMPS_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "job.py").write_text(JOB)
    command, job = [sys.executable, "-m", "shmps_cli"], [f"{tmp_path}/job.py:run", "--workers", "2"]
    racers = [subprocess.Popen([*command, "launch", *job, "--out", tmp_path / run]) for run in "ab"]
    assert [racer.wait() for racer in racers] == [0, 0]
    assert [shmps.load(tmp_path / run)["w"].tolist() for run in "ab"] == [[2, 4, 6]] * 2
    assert "built job (w): hit" in subprocess.check_output([*command, "cache", "explain", *job], text=True)
    assert {path.suffix for path in stored()} == {".shmps"}


@pytest.mark.timeout(300)
def test_no_cache_makes_no_folder_and_gives_the_same_model(data, monkeypatch):
    expected = launch(data, "cached")
    monkeypatch.setenv("SHMPS_CACHE_DIR", str(data.parent / "cache"))
    assert launch(data, "off", "--no-cache") == expected
    assert not (data.parent / "cache").exists()


@pytest.mark.timeout(300)
def test_a_folder_that_cannot_be_made_is_said_once(data, monkeypatch, capfd):
    expected = launch(data, "cached")
    monkeypatch.setenv("SHMPS_CACHE_DIR", str(data / "cache"))
    assert launch(data, "without") == expected
    assert capfd.readouterr().err.count("cannot add to the cache") == 1


@pytest.mark.timeout(300)
def test_a_read_only_folder_is_read_and_said_once(data, monkeypatch):
    expected, shared = launch(data, "cached"), folder.path()
    monkeypatch.setenv("SHMPS_CACHE_DIR", str(data.parent / "cache"))
    copy_code(shared, folder.path())
    mount = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && exec "$@"'
    confined = ["unshare", "-rm", "sh", "-c", mount, os.environ["SHMPS_CACHE_DIR"]]
    if subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("a read-only mount is not permitted here")
    flags = ["--train", data, "--workers", "2", "--epochs", "2", "--out", data.parent / "run"]
    done = subprocess.run(
        [*confined, sys.executable, "-m", "shmps_cli", "launch", *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Read-only file system") == 1 and "compiling" not in done.stderr
    assert weights(data.parent / "run") == expected
