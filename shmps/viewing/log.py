"""Reads a run's metrics log in one pass, into series of a bounded size."""

from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

_MOST_POINTS, _MOST_SERIES, _MOST_NOTICES = 500, 200, 50


class Series:
    """Means by step. When there are too many, neighbours merge."""

    def __init__(self) -> None:
        self._width, self._sums = 1, dict[int, list[float]]()

    def add(self, step: int, value: float) -> None:
        self._merge(step // self._width, step, value, 1)
        while len(self._sums) > _MOST_POINTS:
            old, self._sums, self._width = self._sums, {}, 2 * self._width
            for key, sums in old.items():
                self._merge(key // 2, *sums)

    def _merge(self, key: int, steps: float, values: float, count: float) -> None:
        sums = self._sums.setdefault(key, [0.0, 0.0, 0.0])
        sums[:] = sums[0] + steps, sums[1] + values, sums[2] + count

    def forget_after(self, step: int) -> None:
        self._sums = {key: sums for key, sums in self._sums.items() if key * self._width <= step}

    def points(self) -> list[tuple[float, float]]:
        return [(steps / count, values / count) for _, (steps, values, count) in sorted(self._sums.items())]


class Log:
    """Its clock counts only the time for which a job ran. A line that a kill cut short is passed over."""

    def __init__(self, path: Path) -> None:
        self.facts: dict[str, Any] = {}
        self.series: dict[str, Series] = {}
        self.attempts: list[list[dict[str, Any]]] = []  # the samples of each launch, with `clock`
        self.breaks: list[tuple[float, str]] = []
        self.notices = deque[tuple[float, str]](maxlen=_MOST_NOTICES)
        self.curves: dict[str, Any] = {}
        self.clock, self.outcome, self._offset = 0.0, "", 0.0
        with open(path, "rb") as lines:
            for line in lines:
                with suppress(msgspec.DecodeError, KeyError, TypeError, ValueError, IndexError, AttributeError):
                    self._take(msgspec.json.decode(line))

    def _take(self, line: dict[str, Any]) -> None:
        if (event := line["event"]) == "start":
            if self.attempts:
                self.breaks.append((self.clock, f"resumed from step {line['step']:,}"))
            self.facts, self.outcome, self._offset = line, "", self.clock - line["time"]
            self.attempts.append([])
        for series in self.series.values() if event in ("start", "restart") else ():
            series.forget_after(line["step"])  # those steps are made again
        self.clock = max(self.clock, line["time"] + self._offset) if self.attempts else 0.0
        if event == "log":
            for name, value in line["values"].items():
                if value is not None and (name in self.series or len(self.series) < _MOST_SERIES):
                    (self.series.get(name) or self.series.setdefault(name, Series())).add(line["step"], float(value))
        elif event == "sample":
            self.attempts[-1].append(line | {"clock": self.clock})
        elif event == "restart":
            self.breaks.append((self.clock, f"restarted from step {line['step']:,}: {line['cause']}"))
        elif event == "notice":
            self.notices.append((self.clock, str(line["text"])))
        elif event == "curves" and (line["held_out"] or not self.curves.get("held_out")):
            self.curves = {key: line[key] for key in ("epoch", "held_out", "probability", "negatives", "positives")}
        elif event == "end":
            self.outcome = str(line["outcome"])
