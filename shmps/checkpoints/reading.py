"""A run's model, for any process of the same user."""

import os
from contextlib import suppress

from safetensors import SafetensorError

from shmps.checkpoints.files import DamagedError
from shmps.checkpoints.folder import RunFolder
from shmps.snapshots import store
from shmps.snapshots.desk import Desk
from shmps.snapshots.snapshot import Snapshot


def load(run_dir: str | os.PathLike[str]) -> Snapshot:
    """The saved model: the best checkpoint if the job scored any, and else the newest."""
    folder = RunFolder(run_dir)
    while True:
        numbers = folder.numbers()
        try:
            return folder.model().snapshot()
        except (DamagedError, FileNotFoundError, SafetensorError):
            if folder.numbers() == numbers:  # else a running job pruned it meanwhile
                raise


def attach(run_dir: str | os.PathLike[str]) -> Snapshot:
    """A running job's current weights, read in place from shared memory. If it has ended, its saved model."""
    segments = RunFolder(run_dir).live_job()
    newest = None
    with suppress(FileNotFoundError):
        if segments and ((desk := Desk(segments)).is_resting or desk.ask()):
            newest = store.read_newest(segments)
    return load(run_dir) if newest is None else newest
