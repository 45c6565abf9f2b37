"""A job that is stopped or killed ends with the model of an unbroken one."""

import os
import re
import signal
import subprocess
import time
from contextlib import nullcontext, suppress

import numpy as np
import psutil
import pytest

import shmps
from shmps.checkpoints.folder import RunFolder
from tests.recovery import jobs
from tests.recovery.jobs import bits, checkpoints, first_time, wait_until

TABLES = jobs.every_table()


def start(at_step=None, **options):
    return shmps.start(jobs.train, TABLES, args=(list(TABLES), jobs.data(), at_step), **{"workers": 2} | options)


@pytest.fixture(scope="module")
def unbroken():
    result = start().wait()
    return bits(result.snapshot), result.returns


def test_a_stopped_run_resumes_to_the_same_bits_for_every_optimizer(unbroken, tmp_path):
    def dawdle(worker):
        if worker.steps >= 25:
            (tmp_path / "far").touch()
            time.sleep(0.2)

    with start(dawdle, out=tmp_path / "run") as job:
        wait_until((tmp_path / "far").exists)
        stopped = job.stop()
    assert stopped.stopped and 25 <= stopped.steps < jobs.STEPS
    assert bits(shmps.load(tmp_path / "run")) == bits(stopped.snapshot) != unbroken[0]
    resumed = start(out=tmp_path / "run", resume=True, servers=3).wait()
    assert (bits(resumed.snapshot), resumed.returns) == unbroken
    assert bits(shmps.load(tmp_path / "run")) == unbroken[0]


def test_killing_each_role_changes_no_bit(unbroken, tmp_path):
    victims, notices = {3: "worker 1", 20: "server 0", 33: "scheduler", 47: "server 1"}, []

    def linger(worker):
        if worker.rank == 0 and worker.steps in victims and first_time(tmp_path / str(worker.steps)):
            time.sleep(100)

    with start(linger, servers=2, restarts=4, checkpoint_every=9, on_event=notices.append) as job:
        for step, name in victims.items():
            wait_until((tmp_path / str(step)).exists)
            os.kill(job.pids[name], signal.SIGKILL)
        result = job.wait()
    assert (bits(result.snapshot), result.returns, result.restarts) == (*unbroken, 4)
    assert [re.sub(r" \(pid \d+\)", "", each.text) for each in notices if "restart" in each.text] == [
        "worker 1 was killed by SIGKILL; restart 1 of 4, from the beginning",
        "server 0 was killed by SIGKILL; restart 2 of 4, from step 18",
        "scheduler was killed by SIGKILL; restart 3 of 4, from step 27",
        "server 1 was killed by SIGKILL; restart 4 of 4, from step 45",
    ]


def test_a_death_during_the_final_save_costs_no_restart(tmp_path):
    tables = {"e": shmps.Sparse(16, 500_000, init=1)}
    with shmps.start(lambda worker: worker.rank, tables, workers=2, out=tmp_path) as job:
        wait_until(lambda: RunFolder(tmp_path).numbers(partial=True) or job.done)
        for pid in job.pids.values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert job.wait().returns == [0, 1]
    assert (shmps.load(tmp_path)["e"] == 1).all()


def test_checkpoints_come_by_time_although_better_scores_keep_coming(tmp_path):
    def improve(worker):
        while not RunFolder(tmp_path).numbers() or worker.steps < 2:
            worker.step()
            worker.checkpoint(score=-worker.steps)

    with shmps.start(improve, {"w": shmps.Dense(1)}, workers=1, out=tmp_path, checkpoint_seconds=0.3) as job:
        assert job.wait(30).snapshot.step == job.wait().steps


def test_restarts_are_bounded_and_the_last_cut_is_saved(tmp_path):
    def doomed(worker):
        worker.push("w", np.ones(1, "f4"))
        worker.step()
        worker.checkpoint(score=-worker.steps)
        jobs.die()

    with pytest.raises(shmps.ProcessDiedError, match=r"killed by SIGKILL, after 1 restart$"):
        shmps.launch(doomed, {"w": shmps.Dense(1)}, workers=1, restarts=1, out=tmp_path)
    assert shmps.load(tmp_path)["w"] == 2


