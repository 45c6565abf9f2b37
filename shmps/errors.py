"""The errors that shmps raises on purpose. Each message is one line that names the cause."""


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


class JobStoppedError(ShmpsError):
    """The job was stopped before its workers returned."""
