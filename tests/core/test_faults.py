import os
import queue
import re
import resource
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest

import shmps
from shmps.linux import SHARED_MEMORY

COUNTER = {"n": shmps.Dense(())}


@pytest.fixture(scope="module", autouse=True)
def events_of_a_stalled_job():
    """Its notice takes ten seconds, which pass during the other tests."""

    def train(worker):
        time.sleep(1000 * (worker.rank == 1))
        worker.barrier()

    events = queue.Queue()
    with shmps.start(train, {}, workers=3, on_event=lambda event: "waited" in event.text and events.put(event)):
        yield events


def stepping_forever():
    def train(worker):
        worker.barrier()
        worker.log(started=1)
        while True:
            worker.push("n", 1)
            worker.step()

    return train


def test_a_workers_exception_arrives_with_its_traceback_while_the_others_wait():
    def faulty_training(worker):
        if worker.rank == 1:
            raise KeyError("lost")
        worker.step()

    with pytest.raises(KeyError, match="lost") as caught:
        shmps.launch(faulty_training, {}, workers=3)
    assert re.search("worker 1.*in faulty_training", str(caught.value.__cause__), re.DOTALL)


class TwoPartError(Exception):
    """Pickles, but does not unpickle."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_two_parts(worker):
    raise TwoPartError(1, 2)


@pytest.mark.parametrize(
    ("function", "kind", "named"),
    [
        (raise_two_parts, RuntimeError, "TwoPartError: 1 and 2"),
        (lambda worker: sys.exit(0), shmps.ShmpsError, "worker 0 raised SystemExit"),
        (lambda worker: os._exit(0), shmps.ProcessDiedError, "worker 0 .* status 0"),
        (lambda worker: (row for row in [1]), shmps.InputError, "cannot be sent back"),
    ],
)
def test_odd_endings_are_named(function, kind, named):
    with pytest.raises(kind, match=named):
        shmps.launch(function, {}, workers=1)


@pytest.mark.parametrize(
    ("name", "mode"), [("worker 1", "sync"), ("worker 0", "async"), ("server 1", "sync"), ("scheduler", "sync")]
)
def test_a_death_ends_the_job_within_two_seconds_and_is_named(name, mode):
    events = queue.Queue()
    with shmps.start(stepping_forever(), COUNTER, workers=2, servers=2, mode=mode, on_event=events.put) as job:
        while not hasattr(events.get(timeout=60), "values"):  # a first launch also has notices
            pass
        os.kill(job.pids[name], signal.SIGKILL)
        with pytest.raises(shmps.ProcessDiedError, match=f"{name} .*SIGKILL"):
            job.wait(2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_launcher_leaves_nothing(number):
    source = """
        import signal, subprocess, time, shmps

        def train(worker):
            subprocess.Popen(["sleep", "100"])
            worker.barrier()
            if worker.rank:
                print("running", flush=True)
                time.sleep(100)
            worker.step()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        shmps.launch(train, {"n": shmps.Dense(())}, workers=2)
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.readline() == "running\n"
        family, pattern = psutil.Process(launcher.pid).children(recursive=True), f"shmps-*-{launcher.pid}-*"
        assert len(family) == 6 and list(SHARED_MEMORY.glob(pattern))
        launcher.send_signal(number)
        errors = launcher.communicate(timeout=2)[1]  # which ends only when all who hold the pipes have
    assert launcher.returncode == (128 + number if number == signal.SIGTERM else -number)
    assert errors.count("Traceback") == (number == signal.SIGINT)
    if number == signal.SIGKILL:
        shmps.launch(lambda worker: None, {}, workers=1)
    assert not list(SHARED_MEMORY.glob(pattern))


def test_too_little_shared_memory_is_an_error_that_gives_the_bytes():
    source = """
        import os, numpy as np, shmps

        def grow(worker):
            while True:
                worker.push("e", np.ones((5000, 19), "f4"), worker.rng.integers(0, 2**62, 5000))
                worker.step()

        keyed = {"e": shmps.Sparse(19)}
        for function, tables, options in [
            (print, {"w": shmps.Dense(10_000_000)}, {}),
            (print, {}, {"args": (np.ones(5_000_000),)}),
            (lambda worker: worker.pull("e", np.arange(1_000_000)), keyed, {}),
            (grow, keyed, {}),
            (grow, keyed, {"mode": "async"}),
        ]:
            try:
                shmps.launch(function, tables, workers=2, **options)
            except shmps.SharedMemoryError as error:
                print(error)
        print(os.listdir("/dev/shm"))
    """
    confined = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("mounting a private /dev/shm is not permitted here")
    done = subprocess.run([*confined, sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True)
    assert re.fullmatch(r"(.* [\d,]+ (more )?bytes are needed.*--shm-size\n){5}\[\]\n", done.stdout), done


def test_a_kernel_that_gets_no_memory_says_so():
    def train(worker):
        ids = np.arange(4_000_000)
        worker._ports["e"]._choose_parcel(len(ids))  # so that the kernel is the first to ask for memory
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 20), resource.RLIM_INFINITY))
        worker.pull("e", ids)

    with pytest.raises(MemoryError, match=r"out of memory: [\d,]+ bytes"):
        shmps.launch(train, {"e": shmps.Sparse(1)}, workers=1)


def test_a_stalled_job_says_whom_it_waits_for(events_of_a_stalled_job):
    assert re.fullmatch(r"workers 0, 2 waited \d+ s for worker 1", events_of_a_stalled_job.get(timeout=60).text)
