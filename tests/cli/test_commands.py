import json
import os
import pty
import signal
import subprocess
import sys
import termios

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import shmps

SHMPS = [sys.executable, "-m", "shmps_cli"]
JOB = """
import numpy as np, shmps
from sibling import STEPS

tables = {"total": shmps.Dense(2, init=0.0, optimizer=shmps.Sum())}

def count(worker):
    for _ in range(STEPS):
        worker.push("total", np.ones(2))
        worker.step()
    worker.log(done=1)

def broken(worker):
    raise KeyError("a planted fault")
"""


def run(*args, cwd):
    return subprocess.run([*SHMPS, *args], cwd=cwd, capture_output=True, text=True, timeout=120)


def succeed(*args, cwd):
    done = run(*args, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


def write_orders(path, rows, seed=0):
    rng = np.random.default_rng(seed)
    shops = rng.integers(10, size=rows)
    bought = rng.random(rows) < shops / 12
    lines = [
        f"shop-{shop},{row % 3},{'yes' if yes else 'no'}\n"
        for row, (shop, yes) in enumerate(zip(shops, bought, strict=True))
    ]
    path.write_text("shop,slot,bought\n" + "".join(lines))
    return bought


@pytest.fixture
def folder(tmp_path):
    write_orders(tmp_path / "orders.csv", 600)
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "sibling.py").write_text("STEPS = 5")
    return tmp_path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_orders(folder / "a.csv", 1500, seed=1)
    write_orders(folder / "b.csv", 500, seed=2)
    labels = write_orders(folder / "test.csv", 300_000, seed=3)
    arguments = ["--workers", "2", "--train", "a.csv", "b.csv", "--label", "bought", "--out", "run"]
    return folder, succeed("launch", *arguments, cwd=folder), labels


def test_a_bad_row_stops_predict_and_evaluate_unless_it_may_be_skipped(trained, tmp_path):
    (tmp_path / "bad.csv").write_text("shop,slot,bought\nshop-1,0,no\nshop-2,1,no,extra\nshop-9,2,yes\n")
    model = trained[0] / "run"
    assert "line 3" in run("predict", model, "bad.csv", cwd=tmp_path).stderr
    assert len(succeed("predict", model, "bad.csv", "--skip-bad-rows", cwd=tmp_path).stdout.splitlines()) == 3
    report = succeed("evaluate", model, "bad.csv", "--skip-bad-rows", "--json", cwd=tmp_path)
    assert json.loads(report.stdout)["rows"] == 2


def test_launch_tells_how_it_read_the_files_on_standard_error(trained):
    _, launched, _ = trained
    assert launched.stdout == ""
    for words in ("positive is 'yes'", "shop", "2,000 rows", "held-out log loss", "rows/s", "saved in run"):
        assert words in launched.stderr
    assert "\r" not in launched.stderr


def test_evaluate_equals_scikit_learn_on_what_predict_prints(trained):
    folder, _, labels = trained
    printed = np.array(succeed("predict", "run", "test.csv", cwd=folder).stdout.splitlines(), float)
    report = json.loads(succeed("evaluate", "run", "test.csv", "--json", cwd=folder).stdout)
    assert len(np.unique(printed)) <= 30 and report["auc"] > 0.75
    assert report["auc"] == pytest.approx(roc_auc_score(labels, printed), rel=1e-11)
    assert report["log_loss"] == pytest.approx(log_loss(labels, printed), rel=1e-11)
    assert f"AUC       {report['auc']:.6g}" in succeed("evaluate", "run", "test.csv", cwd=folder).stdout


def test_predict_needs_no_label_and_takes_unseen_values(trained):
    folder, *_ = trained
    (folder / "new.csv").write_text("slot,shop\n0,shop-0\n0,unseen\n0,shop-9\n")
    low, unseen, high = map(float, succeed("predict", "run", "new.csv", cwd=folder).stdout.splitlines())
    assert 0 < low < unseen < high < 1


def test_predict_is_quiet_when_its_reader_leaves(trained):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*SHMPS, "predict", "run", "test.csv"], cwd=trained[0], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)


