"""A run's weights alone, for programs that do not have shmps."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from shmps.checkpoints.files import sync, write_tensors
from shmps.checkpoints.reading import attach
from shmps.errors import InputError, ShmpsError
from shmps.tables.keyed import Rows


def export(run_dir: str | os.PathLike[str], out: str | os.PathLike[str]) -> dict[str, tuple[int, ...]]:
    """Writes one safetensors file with a tensor NAME for each table, and NAME.ids for a keyed one. Gives the shapes."""
    target = Path(out).resolve()
    if target.is_relative_to((run := Path(run_dir).resolve()) / "checkpoints") or target == run / "run.json":
        raise InputError(f"{out} is part of the run itself: give another --out")
    if target.exists() and not target.is_file():
        raise InputError(f"{out} is not a plain file: give another --out")
    snapshot, tensors = attach(run_dir), dict[str, Any]()
    for name, table in snapshot.items():
        if isinstance(table, Rows):
            if f"{name}.ids" in snapshot:
                raise InputError(f"the ids of table {name!r} would have the name of table '{name}.ids'")
            tensors[f"{name}.ids"], table = table
        tensors[name] = table
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        write_tensors(partial, tensors)
        sync(partial)
        partial.rename(target)
    except OSError as error:
        raise ShmpsError(f"cannot write {out}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
    return {name: tensor.shape for name, tensor in tensors.items()}
