"""Entries that are one small file, read whole. Any damage is a miss."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128_digest


def _folder(kind: str) -> Path:
    import platformdirs

    root = Path(os.environ.get("SHMPS_CACHE_DIR") or platformdirs.user_cache_dir("shmps"), "shmps-1")
    for folder in (root, root / kind):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return root / kind


def read(kind: str, key: str) -> bytes | None:
    with suppress(OSError):
        stored = (_folder(kind) / key).read_bytes()
        if stored[:16] == xxh3_128_digest(key.encode() + stored[16:]):
            return stored[16:]
    return None


def write(kind: str, key: str, content: bytes) -> None:
    with suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=_folder(kind), delete=False) as file:
            file.write(xxh3_128_digest(key.encode() + content) + content)
        os.replace(file.name, _folder(kind) / key)


@contextmanager
def turn(kind: str) -> Iterator[None]:
    """Lets one process at a time make entries, so that racing launches do the work once."""
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(open(_folder(kind) / "lock", "a")), fcntl.LOCK_EX)
        yield