def test_an_existing_run_is_left_alone(trained):
    folder, *_ = trained
    before = {path: path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file()}
    done = run("launch", "--train", "a.csv", "--label", "bought", "--out", "run", cwd=folder)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "--overwrite" in done.stderr
    assert before == {path: path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("launch --train gone.csv --label bought --out run", "gone.csv"),
        ("launch --train orders.csv --label sold --out run", "sold"),
        ("launch --train orders.csv --valid gone.csv --label bought --out run", "gone.csv"),
        ("launch --train same.csv --label bought --out run", "bought"),
        ("launch --train orders.csv --label bought", "--out"),
        ("launch --out run", "--train"),
        ("launch --train orders.csv --out run --workers 0", "workers"),
        ("launch --train orders.csv --out run --epochs many", "--epochs"),
        ("launch --train orders.csv --out run --mode eager", "async"),
        ("launch --trian orders.csv", "--trian"),
        ("launch gone.toml", "gone.toml"),
        ("launch job.py --out run", "FILE.py:FUNCTION"),
        ("launch job.py:cuont --out run", "count"),
        ("launch job.py:count --epochs 2 --out run", "--epochs"),
        ("predict run orders.csv", "run"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(arguments, named, folder):
    (folder / "same.csv").write_text("shop,bought\na,yes\nb,yes\n")
    done = run(*arguments.split(), cwd=folder)
    assert done.returncode != 0
    assert len(done.stderr.splitlines()) == 1 and named in done.stderr
    assert not (folder / "run").exists()


def test_a_malformed_row_that_a_worker_meets_leaves_no_run(folder):
    write_orders(folder / "long.csv", 900_000)
    lines = (folder / "long.csv").read_text().splitlines(keepends=True)
    lines[765_431] = "shop-1,1,yes,surplus\n"
    (folder / "long.csv").write_text("".join(lines))
    done = run("launch", "--train", "long.csv", "--label", "bought", "--out", "run", cwd=folder)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "long.csv, line 765432" in done.stderr.splitlines()[-1]
    assert not (folder / "run").exists()


def test_a_function_runs_with_the_tables_of_its_file(folder):
    done = succeed("launch", f"{folder}/job.py:count", "--workers", "3", "--out", f"{folder}/run", cwd="/")
    assert shmps.load(folder / "run")["total"].tolist() == [15, 15]
    assert "done 1" in done.stderr
    assert "not a built-in model" in run("predict", "run", "orders.csv", cwd=folder).stderr


def test_a_function_runs_with_tables_from_toml_and_flags_win(folder):
    table = '[tables.total]\nshape = [2]\ninit = 1.0\noptimizer = { name = "sgd", lr = 0.5 }'
    (folder / "job.toml").write_text(f'function = "job.py:count"\nworkers = 2\nout = "unused"\n{table}')
    succeed("launch", f"{folder}/job.toml", "--out", f"{folder}/run", cwd="/")
    assert shmps.load(folder / "run")["total"].tolist() == [-1.5, -1.5]
    assert not (folder / "unused").exists()


def test_a_workers_exception_shows_its_traceback(folder):
    done = run("launch", "job.py:broken", "--workers", "2", cwd=folder)
    assert done.returncode == 1
    assert "in broken" in done.stderr and "a planted fault" in done.stderr


def test_a_terminal_gets_a_bar_and_an_interrupt_ends_quietly(folder):
    terminal, its_other_end = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    write_orders(folder / "long.csv", 200_000)
    arguments = "launch --train long.csv --label bought --out run --workers 2 --epochs 1000 --batch-size 2"
    with subprocess.Popen([*SHMPS, *arguments.split()], cwd=folder, stderr=its_other_end) as process:
        shown = b""
        try:
            while b" rows/s, log loss" not in shown:
                shown += os.read(terminal, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    shown += os.read(terminal, 1 << 16)
    os.close(terminal)
    os.close(its_other_end)
    assert b"%|" in shown and b"Traceback" not in shown


def test_an_interrupted_run_resumes_to_the_same_bits(folder):
    write_orders(folder / "long.csv", 20_000)
    arguments = ["launch", "--train", "long.csv", "--label", "bought", "--workers", "2", "--batch-size", "4", "--out"]
    succeed(*arguments, "whole", cwd=folder)
    with subprocess.Popen([*SHMPS, *arguments, "broken"], cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 2:"))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert "epoch 1:" not in succeed(*arguments, "broken", "--resume", cwd=folder).stderr
    whole, broken = (succeed("predict", name, "orders.csv", cwd=folder).stdout for name in ("whole", "broken"))
    assert whole == broken


def test_help_lists_the_flags_without_loading_numpy(tmp_path):
    command = [sys.executable, "-X", "importtime", *SHMPS[1:], "launch", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "numpy" not in done.stderr
    flags = "workers servers mode seed train valid label no-header ignore categorical format task model epochs"
    for flag in f"{flags} batch-size out checkpoint-every resume from".split():
        assert f"--{flag} " in done.stdout
