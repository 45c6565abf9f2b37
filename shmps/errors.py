"""The errors that shmps raises on purpose. Each message is one line that names the cause."""

from collections.abc import Iterable


class ShmpsError(Exception):
    """Base of every error that is not a bug in shmps or in the user's function."""


class InputError(ShmpsError, ValueError):
    """A setting, file or request was refused, and nothing was changed."""


class SharedMemoryError(ShmpsError, MemoryError):
    """The host has too little shared memory for the job."""


class RunFolderError(ShmpsError):
    """A run folder is damaged, in use, from a newer release, or cannot be written."""


class ProcessDiedError(ShmpsError):
    """A process of the job ended without being asked to."""


class JobFailedError(ShmpsError):
    """Most of a job's samples failed, or its rounds kept failing."""


class JobStoppedError(ShmpsError):
    """The job was stopped before its workers returned."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, list(known), n=1)
    return f"unknown {kind} {name!r}" + (f": did you mean {close[0]!r}?" if close else "")
