import json
import os
import re
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import shmps
from shmps.linux import SHARED_MEMORY
from shmps.models.prediction import Predictor
from shmps.viewing import report
from tests.manual import run_examples
from tests.recovery.jobs import command, die, first_time, wait_until

HOSTILE = '</h2><script>alert("x")</script>\x1b[2J'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.texts = [], []
        report.write(str(run), str(path := run.with_suffix(".html")))
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        assert not {"src", "href"} & dict(attributes).keys()
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def events(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines() if line]


def test_status_shows_a_live_job_and_its_report_has_the_restart_with_names_as_text(tmp_path):
    def train(worker):
        while not (tmp_path / "enough").exists():
            worker.push(HOSTILE, [[1.0]], [worker.steps])
            time.sleep(0.013 * worker.rank)
            worker.step()
            worker.log(**{HOSTILE: 1 / worker.steps, "odd": np.nan})
            if worker.steps == 60 and worker.rank and first_time(tmp_path / "kill"):
                die()

    def seen():
        [job] = json.loads(command("status", run, "--json").stdout)
        return job.get("restarts") and job["steps"] > 150 and job

    run = tmp_path / "run"
    with shmps.start(train, {HOSTILE: shmps.Sparse(1)}, workers=2, out=run, restarts=1, checkpoint_every=50) as job:
        status, text = wait_until(seen), command("status").stdout
        assert {each["role"]: each["pid"] for each in status["processes"]} == job.pids | {"launcher": os.getpid()}
        (tmp_path / "enough").touch()
        steps = job.wait().steps
    assert abs(status["tables"][HOSTILE]["rows"] - status["steps"]) <= 1 and status["checkpoint"]["step"] % 50 == 0
    spent = status["worker_seconds"]
    assert 0.3 < spent["waiting"] / spent["working"] < 3  # one worker sleeps, and the other waits for it
    assert str(run) in text and "worker 1" in text and "\x1b" not in text
    assert "not running (finished)" in command("status", run).stdout
    assert [each["step"] for each in events(run) if each["event"] == "restart"] == [50]
    assert events(run)[-2]["steps"] == steps and events(run)[-1]["outcome"] == "finished"
    with open(run / "metrics.jsonl", "a") as log:
        log.write('{"event": "log", "ti')
    page = Page(run)
    assert "script" not in page.tags and HOSTILE in page.texts and "Table growth, in rows" in page.texts
    assert any("restarted from step 50" in each for each in page.texts)


