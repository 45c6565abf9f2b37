"""A run's model, held in memory as the files of its checkpoint, so that an estimator needs no folder of its own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shmps.checkpoints.checkpoint import MANIFEST
from shmps.checkpoints.files import read_document, sync, write_document
from shmps.checkpoints.folder import RunFolder
from shmps.snapshots.snapshot import Snapshot

_NOTES = "estimator.json"


class HeldRun(NamedTuple):
    """It includes the optimizer's state, with which training can go on."""

    manifest: dict[str, Any]
    files: dict[str, bytes]

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "tuple[HeldRun, Snapshot]":
        model = RunFolder(path).model()
        model.check()
        files = {name: (model.folder / name).read_bytes() for name in model.manifest["files"]}
        return HeldRun(model.manifest | {"best": None}, files), model.snapshot()

    def write(self, path: str | os.PathLike[str], notes: Mapping[str, Any] | None, overwrite: bool = False) -> None:
        """`notes` is what only an estimator needs to know."""
        folder = _Target(path)
        with folder.claimed("saved", resume=False, overwrite=overwrite):
            folder.adopt(self, notes)

    def read_notes(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Those of this very model, and not of one that a later job replaced."""
        file = Path(path, _NOTES)
        notes = read_document(file) if file.exists() else {}
        return notes if notes.get("files") == self.manifest["files"] else {}


class _Target(RunFolder):
    def adopt(self, run: HeldRun, notes: Mapping[str, Any] | None) -> None:
        """As a job saves a checkpoint: whole or not at all."""
        with self._writing():
            self._remove_partials()
            partial = self._folder(self.next_number()).with_suffix(".partial")
            partial.mkdir()
            for name, content in run.files.items():
                (partial / name).write_bytes(content)
            write_document(partial / MANIFEST, run.manifest)
            if notes is not None:  # otherwise the folder is a temporary one
                write_document(new_notes := self.root / f"{_NOTES}.partial", {"files": run.manifest["files"], **notes})
                for path in (new_notes, *partial.iterdir(), partial):
                    sync(path)
            partial.rename(partial.with_suffix(""))
            if notes is not None:
                new_notes.rename(self.root / _NOTES)
                sync(self._checkpoints)
                sync(self.root)
            self._prune(keep=1)
