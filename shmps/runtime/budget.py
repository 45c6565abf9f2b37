"""The shared memory that a job needs, checked and stated before it starts."""

from collections.abc import Callable, Mapping

from shmps.memory import require_room, shown_bytes
from shmps.settings import JobSettings
from shmps.tables.image import STORAGES, sparse_shards
from shmps.tables.records import INDEX_BYTES_PER_ID
from shmps.tables.specs import Form

_WORTH_STATING = 64 << 20  # bytes
_CUTS = 2  # the newest, and the one being filled


def table_bytes(forms: Mapping[str, Form], workers: int, rows: Mapping[str, int]) -> int:
    """`rows` is what each keyed table starts with."""
    return sum(
        STORAGES[form.kind].bytes_needed(form, sparse_shards(workers))
        + (rows.get(name, 0) * _bytes_an_id(form) if form.kind == "keyed" else 0)
        for name, form in forms.items()
    )


def _bytes_an_id(form: Form) -> int:
    return form.row_bytes + INDEX_BYTES_PER_ID


def needs(
    forms: Mapping[str, Form], rows: Mapping[str, int], arguments: int, pool: int, settings: JobSettings
) -> dict[str, int]:
    """Bytes by purpose."""
    workers, weights = settings.workers or 1, {name: form.weights_only() for name, form in forms.items()}
    tables, snapshot = table_bytes(forms, workers, rows), table_bytes(weights, workers, rows)
    dense = {name: form for name, form in weights.items() if form.kind == "dense"}
    return {
        "tables": tables,
        "gradients": workers * table_bytes(dense, 1, {}),
        "arguments": arguments,
        "tasks": pool,
        "recovery": _CUTS * bool(settings.out or settings.restarts) * tables,
        "snapshots": settings.keep_snapshots * snapshot * bool(settings.snapshot_every or pool),
    }


def must_fit(parts: Mapping[str, int]) -> int:
    """A job can do without the copies for recovery, and unless it has a pool without snapshots."""
    return sum(parts.values()) - parts["recovery"] - parts["snapshots"] * (not parts["tasks"])


def check_and_state(
    forms: Mapping[str, Form],
    rows: Mapping[str, int],
    parts: Mapping[str, int],
    settings: JobSettings,
    say: Callable[[str], None],
) -> None:
    require_room(must_fit(parts))
    tables, pool, cuts = parts["tables"], parts["tasks"], _CUTS * bool(settings.out or settings.restarts)
    snapshot = table_bytes({name: form.weights_only() for name, form in forms.items()}, settings.workers or 1, rows)
    said = []
    if (cuts or settings.snapshot_every) and (total := sum(parts.values())) > _WORTH_STATING:
        listed = ", ".join(f"{name} {shown_bytes(size)}" for name, size in parts.items() if size > total / 200)
        said.append(f"{shown_bytes(total)} ({listed})")
        said += [f"{shown_bytes(tables)} more to keep a best checkpoint"] if cuts and not pool else []
        said += (
            []
            if settings.snapshot_every or pool
            else [f"{shown_bytes(snapshot)} for each snapshot that readers ask for"]
        )
    if cuts and (growth := [_bytes_an_id(form) for form in forms.values() if form.kind == "keyed"]):
        said.append(f"up to {(2 + cuts) * max(growth):,} bytes for each new id, with the copies for recovery")
    if said:
        say(f"shared memory: {'; '.join(said)}")