@pytest.mark.parametrize("mode", ["async", "bounded"])
def test_no_row_is_skipped_or_counted_twice(mode, tmp_path):
    def count(worker):
        for rows in worker.batches(3000, 30, epochs=2):
            worker.push("seen", np.ones((len(rows), 1), "f4"), rows)
            if worker.rank == 0 and worker.steps in (70, 190) and first_time(tmp_path / str(worker.steps)):
                jobs.die()
            time.sleep(0.001 * (worker.rank == 0))
            worker.step()

    options = {"workers": 3, "mode": mode, "checkpoint_every": 23, "out": tmp_path / "run", "restarts": 1}
    with pytest.raises(shmps.ProcessDiedError):
        shmps.launch(count, {"seen": shmps.Sparse(1)}, **options)
    assert shmps.load(tmp_path / "run").step > 100
    ids, seen = shmps.launch(count, {"seen": shmps.Sparse(1)}, resume=True, **options).snapshot["seen"]
    assert ids.tolist() == list(range(3000)) and (seen == 2).all()


def epoch_by_epoch(worker, mark, remember, numbered):
    for epoch in range(worker.state.get("epoch", 0), 6):
        for rows in worker.batches(10, 2, call=epoch if numbered else None):
            worker.push("seen", np.ones((len(rows), 1), "f4"), rows)
            worker.step()
            if worker.steps == 13 and first_time(mark):
                jobs.die()
        if remember:
            worker.state["epoch"] = epoch + 1


def test_a_loop_over_epochs_resumes_or_says_how_it_can(tmp_path):
    def seen(name, remember, numbered, **options):
        arguments, tables = (tmp_path / f"{name}.died", remember, numbered), {"seen": shmps.Sparse(1, 10)}
        options |= {"workers": 1, "restarts": 1, "checkpoint_every": 4, "out": tmp_path / name}
        return set(shmps.launch(epoch_by_epoch, tables, args=arguments, **options).snapshot["seen"].flat)

    assert seen("replayed", remember=False, numbered=False) == {6}
    with pytest.raises(shmps.InputError, match="call=epoch"):
        seen("remembered", remember=True, numbered=False)
    assert seen("remembered", remember=True, numbered=True, resume=True) == {6}


def test_workers_with_nothing_of_their_own_resume_in_another_number(tmp_path):
    def count(worker):
        for rows in worker.batches(100, 10):
            worker.push("seen", np.ones((len(rows), 1), "f4"), rows)
            worker.step()
            if worker.steps == 6 and worker.count == 2:
                jobs.die()

    tables = {"seen": shmps.Sparse(1)}
    with pytest.raises(shmps.ProcessDiedError):
        shmps.launch(count, tables, workers=2, checkpoint_every=4, out=tmp_path)
    result = shmps.launch(count, tables, workers=3, out=tmp_path, resume=True)
    assert result.snapshot.lookup("seen", np.arange(100)).ravel().tolist() == [1] * 100 and result.steps == 10


def test_async_workers_with_long_steps_still_get_checkpoints(tmp_path):
    def uneven(worker):
        if worker.rank == 0:
            wait_until((tmp_path / "said").exists)
        while not RunFolder(run).numbers():
            time.sleep(0.01)
            worker.step()

    def listen(event):
        if "worker 0 ended no step in 2 s" in event.text:
            (tmp_path / "said").touch()

    run = tmp_path / "run"
    options = {"workers": 2, "mode": "async", "checkpoint_every": 5, "out": run, "on_event": listen}
    shmps.launch(uneven, {"w": shmps.Dense(1)}, **options)
    assert (tmp_path / "said").exists() and len(checkpoints(run)) == 2


def test_the_newest_and_the_best_are_kept_through_a_restart(tmp_path):
    def scored(worker):
        while worker.steps < 9:
            worker.push("w", np.ones(1, "f4"))
            worker.step()
            worker.checkpoint(score=abs(worker.steps - 3))
            if worker.steps == 3 and first_time(tmp_path / "died"):
                jobs.die()

    run = tmp_path / "run"
    result = shmps.launch(scored, {"w": shmps.Dense(1)}, workers=1, restarts=1, checkpoint_every=2, keep=2, out=run)
    assert result.snapshot["w"] == shmps.load(run)["w"] == 3
    assert [each.manifest["step"] for each in checkpoints(run)] == [3, 8, 9]


