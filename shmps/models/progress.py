"""Tells the user on standard error how the training goes: a bar on a terminal, plain lines in a log."""

import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from shmps.models.objective import Objective
from shmps.runtime.events import Logged, Notice

SECONDS_BETWEEN_LINES = 10.0
NOTES = {"linear_only": "linear part", "refit": "refit on all rows"}
BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt} rows, {rate_fmt}{postfix}"


class Progress:
    """Receives a job's events. Workers log their epoch's running sums, and the first logs each epoch's totals."""

    def __init__(self, objective: Objective, rows: int, quiet: bool = False) -> None:
        self.objective, self.quiet = objective, quiet
        self.rows = rows  # in an epoch; an estimate until one has ended
        self.epoch = -1
        self.sums: dict[int, tuple[float, float]] = {}
        self.last_line = time.monotonic()
        self.bar: Any = None

    def __call__(self, event: Logged | Notice) -> None:
        if isinstance(event, Notice):
            self.say(event.text)
        elif "rows_a_second" in event.values:
            self.end_epoch(event.values)
        else:
            self.advance(event.rank, event.values)

    def say(self, line: str) -> None:
        self.close()
        self.last_line = time.monotonic()
        if not self.quiet:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def advance(self, rank: int, values: Mapping[str, float]) -> None:
        if values["epoch"] != self.epoch:
            self.epoch, self.sums = int(values["epoch"]), {}
        self.sums[rank] = values["rows"], values["loss"] * values["rows"]
        rows, loss = map(sum, zip(*self.sums.values(), strict=True))
        described = self.objective.describe(loss / rows)
        if not self.quiet and sys.stderr.isatty():
            self.draw(int(rows), described)
        elif time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES:
            self.say(f"epoch {self.epoch}: {rows:,.0f} of about {self.rows:,} rows, {described}")

    def draw(self, rows: int, loss: str) -> None:
        if self.bar is None:
            self.bar = make_bar(f"epoch {self.epoch}", self.rows, rows)
        self.bar.total = max(self.rows, rows)
        self.bar.set_postfix_str(loss, refresh=False)
        self.bar.update(rows - self.bar.n)

    def end_epoch(self, values: Mapping[str, float]) -> None:
        self.rows = int(values["rows"])
        parts = [f"{self.rows:,} rows", self.objective.describe(values["loss"])]
        if "held_out_loss" in values:
            parts.append(f"held-out {self.objective.describe(values['held_out_loss'])}")
        parts.append(f"{values['rows_a_second']:,.0f} rows/s")
        notes = ", ".join(note for key, note in NOTES.items() if values[key])
        self.say(f"epoch {values['epoch']:.0f}{notes and f' ({notes})'}: {', '.join(parts)}")


def make_bar(title: str, total: int, done: int) -> Any:
    from tqdm import tqdm

    # tqdm's own lock would fix the host program's start method, and its monitor thread would outlive the job.
    bar = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    return bar(
        desc=title, total=total, initial=done, unit=" rows", unit_scale=True, leave=False, bar_format=BAR, miniters=1
    )
