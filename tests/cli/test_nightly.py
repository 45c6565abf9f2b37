"""Seven generated days with drifting ids, through the documented config and commands."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import shmps
from shmps.checkpoints.folder import RunFolder
from shmps.models.prediction import Predictor
from tests.recovery.jobs import COMMAND, bits, command, wait_until

CONFIG = Path(__file__).parents[2] / "configs" / "nightly.toml"
DAYS, ROWS, ACTIVE, DRIFT = 7, 40_000, 1500, 500


def run(*args):
    done = command(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_day(path, day):
    """A third of the users and items are replaced each day, and a tenth of the rows have a user who never returns."""
    rng, tastes = np.random.default_rng([1, day]), np.random.default_rng(0).normal(size=(2, ACTIVE + DAYS * DRIFT))
    user, item = day * DRIFT + rng.integers(ACTIVE, size=(2, ROWS))
    clicked = rng.random(ROWS) < 1 / (1 + np.exp(1 - tastes[0, user] - tastes[1, item]))
    user = np.where(rng.random(ROWS) < 0.1, 10**6 * (day + 1) + np.arange(ROWS), user)
    np.savetxt(path, np.c_[user, item, clicked], fmt="%d", delimiter=",", header="user,item,clicked", comments="")
    return path


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    folder = tmp_path_factory.mktemp("week")
    for day in range(DAYS):
        earlier = ["--from", folder / f"run{day - 1}", "--resume"] if day else []
        log = write_day(folder / f"{day}.csv", day)
        run("launch", CONFIG, "--train", log, "--out", folder / f"run{day}", "--workers", 2, *earlier)
    return folder


def test_the_tables_stay_bounded(week):
    for table in ("weights", "embeddings"):
        rows = [shmps.load(week / f"run{day}").size(table).rows for day in range(DAYS)]
        assert rows[0] == pytest.approx(2 * ACTIVE, rel=0.01)  # nobody who came once was admitted
        assert rows[2:] == pytest.approx([2 * (ACTIVE + 2 * DRIFT)] * (DAYS - 2), rel=0.01)  # three days' ids


def test_each_night_beats_the_model_of_the_first(week):
    for day in range(2, DAYS):
        frozen, nightly = (Predictor(week / name).evaluate(week / f"{day}.csv") for name in ("run0", f"run{day - 1}"))
        assert nightly["auc"] > frozen["auc"] + 0.02 and nightly["log_loss"] < frozen["log_loss"]
    assert json.loads(run("evaluate", week / "run5", week / "6.csv", "--json"))["auc"] == nightly["auc"]


def test_embed_gives_the_rows_that_the_model_uses(week, tmp_path):
    last = week / f"run{DAYS - 1}"
    (tmp_path / "items.csv").write_text("item\n3500\n0\n3501\n3500\n")  # item 0 was dropped as idle
    (tmp_path / "rows.csv").write_text("user,item\n3000,3500\n")
    vectors = np.loadtxt(
        io.StringIO(run("embed", last, tmp_path / "items.csv", "--column", "item")), "f4", delimiter=","
    )
    in_a_log = np.loadtxt(
        io.StringIO(run("embed", last, tmp_path / "rows.csv", "--column", "item")), "f4", delimiter=","
    )
    table = shmps.load(last)["embeddings"].weights
    assert [(table == vector).all(axis=1).sum() for vector in vectors] == [1, 0, 1, 1]
    assert not vectors[1].any() and (vectors[0] != vectors[2]).any()
    assert (vectors[0] == vectors[3]).all() and (vectors[0] == in_a_log).all()


def test_a_killed_night_says_so_and_resumes_without_yesterdays_folder(week, tmp_path):
    shutil.copytree(week / "run0", yesterday := tmp_path / "yesterday")
    night = ["launch", CONFIG, "--train", week / "1.csv", "--workers=2", "--resume", "--from"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert "not finished" not in command(*night, yesterday, "--out", whole, "--batch-size=8").stderr
    arguments = [*night, yesterday, "--out", killed, "--batch-size=8"]
    with subprocess.Popen([*COMMAND, *arguments, "--checkpoint-every=10"]) as process:
        wait_until(RunFolder(killed).numbers)
        process.kill()
    assert "not running (killed)" in run("inspect", killed)
    assert "has not finished (killed)" in command(*night, killed, "--out", tmp_path / "next").stderr
    shutil.rmtree(yesterday)
    assert "it does not exist" in command(*night, yesterday, "--out", tmp_path / "other").stderr
    run(*arguments)
    assert bits(shmps.load(killed)) == bits(shmps.load(whole))