def test_a_new_run_starts_from_an_old_model_with_its_optimizer_state(tmp_path):
    def push(worker, ids):
        worker.push("e", np.full((len(ids), 1), 3, "f4"), ids)
        worker.step()
        return worker.steps

    table, notices = shmps.Sparse(1, optimizer=shmps.Adagrad(1.0)), []
    shmps.launch(push, {"e": table}, args=([1, 2],), workers=1, out=tmp_path)
    tables = {"e": table, "new": shmps.Dense(1, init=7)}
    result = shmps.launch(push, tables, args=([2, 3],), workers=3, start_from=tmp_path, on_event=notices.append)
    np.testing.assert_allclose(result.snapshot.lookup("e", [1, 2, 3]).ravel(), [-1, -1 - 0.5**0.5, -1], rtol=1e-6)
    assert result.snapshot["new"] == 7 and result.returns == [1] * 3 and "'new' is not in" in notices[0].text
    with pytest.raises(shmps.RunFolderError, match=r"table 'e' is keyed \(0, 1\)"):
        shmps.launch(push, {"e": shmps.Sparse(2)}, start_from=tmp_path)


def test_lr_has_the_same_bits_after_a_kill_and_a_stop(tmp_path):
    clicks, run = jobs.write_clicks(tmp_path / "clicks.csv", 40_000), tmp_path / "run"
    expected = bits(shmps.train(train=clicks, label="clicked", workers=2, batch_size=32).snapshot)
    arguments = ["launch", "--train", clicks, "--label=clicked", "--workers=2", "--batch-size=32", "--out", run]
    with subprocess.Popen([*jobs.COMMAND, *arguments, "--checkpoint-every=300"], stderr=-1, text=True) as process:
        wait_until(RunFolder(run).numbers)
        psutil.Process(process.pid).children()[0].kill()
        wait_until(lambda: max(RunFolder(run).numbers(), default=0) >= 4)
        process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == 130 and "restart 1 of 3" in errors and "--resume continues it" in errors
    text = clicks.read_text()
    clicks.write_text(text.replace("\n1,", "\n0,", 1))
    assert "train has changed" in jobs.command(*arguments, "--resume").stderr
    clicks.write_text(text)
    assert jobs.command(*arguments, "--resume").returncode == 0
    assert bits(shmps.load(run)) == expected


JOB = """
import pathlib, time, numpy as np, shmps
tables = {"w": shmps.Dense(1)}
def count(worker):
    while True:
        worker.push("w", np.ones(1, "f4"))
        worker.step()
        pathlib.Path(__file__).with_name("going").touch()
def hang(worker):
    pathlib.Path(__file__).with_name("going").touch()
    time.sleep(100)
"""


def launch_file(folder, function, *flags):
    (folder / "job.py").write_text(JOB)
    arguments = ["launch", f"{folder}/job.py:{function}", "--workers=2", "--out", folder / "run", *flags]
    process = subprocess.Popen([*jobs.COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    wait_until((folder / "going").exists)
    return process


@pytest.mark.parametrize(
    ("number", "everyone"), [(signal.SIGINT, True), (signal.SIGTERM, False), (signal.SIGTERM, True)]
)
def test_a_signal_saves_a_checkpoint(number, everyone, tmp_path):
    with launch_file(tmp_path, "count") as process:
        shmps.attach(tmp_path / "run")  # answered only once the scheduler and the server are up
        for each in [*(psutil.Process(process.pid).children() if everyone else ()), process]:
            each.send_signal(number)
        errors = process.stderr.read()
    saved = shmps.load(tmp_path / "run")
    assert process.returncode == 128 + number and f"stopped at step {saved.step:,}, and saved" in errors
    assert saved["w"] == 2 * saved.step > 0


def test_a_second_interrupt_does_not_wait(tmp_path):
    with launch_file(tmp_path, "hang") as process:
        process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        process.send_signal(signal.SIGINT)
        assert "stopped at once" in process.stderr.read()
    assert process.returncode == 130


@pytest.mark.parametrize("listed", [True, False])
def test_batches_that_were_read_ahead_are_not_lost_in_silence(tmp_path, listed):
    def train(worker):
        for _ in range(6):
            dealt = list(worker.batches(100, 10))
            for rows in dealt if listed or not dealt else [np.concatenate(dealt)]:
                if worker.steps == 5 and not (tmp_path / "died").exists():
                    (tmp_path / "died").touch()
                    os._exit(1)
                worker.push("n", len(rows))
                worker.step()

    with pytest.raises(shmps.InputError, match="not over a list") if listed else nullcontext():
        result = shmps.launch(train, {"n": shmps.Dense(())}, workers=1, restarts=1, checkpoint_every=2)
        assert (result.restarts, result.snapshot["n"]) == (1, 600)
