"""What a job's tables start from: their initializers, another run's model, a checkpoint or a cut."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from shmps.checkpoints import plain
from shmps.checkpoints.checkpoint import Checkpoint
from shmps.checkpoints.folder import RunFolder
from shmps.errors import InputError, RunFolderError
from shmps.memory import Arena
from shmps.settings import JobSettings
from shmps.snapshots.recovery import Cut
from shmps.tables.image import Image, first_values, sparse_shards
from shmps.tables.specs import Sparse, TableSpec
from shmps.tables.storage import Chore, Storage, run_chores


def identify(
    specs: Mapping[str, TableSpec], settings: JobSettings, about: Any, digests: Mapping[str, str]
) -> dict[str, Any]:
    """All that a resumed job must share with the one that it continues, as JSON."""
    tables = {
        name: {
            "kind": spec.form.kind,
            "shape": spec.form.shape,
            "optimizer": spec.optimizer.describe(),
            "averages": spec.averages,
        }
        | ({"admit": spec.admit, "max_bytes": spec.max_bytes} if isinstance(spec, Sparse) else {})
        for name, spec in specs.items()
    }
    identity: dict[str, Any] = {
        "workers": settings.workers,
        "mode": settings.mode,
        "seed": settings.seed,
        "tables": tables,
    }
    identity |= {"about": about, **digests}
    try:
        return dict(json.loads(json.dumps(identity, default=lambda number: number.item())))
    except (AttributeError, TypeError, ValueError) as error:
        found = f"it holds a {type(error.obj).__name__}" if isinstance(error, AttributeError) else error
        raise InputError(f"about must be JSON: {found}") from None


def _first_difference(saved: Any, now: Any, path: tuple[str, ...] = ()) -> str | None:
    if isinstance(saved, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*saved, *now])
        return next(filter(None, (_first_difference(saved.get(key), now.get(key), (*path, key)) for key in keys)), None)
    if json.dumps(saved) == json.dumps(now):
        return None
    was, has = ("absent" if value is None else json.dumps(value) for value in (saved, now))
    return f"{'.'.join(path).removeprefix('about.')} has changed" + f" from {was} to {has}" * (len(was + has) < 32)


class Origin:
    """`saved` is the checkpoint that a job resumes, or the model that a new run starts from, or None."""

    def __init__(
        self,
        specs: Mapping[str, TableSpec],
        settings: JobSettings,
        identity: dict[str, Any],
        say: Callable[[str], None],
    ) -> None:
        self._specs, self._settings, self._identity, self._say = specs, settings, identity, say
        self.forms = {name: spec.form for name, spec in specs.items()}
        self._workers, self._resuming = settings.workers or 1, False
        self._earlier = RunFolder(settings.start_from) if settings.start_from else None
        self.saved: Checkpoint | None = None

    def find(self, folder: RunFolder | None) -> None:
        """`folder` is the run to continue, if any."""
        self.saved = saved = folder.newest_sound(self._say) if folder else None
        self._resuming = saved is not None
        if saved:
            free = {"workers": saved.manifest["job"]["workers"]} if self._suits_any_count(saved) else {}
            known = {key: self._identity.get(key) for key in saved.manifest["job"]}  # an older release recorded less
            if difference := _first_difference(saved.manifest["job"], known | free):
                raise RunFolderError(
                    f"cannot resume {self._settings.out}: {difference}; --from starts a new run from it"
                )
        elif self._earlier:
            self.saved = self._earlier.model()
            _check_reusable(self.saved, self._specs, self._say)
            if (outcome := self._earlier.outcome()) in ("killed", "stopped", "failed", "running"):
                step = self.saved.manifest["step"]
                self._say(
                    f"{self._earlier.path} has not finished ({outcome}), so this run starts from its step {step:,}"
                )

    def rehearse(self, folder: RunFolder | None) -> None:
        """As `find`, with the checks of a launch, for a folder that no job has claimed."""
        if folder:
            folder.check_free(self._settings.resume, self._settings.overwrite)
        self.find(folder if folder and self._settings.resume and folder.numbers() else None)

    def _suits_any_count(self, saved: Checkpoint) -> bool:
        """Whether the workers had nothing of their own, and `batches` can deal the rest to another number of them."""
        first, *others = saved.cut().records
        if len(others) + 1 == self._workers or self._settings.mode != "sync":
            return False
        if not first or any(other != first for other in others):
            return False
        record = plain.loads(first)
        return bool(record["batches"]["calls"]) and not (record["state"] or record["rng"] or record.get("kept"))

    def rows(self) -> dict[str, int]:
        return {name: table["rows"] for name, table in self.saved.manifest["tables"].items()} if self.saved else {}

    def cut(self) -> Cut:
        if not (self.saved and self._resuming):
            return Cut(0, 0, None, [0] * self._workers, [None] * self._workers)
        cut = self.saved.cut()
        if len(cut.clocks) == self._workers:
            return cut
        return cut._replace(clocks=cut.clocks[:1] * self._workers, records=cut.records[:1] * self._workers)

    def create_tables(self, arena: Arena) -> Image:
        image = Image.create(arena, self.forms, sparse_shards(self._workers), {"about": self._identity["about"]})
        chores: list[Chore] = []
        for name, storage in image.tables.items():
            init, state = first_values(name, self._specs[name], self._settings.seed)
            if self.saved and name in self.saved.forms:
                self._load(self.saved, name, storage, state)
            else:
                chores += storage.initialize(init, state)
        run_chores(chores)
        return image

    def _load(self, saved: Checkpoint, name: str, storage: Storage, state: Mapping[str, float]) -> None:
        """A new run from an old model keeps the optimizer's state where it is of the same kind."""
        counters, tensors = saved.manifest["tables"][name], saved.tensors(name)
        if saved.forms[name] == storage.form:
            storage.header.updates = counters["updates"]
            storage.header.origin = counters["origin" if self._resuming else "updates"]
            storage.header.lr = counters["lr"] if self._resuming and counters["lr"] is not None else -1
        else:
            tensors = {part: tensor for part, tensor in tensors.items() if part not in saved.forms[name].state}
        run_chores(storage.initialize(0.0, {part: value for part, value in state.items() if part not in tensors}))
        run_chores(storage.load(tensors))


def _check_reusable(saved: Checkpoint, specs: Mapping[str, TableSpec], say: Callable[[str], None]) -> None:
    run = saved.folder.parents[1]
    if not specs.keys() & saved.forms.keys():
        raise RunFolderError(f"{run} has none of this job's tables: it has {', '.join(saved.forms) or 'no tables'}")
    for name, spec in specs.items():
        if (old := saved.forms.get(name)) is None:
            say(f"table {name!r} is not in {run}, so it starts afresh")
        elif old[:2] != spec.form[:2]:
            raise RunFolderError(
                f"table {name!r} is {old.kind} {old.shape} in {run}, not {spec.form.kind} {spec.form.shape}"
            )
    saved.check()
