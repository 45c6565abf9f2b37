"""Kills the processes of real runs at random moments, and checks that each run still ends with the same model."""

import os
import random
import signal
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
import psutil

import shmps
from shmps.checkpoints.inspection import inspect
from shmps.linux import SHARED_MEMORY
from tests.conftest import MARK, marked_processes
from tests.recovery.jobs import COMMAND, bits, wait_until, write_clicks

CHILDREN = ["worker", "worker", "server", "server", "scheduler"]  # in the order of their start
ROLES = ["worker", "server", "scheduler", "launcher", "group"]
MOMENTS = ["start", "any", "growth", "snapshot", "save"]
KILLS_A_RUN = 10
HANG_SECONDS = 120


def scenarios(folder):
    job = Path(__file__).with_name("soak_job.py")
    clicks = write_clicks(folder / "clicks.csv", 200_000)
    return {
        "sync": [f"{job}:learn", "--checkpoint-every=40", "--snapshot-every=25"],
        "async": [f"{job}:count", "--mode=async", "--checkpoint-every=50", "--snapshot-every=30"],
        "lr": [
            *(f"--train={clicks}", "--label=clicked", "--batch-size=256"),
            *("--checkpoint-every=200", "--snapshot-every=130"),
        ],
    }


class Run:
    def __init__(self, arguments, out):
        self.out, self.log, self.mark, self.launchers = out, out.with_suffix(".log"), uuid.uuid4().hex, []
        self.command = [*COMMAND, "launch", *arguments, "--workers=2", "--servers=2", "--restarts=99", f"--out={out}"]
        self.start()

    def start(self):
        with open(self.log, "a") as log:
            environment = os.environ | {MARK: self.mark}
            self.process = subprocess.Popen([*self.command, "--resume"], stderr=log, env=environment, process_group=0)
        self.launchers.append(self.process.pid)
        self.dead = set()

    def ended(self):
        return self.process.poll() is not None

    def segments(self, part="*", launcher=None):
        return list(SHARED_MEMORY.glob(f"shmps-{os.getuid()}-{launcher or self.process.pid}-*.{part}"))

    def crew(self):
        """Only once it is whole, and none of it has been killed."""
        with suppress(psutil.Error):
            children = sorted(psutil.Process(self.process.pid).children(), key=lambda each: each.pid)
            if len(children) == len(CHILDREN) and not self.dead & {each.pid for each in children}:
                return children
        return None

    def table_bytes(self):
        with suppress(FileNotFoundError):
            return sum(path.stat().st_blocks for path in self.segments("tables"))

    def await_moment(self, moment, rng):
        """Gives the moment that it found, which is "any" if the one asked for did not come."""
        if moment == "start":
            time.sleep(rng.uniform(0, 0.3))
            return moment
        numbers = self.segments("snapshot-*")
        wait_until(lambda: self.ended() or set(self.segments("snapshot-[1-9]*")) - set(numbers), HANG_SECONDS)
        time.sleep(rng.uniform(0, 0.05))
        size, deadline = self.table_bytes(), time.monotonic() + 0.3
        has_come = {
            "any": lambda: True,
            "growth": lambda: self.table_bytes() != size,
            "snapshot": lambda: self.segments("filling"),
            "save": lambda: list(self.out.glob("checkpoints/*.partial")),
        }[moment]
        while time.monotonic() < deadline:
            if has_come():
                return moment
        return "any"

    def kill(self, role, moment, rng):
        """Gives the moment, or None if the run ended first."""
        crew = wait_until(lambda: self.ended() or self.crew(), HANG_SECONDS)
        moment = self.await_moment(moment, rng)
        if self.ended():
            return None
        if role in CHILDREN:
            victim = rng.choice([each for each, its in zip(crew, CHILDREN, strict=True) if its == role])
            try:
                victim.kill()
            except psutil.NoSuchProcess:
                return None
            self.dead.add(victim.pid)
            return moment
        os.killpg(self.process.pid, signal.SIGKILL)
        for child in crew if role == "group" else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        assert self.process.wait() in (0, -signal.SIGKILL), self.log.read_text()
        self.check_at_rest()
        self.start()
        return moment

    def check_at_rest(self):
        wait_until(lambda: not marked_processes(self.mark), 5)
        report = inspect(self.out)
        assert not report["running"] and not any(each["fault"] for each in report["checkpoints"]), report
        if report["checkpoints"]:
            assert len(shmps.load(self.out))

    def finish(self):
        assert self.process.wait(HANG_SECONDS) == 0, self.log.read_text()
        self.check_at_rest()
        assert "damaged" not in self.log.read_text()
        assert not [path for launcher in self.launchers for path in self.segments(launcher=launcher)]
        assert not list(self.out.rglob("*.partial"))
        return bits(shmps.load(self.out))


def soak(folder, kills, seed, names=("sync", "async", "lr")):
    """Gives how many kills hit each role, moment and scenario."""
    rng, tally, sent, expected, offered = random.Random(seed), Counter(), 0, {}, scenarios(folder)
    for number in range(10 * kills):
        name = names[(seed + number) % len(names)]
        if name not in expected:
            expected[name] = Run(offered[name], folder / name).finish()
        run = Run(offered[name], folder / f"{name}-{number}")
        try:
            roles = [role for _ in range(KILLS_A_RUN // len(ROLES)) for role in rng.sample(ROLES, len(ROLES))]
            for role in roles[: kills - sent]:
                if not (moment := run.kill(role, rng.choice(MOMENTS), rng)):
                    break
                tally.update([role, moment, name])
                sent += 1
            assert run.finish() == expected[name], f"another model:\n{run.log.read_text()}"
        finally:
            run.process.kill()
            run.process.wait()
        if sent == kills:
            return tally
    raise AssertionError("the runs end before they can be killed")


@click.command(help=__doc__)
@click.option("--kills", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(kills, seed):
    with tempfile.TemporaryDirectory() as folder:
        tally = soak(Path(folder), kills, seed)
    print(f"{kills} kills, the same models: {', '.join(f'{name} {count}' for name, count in sorted(tally.items()))}")


if __name__ == "__main__":
    main()
