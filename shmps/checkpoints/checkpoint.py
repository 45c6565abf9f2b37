"""One checkpoint: a folder of safetensors files, and a manifest with their checksums."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from xxhash import xxh3_128_hexdigest

from shmps.checkpoints.files import DamagedError, file_digest, read_document, sync, write_document, write_tensors
from shmps.errors import RunFolderError
from shmps.snapshots.recovery import Best, Cut
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.image import Image, form_from_json
from shmps.tables.specs import Form
from shmps.tables.storage import Tensors

MANIFEST, WEIGHTS, STATE = "manifest.json", "weights.safetensors", "state.safetensors"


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
    digests = {file: write_tensors(folder / file, tensors) for file, tensors in files.items()}
    for rank, record in enumerate(cut.records):
        (folder / (file := f"worker-{rank}.safetensors")).write_bytes(record or b"")
        digests[file] = xxh3_128_hexdigest(record or b"")
    manifest = {
        "step": cut.step,
        "worker_steps": cut.clocks,
        "best": cut.best and cut.best._asdict(),
        "tables": tables,
        "job": identity,
        "files": digests,
    }
    write_document(folder / MANIFEST, manifest)
    for path in (*folder.iterdir(), folder):
        sync(path)


class Checkpoint:
    """Every file is checked before it is read."""

    def __init__(self, folder: Path, number: int) -> None:
        self.folder, self.number, self.manifest = folder, number, read_document(folder / MANIFEST)
        self.best = self.manifest["best"] and Best(**self.manifest["best"])
        self.forms: dict[str, Form] = {
            name: form_from_json([table[key] for key in Form._fields])
            for name, table in self.manifest["tables"].items()
        }
        self._checked: set[str] = set()
        self._opened: dict[str, tuple[Any, set[str]]] = {}  # each file's reader and keys
        self._read: set[str] = set()

    def check(self, files: Iterable[str] | None = None) -> None:
        for file in set(files or self.manifest["files"]) - self._checked:
            path = self.folder / file
            try:
                sound = path.is_file() and file_digest(path) == self.manifest["files"][file]
            except PermissionError as error:
                raise RunFolderError(f"cannot read {path}: {error.strerror}") from None
            if not sound:
                raise DamagedError(f"{path} is missing or damaged: it does not match its checksum")
            self._checked.add(file)

    def tensors(self, table: str, files: Iterable[str] = (WEIGHTS, STATE)) -> Tensors:
        """A file's header lists every table, so the files stay open until each table has been read."""
        self.check(files)
        found: dict[str, Any] = {}
        parts = ("weights", "ids", "idle", "waiting_ids", "waiting_idle", "waiting_counts", *self.forms[table].state)
        for file in files:
            if file not in self._opened:
                opened = safe_open(self.folder / file, "numpy")
                self._opened[file] = opened, set(opened.keys())
            opened, keys = self._opened[file]
            found |= {part: opened.get_tensor(key) for part in parts if (key := f"{part}/{table}") in keys}
        self._read.add(table)
        if len(self._read) == len(self.forms):
            self._opened, self._read = {}, set()
        return found

    def cut(self) -> Cut:
        clocks = self.manifest["worker_steps"]
        self.check(files := [f"worker-{rank}.safetensors" for rank in range(len(clocks))])
        records: list[bytes | None] = [(self.folder / file).read_bytes() for file in files]
        return Cut(self.number, self.manifest["step"], self.best, clocks, records)

    def snapshot(self) -> Snapshot:
        tensors = {name: self.tensors(name, [WEIGHTS]) for name in self.forms}
        return Snapshot.of(self.forms, tensors, {"step": self.manifest["step"], "about": self.manifest["job"]["about"]})
