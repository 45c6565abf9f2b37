"""What a job's tables start from: their initializers, another run's model, a checkpoint or a cut."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from shmps.checkpoints.checkpoint import Checkpoint
from shmps.errors import RunFolderError
from shmps.memory import Arena, require_room
from shmps.settings import JobSettings
from shmps.tables.image import STORAGES, Image, first_values, run_chores, sparse_shards
from shmps.tables.specs import Sparse, TableSpec
from shmps.tables.storage import Chore


def identify(specs: Mapping[str, TableSpec], settings: JobSettings, about: Any, data_digest: str) -> dict[str, Any]:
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
    identity |= {"about": about, "data in args": data_digest}
    return dict(json.loads(json.dumps(identity, default=lambda number: number.item())))


def first_difference(saved: Any, now: Any, path: tuple[str, ...] = ()) -> str | None:
    if isinstance(saved, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*saved, *now])
        return next(filter(None, (first_difference(saved.get(key), now.get(key), (*path, key)) for key in keys)), None)
    if json.dumps(saved) == json.dumps(now):
        return None
    was, has = ("absent" if value is None else json.dumps(value) for value in (saved, now))
    return f"{'.'.join(path)} has changed" + (f" from {was} to {has}" if max(len(was), len(has)) < 30 else "")


def check_resumable(saved: Checkpoint, identity: Mapping[str, Any]) -> None:
    if difference := first_difference(saved.manifest["job"], identity):
        raise RunFolderError(f"cannot resume {saved.folder.parents[1]}: {difference}; --from starts a new run from it")


def check_reusable(saved: Checkpoint, specs: Mapping[str, TableSpec], say: Callable[[str], None]) -> None:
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


def bytes_needed(specs: Mapping[str, TableSpec], workers: int) -> tuple[int, int]:
    """For the tables as they begin, and for one gradient of each dense table in each worker."""
    forms = [spec.form for spec in specs.values()]
    tables = sum(STORAGES[form.kind].bytes_needed(form, sparse_shards(workers)) for form in forms)
    return tables, workers * sum(
        STORAGES["dense"].bytes_needed(form.weights_only(), 0) for form in forms if form.kind == "dense"
    )


def create_tables(
    arena: Arena,
    specs: Mapping[str, TableSpec],
    settings: JobSettings,
    about: Any,
    saved: Checkpoint | None,
    resuming: bool,
) -> Image:
    """In a new arena. A new run from an old model keeps the optimizer's state where it is of the same kind."""
    workers = settings.workers or 1
    require_room(bytes_needed(specs, workers)[0])
    image = Image.create(
        arena, {name: spec.form for name, spec in specs.items()}, sparse_shards(workers), {"about": about}
    )
    chores: list[Chore] = []
    for name, storage in image.tables.items():
        init, state = first_values(name, specs[name], settings.seed)
        if saved is None or name not in saved.forms:
            chores += storage.initialize(init, state)
            continue
        counters, tensors = saved.manifest["tables"][name], dict(saved.tensors(name))
        if saved.forms[name] == storage.form:
            storage.header.updates = counters["updates"]
            storage.header.origin = counters["origin" if resuming else "updates"]
            storage.header.lr = counters["lr"] if resuming and counters["lr"] is not None else -1
        else:
            tensors = {part: tensor for part, tensor in tensors.items() if part not in saved.forms[name].state}
        run_chores(storage.initialize(0.0, {part: value for part, value in state.items() if part not in tensors}))
        run_chores(storage.load(tensors))
    run_chores(chores)
    return image
