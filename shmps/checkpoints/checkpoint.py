"""One checkpoint: a folder of safetensors files, and a manifest with their checksums."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128, xxh3_128_hexdigest

from shmps.errors import RunFolderError
from shmps.snapshots.recovery import Best, Cut
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.image import Image, form_from_json
from shmps.tables.specs import Form
from shmps.tables.storage import Tensors

FORMAT = 1
MANIFEST, WEIGHTS, STATE = "manifest.json", "weights.safetensors", "state.safetensors"


class DamagedError(RunFolderError):
    """An earlier checkpoint may still be sound."""


def refuse_newer(document: Any, path: Path) -> None:
    if document["format"] > FORMAT:
        raise RunFolderError(
            f"{path} has format {document['format']}, and this release reads up to {FORMAT}: upgrade shmps"
        )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _manifest_digest(manifest: Mapping[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def save_tensors(tensors: Mapping[str, Any], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        safetensors.numpy.save_file(
            {name: np.asarray(each, order="C") for name, each in tensors.items()}, path, metadata
        )
    except SafetensorError as error:
        raise OSError(0, str(error)) from None


def write(folder: Path, image: Image, cut: Cut, identity: Mapping[str, Any]) -> None:
    """Into an empty folder, durably."""
    files: dict[str, dict[str, Any]] = {WEIGHTS: {}, STATE: {}}
    tables = {}
    for name, storage in image.tables.items():
        for part, tensor in storage.tensors().items():
            files[WEIGHTS if part in ("weights", "ids") else STATE][f"{part}/{name}"] = tensor
        header = storage.header
        counters = {"updates": header.updates, "origin": header.origin, "lr": header.lr if header.lr >= 0 else None}
        tables[name] = {**storage.form._asdict(), "rows": storage.size().rows, **counters}
    for file in (WEIGHTS, STATE):
        save_tensors(files.pop(file), folder / file)
    for rank, record in enumerate(cut.records):
        (folder / f"worker-{rank}.safetensors").write_bytes(record or b"")
    manifest = {
        "format": FORMAT,
        "step": cut.step,
        "worker_steps": cut.clocks,
        "best": cut.best and cut.best._asdict(),
        "tables": tables,
        "job": identity,
        "files": {path.name: _file_digest(path) for path in sorted(folder.iterdir())},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": _manifest_digest(manifest)}, indent=1))
    for path in (*folder.iterdir(), folder):
        sync(path)


class Checkpoint:
    """Every file is checked before it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.number = folder, int(folder.name)
        try:
            self.manifest = json.loads((folder / MANIFEST).read_bytes())
            refuse_newer(self.manifest, folder / MANIFEST)
            sound = self.manifest["checksum"] == _manifest_digest(self.manifest)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            sound = False
        if not sound:
            raise DamagedError(f"{folder / MANIFEST} is missing or damaged")
        self.best = self.manifest["best"] and Best(**self.manifest["best"])
        self.forms: dict[str, Form] = {
            name: form_from_json([table[key] for key in Form._fields])
            for name, table in self.manifest["tables"].items()
        }
        self._checked: set[str] = set()

    def check(self, files: Iterable[str] | None = None) -> None:
        for file in set(files or self.manifest["files"]) - self._checked:
            path = self.folder / file
            if not path.is_file() or _file_digest(path) != self.manifest["files"][file]:
                raise DamagedError(f"{path} is missing or damaged: it does not match its checksum")
            self._checked.add(file)

    def tensors(self, table: str, files: Iterable[str] = (WEIGHTS, STATE)) -> Tensors:
        self.check(files)
        found: dict[str, Any] = {}
        parts = ("weights", "ids", "idle", "waiting_ids", "waiting_idle", "waiting_counts", *self.forms[table].state)
        for file in files:
            with safe_open(self.folder / file, "numpy") as opened:
                keys = set(opened.keys())
                found |= {part: opened.get_tensor(key) for part in parts if (key := f"{part}/{table}") in keys}
        return found

    def cut(self) -> Cut:
        clocks = self.manifest["worker_steps"]
        self.check(files := [f"worker-{rank}.safetensors" for rank in range(len(clocks))])
        records: list[bytes | None] = [(self.folder / file).read_bytes() for file in files]
        return Cut(self.number, self.manifest["step"], self.best, clocks, records)

    def snapshot(self) -> Snapshot:
        tensors = {name: self.tensors(name, [WEIGHTS]) for name in self.forms}
        return Snapshot.of(self.forms, tensors, {"step": self.manifest["step"], "about": self.manifest["job"]["about"]})
