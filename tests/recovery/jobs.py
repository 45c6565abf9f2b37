"""Jobs whose final model shows any lost or repeated step, and ways to disturb them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import shmps
from shmps.checkpoints.folder import RunFolder

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "shmps_cli"]
OPTIMIZERS = {
    "sum": shmps.Sum(),
    "sgd": shmps.SGD(shmps.Cosine(0.1, 100)),
    "momentum": shmps.Momentum(0.01, nesterov=True),
    "adam": shmps.Adam(0.01, weight_decay=0.01),
    "lazy": shmps.LazyAdam(0.01),
    "adagrad": shmps.Adagrad(0.1),
    "rowwise": shmps.Adagrad(0.1, rowwise=True),
    "ftrl": shmps.FTRL(0.1, l1=0.001),
}
ROWS, SIZE, EPOCHS = 400, 20, 3
STEPS = ROWS // SIZE * EPOCHS


def every_table(optimizers=OPTIMIZERS):
    tables = {}
    for name, optimizer in optimizers.items():
        options = {"init": "gaussian_random&0&0&0.1", "optimizer": optimizer}
        tables[f"dense {name}"] = shmps.Dense((5, 3), **options)
        tables[f"fixed {name}"] = shmps.Sparse(3, 50, **options)
        tables[f"keyed {name}"] = shmps.Sparse(3, admit=2, **options)
    return tables


def train(worker, names, data, at_step=None):
    """Each gradient depends on the weights, the rows, the generator and the state."""
    worker.state.setdefault("drift", np.zeros(3, "f4"))
    for rows in worker.batches(len(data), SIZE, EPOCHS):
        worker.state["drift"] += data[rows].mean(0)
        for name in names:
            ids = {"dense": None, "fixed": rows % 50, "keyed": rows % 150 * 2**40}[name.split()[0]]
            weights = worker.pull(name, ids)
            noise = worker.rng.standard_normal(weights.shape, "f4")
            worker.push(name, 0.1 * (noise + worker.state["drift"] - np.tanh(weights)), ids)
            if name.startswith("keyed") and worker.steps % 13 == 12:
                worker.shrink(name, idle=9)
        if worker.steps == 7:
            worker.set_lr(names[-1], 0.05)
        worker.step(weight=len(rows))
        if at_step:
            at_step(worker)
    return worker.state["drift"].tolist()


def data():
    return (np.arange(3 * ROWS, dtype="f4").reshape(ROWS, 3) * 37 % 101 - 50) / 64


def bits(snapshot):
    return {
        name: b"".join(part.tobytes() for part in table) if isinstance(table, tuple) else table.tobytes()
        for name, table in snapshot.items()
    }


def first_time(mark):
    """True only once for each path, across processes and restarts."""
    try:
        mark.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
    return found


def checkpoints(run):
    return [RunFolder(run).open(number) for number in RunFolder(run).numbers()]


def command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def write_clicks(path, rows):
    rng = np.random.default_rng(0)
    user, item = rng.integers(rows // 20, size=rows), rng.integers(20, size=rows)
    clicked = rng.random(rows) < 1 / (1 + np.exp(-np.sin(user) - np.cos(item)))
    lines = (f"{int(label)},u{one},i{other}\n" for label, one, other in zip(clicked, user, item, strict=True))
    path.write_text("clicked,user,item\n" + "".join(lines))
    return path


def survive_endings(folder, steps):
    """Its job.toml must end with the same bits after a kill and a Ctrl-C as when it is left alone.

    The job sleeps for PAUSE seconds in each task, so that the runs to be ended do not finish first.
    """
    launch, run = [*COMMAND, "launch", folder / "job.toml", "--workers", "2", "--out"], folder / "run"
    subprocess.run([*launch, folder / "whole"], check=True)
    for ending in (signal.SIGKILL, signal.SIGINT):
        before = RunFolder(run).numbers()
        with subprocess.Popen([*launch, run, "--resume"], env=os.environ | {"PAUSE": "0.02"}) as process:
            wait_until(lambda before=before: RunFolder(run).numbers() != before)
            assert shmps.attach(run).step > 0
            process.send_signal(ending)
        assert shmps.load(run).step < steps
    subprocess.run([*launch, run, "--resume"], check=True)
    assert bits(shmps.load(run)) == bits(shmps.load(folder / "whole")) and shmps.load(run).step == steps
