"""The model store, and those who read it while the job runs."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import shmps
from shmps.checkpoints.folder import RunFolder
from shmps.memory import FIRST_OFFSET, Arena
from shmps.segments import OwnedSegments
from shmps.snapshots import store
from shmps.snapshots.recovery import Cut, Cuts
from shmps.tables.image import Image
from tests.recovery import jobs
from tests.recovery.jobs import wait_until


@pytest.fixture
def segments():
    owned = OwnedSegments()
    yield owned
    owned.close()


@pytest.fixture
def ring(segments):
    forms = {"w": shmps.Dense(3).form, "e": shmps.Sparse(2, 4).form}
    filled = store.Store(segments, Image.create(Arena.private(1 << 20), forms, 1, {}), keep=3)
    for iteration in range(3):
        filled.put(iteration, 10 * iteration, model(iteration))
    return filled


def model(value):
    return {"w": np.full(3, value), "e": np.full((4, 2), -value)}


def test_slots_are_reused_unless_a_reader_holds_them(ring, segments):
    held, inodes = store.read(segments, 1), [segments.path(f"snapshot-{each}").stat().st_ino for each in range(3)]
    weights = held["w"]
    del held
    for iteration in (3, 4, 7):
        ring.put(iteration, 10 * iteration, model(iteration))
    reused = [segments.path(f"snapshot-{each}").stat().st_ino in inodes for each in (3, 4, 7)]
    assert reused == [True, False, True] and weights.tolist() == [1] * 3 and not weights.flags.writeable
    assert list(store.held(segments)) == [3, 4, 7] and min(store.held(segments).values()) > 0
    newest = store.read_newest(segments)
    assert (newest.iteration, newest.step, newest.lookup("e", [3]).tolist()) == (7, 70, [[-7, -7]])
    with pytest.raises(shmps.InputError, match="no iteration 1; it holds 3, 4, 7"):
        store.read(segments, 1)


@pytest.mark.parametrize(
    ("iteration", "weights", "message"),
    [
        (2, model(9), "at least 3, not 2"),
        (0, None, "at least 3, not 0"),
        (3, {}, "empty"),
        (3, {"w": np.ones(3)}, "lacks the tensor 'e'"),
        (3, model(9) | {"x": np.ones(3)}, "unknown tensor 'x'"),
        (3, model(9) | {"w": np.ones(1)}, r"shape \(3,\), not \(1,\)"),
        (3, model(9) | {"w": list("abc")}, "real numbers"),
    ],
)
def test_a_bad_model_is_refused_before_anything_is_evicted(iteration, weights, message, ring, segments):
    with pytest.raises(shmps.InputError, match=message):
        ring.put(iteration, 0, weights)
    assert [store.read(segments, each)["w"][0] for each in range(3)] == [0, 1, 2]


def test_a_cut_restores_an_arena_whose_writer_died_while_it_grew(segments):
    tables, cuts, size = Arena.create(segments.path("tables")), Cuts(segments, threads=2), 5 << 20
    first, hole, last = (tables.allocate(size) for _ in range(3))
    for value, offset in enumerate((first, hole, last), 1):
        tables.array(offset, np.uint8, (size,)).fill(value)
    tables.note = b"{}"
    tables.free(hole, size)
    cuts.take(tables, Cut(1, 5, None, [5], [b"record"]))
    for offset in (tables.allocate(size), tables.allocate(2 * size)):
        tables.array(offset, np.uint8, (size,)).fill(9)
    tables.free(first, size)
    tables.array(0, np.uint8, (FIRST_OFFSET,)).fill(0x7F)
    tables.restore(cuts.open(1), threads=2)
    offsets = (first, last, tables.allocate(size), tables.allocate(2 * size))
    found = [(part.min(), part.max()) for part in (tables.array(offset, np.uint8, (size,)) for offset in offsets)]
    assert found == [(1, 1), (3, 3), (0, 0), (0, 0)] and cuts.read(1).records == [b"record"]


def insert(worker):
    """One request adds the same amount to the keyed table and to every shard of the dense one."""
    ones, amount = np.ones((8, 2), "f4"), np.ones(20_000, "f4")
    while True:
        worker.push({"rows": ones, "pushes": amount}, ids={"rows": worker.rng.integers(2**62, size=8)})
        worker.step()
        time.sleep(0.0005 * (worker.steps % 4 == 0))


def inserted(snapshot):
    pushes, (ids, weights) = snapshot["pushes"], snapshot["rows"]
    assert pushes.min() == pushes.max() == len(ids) / 8 and (weights == 1).all()
    return len(ids)


GROWING = {"rows": shmps.Sparse(2), "pushes": shmps.Dense(20_000)}


def test_fifty_snapshots_are_consistent_while_four_workers_insert():
    with shmps.start(insert, GROWING, workers=4, mode="async") as job:
        wait_until(lambda: inserted(job.snapshot()))
        snapshots = [job.snapshot() for _ in range(50)]
    sizes = list(map(inserted, snapshots))
    assert sizes == sorted(sizes) and len(set(sizes)) > 25


def test_numbered_snapshots_begin_with_the_initial_weights(tmp_path):
    def count(worker):
        for _ in range(7):
            worker.push("w", np.ones(1, "f4"))
            worker.step()
        (tmp_path / "far").touch()
        time.sleep(100)

    with shmps.start(count, {"w": shmps.Dense(1, init=5)}, workers=1, snapshot_every=2, keep_snapshots=4) as job:
        wait_until((tmp_path / "far").exists)
        assert {each: job.snapshot(each)["w"][0] for each in job.snapshots()} == {0: 5, 1: 7, 2: 9, 3: 11}
        assert (job.snapshot()["w"], list(job.snapshots())) == (12, [1, 2, 3, 4])


READER = """
import sys, shmps
from tests.recovery.test_readers import inserted
held = shmps.attach(sys.argv[1])
print(inserted(held), flush=True)
input()
print(inserted(held), flush=True)
while True:
    shmps.attach(sys.argv[1])
