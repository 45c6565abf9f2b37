"""Jobs inside other people's programs."""

import os
import queue
import re
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmps

COUNTER = {"n": shmps.Dense(())}


def run_script(folder, source, *command):
    (folder / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, *(command or ["script.py"])]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def test_jobs_run_side_by_side_from_threads_that_end():
    def begin(amount):
        return shmps.start(lambda worker: (time.sleep(0.2), worker.push("n", amount)), COUNTER, workers=2)

    with ThreadPoolExecutor(3) as pool:
        jobs = list(pool.map(begin, [1, 2, 3]))
    assert [job.wait().snapshot["n"] for job in jobs] == [2, 4, 6]


def test_workers_get_shared_arguments_their_own_generators_and_few_threads():
    def look(worker, large, strided, small):
        mapped = [line for line in open("/proc/self/maps") if "payload" in line and " r--s " in line]  # noqa: SIM115
        spans = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in mapped]
        for array in (large["x"], strided):
            assert not array.flags.writeable
            assert any(start <= array.ctypes.data < end for start, end in spans)
        small += worker.rank
        sums = float(large["x"].sum()), float(strided.sum()), float(small.sum())
        return sums, worker.rng.random(), os.environ["OPENBLAS_NUM_THREADS"]

    x = np.ones((1000, 100))
    result = shmps.launch(look, {}, args=({"x": x}, x[:, ::2], np.zeros(3)), workers=3, threads=1)
    sums, draws, threads = zip(*result.returns, strict=True)
    assert sums == ((1e5, 5e4, 0), (1e5, 5e4, 3), (1e5, 5e4, 6))
    assert (len(set(draws)), set(threads)) == (3, {"1"})


def test_a_running_job_can_be_read_and_stopped():
    def forever(worker):
        while True:
            worker.push("n", 1)
            worker.step()

    with shmps.start(forever, COUNTER, workers=2) as job:
        with pytest.raises(TimeoutError):
            job.wait(0.01)
        while (early := job.snapshot()).step == 0:
            time.sleep(0.01)
        assert not job.done
        result = job.stop()
    assert result.stopped and job.done and result.returns == [None, None]
    assert early["n"] == 2 * early.step <= result.snapshot["n"] == 2 * result.steps


@pytest.mark.parametrize("command", [["script.py"], ["-c", "exec(open('script.py').read())"]], ids=["file", "notebook"])
def test_a_script_needs_no_main_guard_and_is_left_as_it_was(tmp_path, command):
    source = """
        import multiprocessing, os, signal, threading
        import psutil, shmps

        def host():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            method, own = multiprocessing.get_start_method(allow_none=True), psutil.Process()
            return handlers, dict(os.environ), method, threading.active_count(), own.children(), own.num_fds()

        class Amount:
            value = 3

        def train(worker):
            worker.push("n", Amount.value)
            return Amount()

        before = host()
        for _ in range(2):
            result = shmps.launch(train, {"n": shmps.Dense(())}, workers=2)
            print(result.snapshot["n"], isinstance(result.returns[0], Amount))
        assert host() == before, (host()[2:], before[2:])
    """
    done = run_script(tmp_path, source, *command)
    assert (done.stdout, done.stderr) == ("6.0 True\n" * 2, "")


def test_a_module_that_launches_as_it_is_imported_is_told_so(tmp_path):
    source = """
        import shmps

        def train(worker):
            pass

        shmps.launch(train, {}, workers=1)
    """
    done = run_script(tmp_path, source, "-c", "import script")
    assert done.returncode == 1 and "__main__" in done.stderr.splitlines()[-1]


def test_workers_start_their_own_children_which_end_with_the_job(tmp_path):
    source = """
        import multiprocessing, subprocess
        import shmps

        def square(x):
            return x * x

        def train(worker):
            subprocess.Popen(["sleep", "100"])
            with multiprocessing.get_context(["fork", "spawn"][worker.rank]).Pool(1) as pool:
                return sum(pool.map(square, range(4)))

        if __name__ == "__main__":
            print(shmps.launch(train, {}, workers=2).returns)
    """
    done = run_script(tmp_path, source)
    assert (done.stdout, done.stderr) == ("[14, 14]\n", "")


def test_a_daemonic_process_can_launch_and_its_workers_can_have_children(tmp_path):
    source = """
        import multiprocessing, shmps

        def train(worker):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(abs, (-2,))

        def job():
            return shmps.launch(train, {}, workers=1).returns

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(job))
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "[2]\n", done.stderr


def test_a_job_runs_under_limits_on_address_space_and_open_files(tmp_path):
    source = """
        import resource, numpy as np, shmps

        def train(worker):
            for step in range(6):
                worker.push("e", np.ones((20_000, 19), "f4"), np.arange(20_000) + 20_000 * step)
                worker.step()
                worker.checkpoint(score=step)
                worker.checkpoint()

        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 1024))
        shmps.launch(train, {"e": shmps.Sparse(19)}, workers=2, out="run", snapshot_every=1)
        print(shmps.load("run").lookup("e", [0, 20_000])[:, 0])
        try:
            shmps.launch(print, {"w": shmps.Dense(200_000_000)}, workers=1)
        except shmps.SharedMemoryError as error:
            print(error)
    """
    done = run_script(tmp_path, source)
    assert re.fullmatch(r"\[2\. 0\.\]\n.*(ulimit -v|--shm-size)\n", done.stdout), done.stderr[-600:]


@pytest.mark.parametrize("method", ["wait", "stop", "snapshot"])
def test_waiting_for_a_job_in_its_own_on_event_is_refused_and_does_not_hang(method):
    jobs = queue.Queue()

    def on_event(event):
        if hasattr(event, "values"):
            time.sleep(0.2)
            getattr(jobs.get(), method)()

    jobs.put(job := shmps.start(lambda worker: worker.log(loss=1), COUNTER, workers=1, on_event=on_event))
    with pytest.raises(shmps.InputError, match="on_event"):
        job.wait(20)


def test_an_about_that_is_not_json_is_refused(tmp_path):
    with pytest.raises(shmps.InputError, match="about must be JSON"):
        shmps.launch(print, COUNTER, about={"data": tmp_path})