def test_a_classifier_gets_the_roc_of_its_validation_rows(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(40, size=(2, 6000))
    labels = rng.random(codes.shape) < codes / 40
    for name, *columns in zip(("train.csv", "valid.csv"), codes, labels, strict=True):
        np.savetxt(tmp_path / name, np.column_stack(columns), "%d", ",", header="x,y", comments="")
    shmps.train(train=tmp_path / "train.csv", valid=tmp_path / "valid.csv", workers=2, out=tmp_path / "run")
    page, exact = (
        Page(tmp_path / "run"),
        roc_auc_score(labels[1], Predictor(tmp_path / "run").predict(tmp_path / "valid.csv")),
    )
    assert {"Loss", "Validation loss", "ROC", "Calibration", "Where the workers' time went"} <= set(page.texts)
    assert float(re.search(r"AUC ([\d.]+); epoch \d+, held-out", " ".join(page.texts))[1]) == pytest.approx(
        exact, abs=0.002
    )


def test_the_manual_runs_and_its_jobs_have_reports(tmp_path):
    names = run_examples("evolution.md", tmp_path)
    assert names["search"].generations == 1 and names["act"](np.zeros(4)) in (0, 1)
    shmps.evolve(names["fitness"], np.zeros(3), generations=5, workers=1, out=tmp_path / "evolved")
    names = run_examples("federated.md", tmp_path)
    np.testing.assert_allclose(names["result"].weights["w"], np.arange(5), atol=1e-3)
    shmps.federate(names["train"], {"w": np.zeros(5)}, clients=4, workers=1, out=tmp_path / "federated")
    assert "Reward" in Page(tmp_path / "evolved").texts and "loss" in Page(tmp_path / "federated").texts
    (search := shmps.Evolution.open(tmp_path / "search")).tell(search.ask(), range(8))
    search.save(tmp_path / "copy")
    for run in (tmp_path / "search", tmp_path / "copy"):
        assert [line["values"] for line in events(run) if "values" in line] == search.history and "Reward" in Page(
            run
        ).texts
    (tmp_path / "copy/metrics.jsonl").unlink()  # as in a folder of the first release
    assert any("no metrics log" in each for each in Page(tmp_path / "copy").texts)


def test_a_dry_run_starts_nothing_and_says_whether_the_job_fits(tmp_path):
    (tmp_path / "job.py").write_text("def train(worker): open(__file__ + '.ran', 'w')")
    for size, status, verdict in ((5_000_000, 0, "It fits."), (10**13, 1, "It does not fit.")):
        (tmp_path / "job.toml").write_text(f'function = "job.py:train"\n[tables.w]\nshape = {size}\noptimizer = "adam"')
        done = command("launch", tmp_path / "job.toml", "--dry-run", "--workers", 3, "--out", tmp_path / "run")
        assert (done.returncode, done.stdout.splitlines()[-1]) == (status, verdict)
        assert status or (re.search(r"tables +60 MB\n +gradients +60 MB", done.stdout) and "3 worker(s)" in done.stdout)
    done = command("launch", tmp_path / "job.toml", "--dry-run", "--out", tmp_path / "job.py/runs/first")
    assert done.returncode and "cannot write to" in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.py", "job.toml"]


def test_clean_removes_what_a_killed_job_left_and_nothing_else(tmp_path):
    def idle(worker):
        while True:
            time.sleep(0.01)
            worker.step()

    script = """import shmps, os, sys
shmps.launch(lambda w: (w.checkpoint(), os.kill(os.getppid(), 9)), {}, out=sys.argv[1], workers=1)"""
    with shmps.start(idle, {"w": shmps.Dense(3)}, workers=1, out=tmp_path / "live") as job:
        with subprocess.Popen([sys.executable, "-c", script, run := tmp_path / "dead"]) as killed:
            assert killed.wait() == -signal.SIGKILL
        for name, file in (
            ("checkpoint-00000008.partial", "manifest.json"),
            ("checkpoint-00000009.partial", "notes.txt"),
        ):
            (run / "checkpoints" / name).mkdir()
            (run / "checkpoints" / name / file).touch()
        assert "removed what was left of checkpoint 8" in command("clean", run).stdout
        assert not list(SHARED_MEMORY.glob(f"shmps-*-{killed.pid}-*")) and list(run.rglob("notes.txt"))
        assert "in use by another job" in command("clean", tmp_path / "live").stderr
        assert job.snapshot()["w"].tolist() == [0, 0, 0]


def test_neither_a_page_nor_a_log_replaces_what_is_not_its_own(tmp_path):
    shmps.launch(lambda worker: worker.log(first=1), {}, workers=1, out=(run := tmp_path / "run"))
    with pytest.raises(shmps.InputError, match=r"no \.html page"):
        report.write(str(run), str(run / "run.json"))
    log = (run / "metrics.jsonl").read_bytes()
    with pytest.raises(ZeroDivisionError):
        shmps.launch(lambda worker: 1 / 0, {}, workers=1, out=run, overwrite=True)
    assert (run / "metrics.jsonl").read_bytes() == log
    shmps.launch(lambda worker: worker.log(second=2), {}, workers=1, out=run, overwrite=True)
    assert [each["values"] for each in events(run) if "values" in each] == [{"second": 2}]
    assert sorted(path.name for path in run.iterdir()) == ["checkpoints", "metrics.jsonl", "run.json"]
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(shmps.RunFolderError, match="no run folder"):
        shmps.launch(print, {}, workers=1, out=tmp_path, overwrite=True)
