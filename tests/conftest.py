import gc
import os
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


def abandoned_segments():
    """This process's own, and those whose launcher is gone. Other jobs may be running on the host."""
    prefix = f"shmps-{os.getuid()}-"
    jobs = {path.name.removeprefix(prefix).partition(".")[0] for path in SHARED_MEMORY.glob(f"{prefix}*")}
    return [job for job in jobs if job.startswith(f"{os.getpid()}-") or not segments.Segments(job).is_alive()]


@pytest.fixture(autouse=True)
def nothing_left_behind(monkeypatch):
    mark = uuid.uuid4().hex
    monkeypatch.setenv(MARK, mark)
    before = set(abandoned_segments())
    yield
    deadline = time.monotonic() + 2
    while (left := (marked_processes(mark), set(abandoned_segments()) - before)) != ([], set()):
        if time.monotonic() > deadline:
            for process in left[0]:
                process.kill()
            pytest.fail(f"left behind: {left}")
        gc.collect()
        time.sleep(0.05)
