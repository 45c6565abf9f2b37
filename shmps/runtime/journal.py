"""What a job tells the world as it runs: the run folder's metrics log, and the segment that `shmps status` reads."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import msgspec

from shmps.checkpoints.folder import RunFolder
from shmps.runtime.events import Logged, Noted, Notice
from shmps.segments import Segments, open_private
from shmps.settings import JobSettings
from shmps.snapshots.recovery import Cut

STATUS = "status"
_LEAST_SECONDS, _STATUS_SECONDS = 0.1, 1.0
_SHARE_OF_AGE = 0.02  # between a log's samples, so that a run of any length has some hundreds
RATE_STEPS = 10  # the fewest that a rate is taken over
_MOST_LOGGED = 500_000  # lines, after which each worker gets one a second for each set of names
_MOST_LATEST = 32  # logged names in a status


def kind_of(about: Any) -> str:
    keys = about if isinstance(about, dict) else {}
    return (
        str(keys["model"]) if "model_version" in keys else next(iter(keys.keys() & {"evolve", "federate"}), "function")
    )


def _line(event: str, **facts: Any) -> bytes:
    return msgspec.json.encode({"event": event, "time": round(time.time(), 3), **facts})


def log_search(folder: RunFolder, entries: Sequence[Mapping[str, float]]) -> None:
    """For ask and tell, where no job runs. The caller holds the folder's lock."""
    with suppress(OSError), open(folder.log, "ab") as file:
        lines = [] if file.tell() else [_line("start", kind="evolve", workers=0, mode="async", step=0)]
        lines += [_line("log", rank=0, step=entry["generation"], values=entry) for entry in entries]
        file.write(b"\n".join([*lines, _line("end", outcome="saved"), b""]))


class Journal:
    """It passes events on to `on_event`. A log that cannot be written must not cost the job, so such errors pass."""

    def __init__(self, on_event: Callable[[Logged | Notice], None]) -> None:
        self._on_event, self._lines = on_event, list[bytes]()
        self._file: IO[bytes] | None = None
        self._segments: Segments | None = None
        self._status: dict[str, Any] = {"latest": {}, "restarts": 0}
        self._logged, self._logged_lately = 0, set[tuple[Any, ...]]()
        self._recent = deque[dict[str, Any]](maxlen=600)  # samples
        self._began = self._next_sample = self._next_status = time.monotonic()

    def begin(self, segments: Segments, folder: RunFolder | None, settings: JobSettings, about: Any, step: int) -> None:
        facts = {"kind": kind_of(about), "workers": settings.all_workers, "mode": settings.mode, "step": step}
        self._segments, self._began = segments, time.monotonic()
        self._status |= {"job": segments.job, "out": folder and str(folder.root), "started": time.time(), **facts}
        with suppress(OSError):
            self._file = open(folder.log, "ab" if settings.resume else "wb", 0) if folder else None  # noqa: SIM115
        earlier, self._lines = self._lines, [b""] * bool(self._file and self._file.tell())  # a kill may have cut a line
        self.write("start", **facts)
        self._lines += earlier
        self._flush()

    def __call__(self, event: Logged | Notice | Noted) -> None:
        if isinstance(event, Noted):
            self.write(event.event, **event.facts)
            return
        if isinstance(event, Notice):
            self.write("notice", text=event.text)
        else:
            self._log(event)
        self._on_event(event)

    def _log(self, event: Logged) -> None:
        latest, self._logged = self._status["latest"], self._logged + 1
        for name, value in event.values.items():
            if name in latest or len(latest) < _MOST_LATEST:
                latest[name] = value
        if self._logged > _MOST_LOGGED:  # the log must not fill the checkpoints' disk
            if (key := (event.rank, *event.values)) in self._logged_lately:
                return
            self._logged_lately.add(key)
        self.write("log", rank=event.rank, step=event.step, values=event.values)

    def say(self, text: str) -> None:
        self(Notice(text))

    def restart(self, death: Exception, cut: Cut, most: int) -> None:
        self._status["restarts"] += 1
        self.write("restart", step=cut.step, cause=str(death))
        where = f"step {cut.step:,}" if cut.number else "the beginning"
        self.say(f"{death}; restart {self._status['restarts']} of {most}, from {where}")

    def write(self, event: str, **facts: Any) -> None:
        if self._file or not self._segments:
            with suppress(UnicodeError):
                self._lines.append(_line(event, **facts))

    def keep_time(
        self, sample: Callable[[], dict[str, Any]], pids: Callable[[], Mapping[str, int]], now: float
    ) -> None:
        """To be called often. `sample` gives running totals."""
        if now >= self._next_status:
            age = now - self._began
            self._next_status = now + min(max(_LEAST_SECONDS, age * _SHARE_OF_AGE), _STATUS_SECONDS)
            self._recent.append(newest := {"seconds": round(age, 3), **sample()})
            self._status |= {"pids": {"launcher": os.getpid(), **pids()}, "steps_a_second": self._rate(), **newest}
            if now >= self._next_sample:
                self._next_sample = now + age * _SHARE_OF_AGE
                self.write("sample", **newest)
            self._flush()
            self._publish()
            self._logged_lately.clear()

    def _rate(self) -> float:
        last = self._recent[-1]
        first = next(
            (each for each in reversed(self._recent) if each["steps"] + RATE_STEPS <= last["steps"]), self._recent[0]
        )
        return float(max(last["steps"] - first["steps"], 0) / (last["seconds"] - first["seconds"] or 1))

    def _publish(self) -> None:
        assert self._segments
        with suppress(OSError, UnicodeError):
            with open(fresh := self._segments.path("new-status"), "wb", opener=open_private) as file:
                file.write(msgspec.json.encode(self._status))
            fresh.rename(self._segments.path(STATUS))

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        if self._file and lines:
            with suppress(OSError):
                self._file.write(b"\n".join([*lines, b""]))

    @contextmanager
    def ending(self, sample: Callable[[], dict[str, Any]], was_stopped: Callable[[], bool]) -> Iterator[None]:
        outcome = "failed"
        try:
            yield
            outcome = "stopped" if was_stopped() else "finished"
        except Exception as error:
            self.write("notice", text=f"{type(error).__name__}: {error}")
            raise
        finally:
            self.write("sample", seconds=round(time.monotonic() - self._began, 3), **sample())
            self.write("end", outcome=outcome)
            self._flush()
            if self._file:
                self._file.close()
