"""A run folder: which checkpoints it has, and the order of writing that keeps them whole.

A checkpoint is written under a `.partial` name, synced, and renamed. Only then are older ones pruned.
"""

import fcntl
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shmps.checkpoints import checkpoint
from shmps.checkpoints.checkpoint import Checkpoint
from shmps.checkpoints.files import DamagedError, read_document, sync, write_document
from shmps.errors import RunFolderError
from shmps.memory import Arena
from shmps.segments import Segments, hold, release
from shmps.snapshots.recovery import Cut, Cuts
from shmps.tables.image import Image

_OUR_FOLDERS = re.compile(r"checkpoint-([0-9]{8})(\.partial)?")
_OUR_FILES = re.compile(r"manifest\.json|(weights|state|worker-\d+)\.safetensors")
_LAST_LINE, _LAST_LINE_BYTES = re.compile(rb'{"event":"end",[^\n]*"outcome":"(\w+)"}\s*\Z'), 256


def _is_all_ours(folder: Path) -> bool:
    return not folder.is_symlink() and all(_OUR_FILES.fullmatch(path.name) for path in folder.iterdir())


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.root = Path(path), Path(path).absolute()  # the host may change its directory meanwhile
        self._checkpoints, self._marker = self.root / "checkpoints", self.root / "run.json"
        self.log = self.root / "metrics.jsonl"

    def marker(self) -> dict[str, Any]:
        """`job` names the last job's shared memory. Checkpoints below `first` are of a run that it overwrites."""
        if not os.path.exists(self._marker):
            lack = "it has no run.json" if self.root.exists() else "it does not exist"
            raise RunFolderError(f"{self.path} is not a run folder: {lack}")
        return read_document(self._marker)

    def live_job(self) -> Segments | None:
        """The job that is writing to this very folder, and not to one that it was copied from."""
        marker = self.marker()
        segments = Segments(re.sub(r"[^\w-]", "", marker["job"]))
        with suppress(PermissionError):
            if marker["inode"] == self.root.stat().st_ino and segments.is_alive():
                return segments
        return None

    def outcome(self) -> str | None:
        """How the last job ended, by the last line of its log. None if there is no log."""
        if self.live_job():
            return "running"
        with suppress(OSError), open(self.log, "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LAST_LINE_BYTES, 0))
            ended = _LAST_LINE.search(log.read())
            return ended[1].decode() if ended else "killed"
        return None

    def numbers(self, partial: bool = False) -> list[int]:
        matches = (_OUR_FOLDERS.fullmatch(path.name) for path in self._checkpoints.glob("*") if path.is_dir())
        return sorted(int(match[1]) for match in matches if match and bool(match[2]) == partial)

    def open(self, number: int) -> Checkpoint:
        return Checkpoint(self._folder(number), number)

    def model(self) -> Checkpoint:
        """The best checkpoint if any was scored, and else the newest."""
        self.marker()
        if not (numbers := self.numbers()):
            raise RunFolderError(f"{self.path} holds no model yet: it has no checkpoint")
        newest = self.open(numbers[-1])
        return self.open(newest.best.number) if newest.best else newest

    def newest_sound(self, say: Callable[[str], None]) -> Checkpoint | None:
        """Gives None if this run never committed one."""
        first, faults = self.marker()["first"], []
        for number in reversed([number for number in self.numbers() if number >= first]):
            try:
                (found := self.open(number)).check()
                if found.best and found.best.number != number:
                    self.open(found.best.number).check()
            except DamagedError as error:
                faults.append(error)
            else:
                for fault in faults:
                    say(f"{fault}; falling back to an earlier checkpoint")
                return found
        if faults:
            raise RunFolderError(f"no checkpoint is sound: {faults[0]}")
        return None

    @contextmanager
    def claimed(self, job: str, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keeps other jobs out. A new folder that never got a checkpoint is removed if the job fails."""
        with self._writing():
            made = not self.root.exists()
            self.root.mkdir(parents=True, exist_ok=True)
        with self._locked():
            fresh = self._mark(job, resume, overwrite)
            try:
                with self._log_set_aside(resume):
                    yield
            finally:
                if fresh and not self.numbers():
                    self._vanish(made)

    @contextmanager
    def _log_set_aside(self, resume: bool) -> Iterator[None]:
        """An overwritten run keeps its log for as long as it keeps its model."""
        earlier, first = self.log.with_suffix(".jsonl.earlier"), self.marker()["first"]
        with suppress(OSError):
            if not (resume or earlier.exists()):
                self.log.rename(earlier)
        try:
            yield
        finally:
            with suppress(OSError):
                if max(self.numbers(), default=first) < first:
                    earlier.replace(self.log)
                earlier.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._writing():
            descriptor = hold(os.open(self.root, os.O_RDONLY))
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunFolderError(f"{self.path} is in use by another job") from None
            yield
        finally:
            release(descriptor)

    def check_free(self, resume: bool, overwrite: bool) -> None:
        with self._writing():
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise RunFolderError(f"cannot write to {self.path}: {nearest} is no writable folder")
            is_run = self._marker.exists()
            occupied = self.root.exists() and any(path.name != "run.json.partial" for path in self.root.iterdir())
        if is_run:
            try:
                if self.live_job():
                    raise RunFolderError(f"{self.path} is in use by another job")
            except DamagedError:
                if not self.numbers():  # so that run.json is another program's
                    raise RunFolderError(f"{self._marker} is damaged or not from shmps: give another --out") from None
        if is_run and not (resume or overwrite):
            raise RunFolderError(f"{self.path} already holds a run: give --resume, --overwrite or another --out")
        if occupied and not is_run and (not overwrite or self.numbers() or self.log.exists()):
            raise RunFolderError(f"{self.path} is not empty, and is no run folder: give another --out")

    def _mark(self, job: str, resume: bool, overwrite: bool) -> bool:
        self.check_free(resume, overwrite)
        is_run = self._marker.exists()
        first = self.marker()["first"] if is_run and resume else self.next_number()
        with self._writing():
            partial = self._marker.with_suffix(".json.partial")
            write_document(partial, {"job": job, "inode": self.root.stat().st_ino, "first": first})
            sync(partial)
            partial.rename(self._marker)
            self._checkpoints.mkdir(exist_ok=True)
        return not is_run

    def _vanish(self, made: bool) -> None:
        with suppress(OSError):
            self._remove_partials()
            self._checkpoints.rmdir()
            self.log.unlink(missing_ok=True)
            self._marker.unlink()
            if made:
                self.root.rmdir()

    def clean(self) -> list[int]:
        """Removes the checkpoints that a killed job left half written, and gives their numbers."""
        self.marker()
        with self._writing(), self._locked():
            before = self.numbers(partial=True)
            self._remove_partials()
            return sorted({*before} - {*self.numbers(partial=True)})

    def next_number(self) -> int:
        return max(self.numbers() + self.numbers(partial=True), default=0) + 1

    def save(self, cut: Cut, arena: Arena, cuts: Cuts | None, identity: Mapping[str, Any], keep: int) -> None:
        """The best cut waits in shared memory until now, since the next epoch often replaces it."""
        with self._writing():
            self._remove_partials()
            if cuts and cut.best and cut.best.number != cut.number and cut.best.number not in self.numbers():
                self._commit(cuts.read(cut.best.number), cuts.open(cut.best.number), identity)
            self._commit(cut, arena, identity)
            self._prune(keep)

    def _commit(self, cut: Cut, arena: Arena, identity: Mapping[str, Any]) -> None:
        partial = self._folder(cut.number).with_suffix(".partial")
        partial.mkdir()
        try:
            checkpoint.write(partial, Image.open(arena), cut, identity)
        except OSError:
            self._remove_partials()
            raise
        partial.rename(self._folder(cut.number))
        sync(self._checkpoints)
        sync(self.root)

    def _prune(self, keep: int) -> None:
        first, numbers, kept, sound = self.marker()["first"], self.numbers(), set[Any](), 0
        for number in reversed(numbers):
            if sound < keep and number >= first:
                with suppress(DamagedError):
                    best = self.open(number).best
                    kept, sound = kept | {number, best and best.number}, sound + 1
        for folder in (self._folder(number) for number in numbers if number not in kept):
            if _is_all_ours(folder):
                folder.rename(folder.with_suffix(".partial"))
        self._remove_partials()

    def _remove_partials(self) -> None:
        for folder in (self._folder(number).with_suffix(".partial") for number in self.numbers(partial=True)):
            if _is_all_ours(folder):
                for path in folder.iterdir():
                    path.unlink()
                folder.rmdir()

    def _folder(self, number: int) -> Path:
        return self._checkpoints / f"checkpoint-{number:08}"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFolderError(f"cannot write to {self.path}: {error.strerror}") from None
