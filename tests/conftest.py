import gc
import os
import subprocess
import time
import uuid
from pathlib import Path

import psutil
import pytest

from shmps import segments
from shmps.linux import SHARED_MEMORY

MARK = "SHMPS_TEST_MARK"


def pytest_configure(config):
    # Kept between runs, so that only the first one compiles, and apart from the user's own cache.
    os.environ["SHMPS_CACHE_DIR"] = str(Path(config.cache.mkdir("shmps")))


def marked_processes(mark):
    """Every descendant inherits the mark, so this finds orphans too."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                found.append(process)
        except psutil.Error:
            continue
    return found


def abandoned_segments(children):
    """This process's own, and those of its dead children. Other tests and jobs may be running on the host."""
    prefix = f"shmps-{os.getuid()}-"
    jobs = {path.name.removeprefix(prefix).partition(".")[0] for path in SHARED_MEMORY.glob(f"{prefix}*")}
    own, theirs = f"{os.getpid()}-", tuple(f"{pid}-" for pid in children)
    return {
        job for job in jobs if job.startswith(own) or (job.startswith(theirs) and not segments.Segments(job).is_alive())
    }


def record_children(monkeypatch):
    """A list that gets the pid of each command that the test starts."""
    children, start = [], subprocess.Popen.__init__

    def start_and_record(process, *arguments, **options):
        start(process, *arguments, **options)
        children.append(process.pid)

    monkeypatch.setattr(subprocess.Popen, "__init__", start_and_record)
    return children


@pytest.fixture(autouse=True)
def nothing_left_behind(monkeypatch):
    mark = uuid.uuid4().hex
    monkeypatch.setenv(MARK, mark)
    children = record_children(monkeypatch)
    before = abandoned_segments(children)
    yield
    deadline = time.monotonic() + 2
    while (left := (marked_processes(mark), abandoned_segments(children) - before)) != ([], set()):
        if time.monotonic() > deadline:
            for process in left[0]:
                process.kill()
            pytest.fail(f"left behind: {left}")
        gc.collect()
        time.sleep(0.05)