"""


def test_a_reader_that_is_frozen_or_killed_holds_nothing_up(tmp_path):
    with shmps.start(insert, GROWING, workers=2, mode="async", out=tmp_path / "run") as job:
        wait_until(lambda: inserted(job.snapshot()))
        arguments = [sys.executable, "-c", READER, tmp_path / "run"]
        with subprocess.Popen(arguments, cwd=jobs.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
            try:
                before = int(reader.stdout.readline())
                reader.send_signal(signal.SIGSTOP)
                for _ in range(4):
                    wait_until(lambda: inserted(job.snapshot()) > before)
                reader.send_signal(signal.SIGCONT)
                os.write(reader.stdin.fileno(), b"\n")
                assert int(reader.stdout.readline()) == before
            finally:
                reader.kill()
        later = inserted(job.snapshot())
        wait_until(lambda: inserted(job.snapshot()) > later)
        assert len(job.snapshots()) == 3
        with pytest.raises(shmps.RunFolderError, match="no model yet"):  # a copy of the folder has no job
            shmps.attach(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    assert inserted(shmps.attach(tmp_path / "run")) > later


def test_predict_reads_a_run_that_has_no_checkpoint_yet(tmp_path):
    clicks, run = jobs.write_clicks(tmp_path / "clicks.csv", 2000), tmp_path / "run"
    arguments = ["launch", "--train", clicks, "--label=clicked", "--workers=1", "--epochs=1000000", "--out", run]
    with subprocess.Popen([*jobs.COMMAND, *arguments, "--checkpoint-seconds=1000"], stderr=subprocess.DEVNULL) as job:
        try:
            wait_until(lambda: (run / "run.json").exists() and shmps.attach(run).step > 50)
            predicted = np.array(jobs.command("predict", run, clicks).stdout.split(), float)
            assert job.poll() is None and not RunFolder(run).numbers()
        finally:
            job.terminate()
    labels = np.loadtxt(clicks, delimiter=",", skiprows=1, usecols=0)
    assert np.corrcoef(predicted, labels)[0, 1] > 0.3
