"""What `shmps cache` prints."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shmps.cache import folder, room
from shmps.cache.entries import MANIFEST, Entry, read_part
from shmps.errors import InputError

KINDS = {"job": "built job", "text": "unpacked text", "columns": "columns", "batches": "batches"}
_COUNTED = {"kernel": "compiled kernels", "digest": "digests of large files"}
_LONGEST_VALUE = 24


@contextmanager
def _root() -> Iterator[int]:
    try:
        with suppress(FileNotFoundError), folder.root(create=True) as root:
            yield root
    except OSError as error:
        raise InputError(f"cannot use the cache in {folder.path()}: {error.strerror}") from None


def _manifest(root: int, name: str) -> dict[str, Any]:
    with suppress(OSError), folder.opened(name, os.O_DIRECTORY, root) as entry:
        return dict(json.loads(bytes(read_part(entry, name, MANIFEST) or b"{}")))
    return {}


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def listing() -> list[str]:
    """The most recently used first."""
    lines, counts, sizes = [], Counter[str](), Counter[str]()
    with _root() as root:
        for entry in reversed(room.survey(root)):
            kind = entry.name.partition("-")[0]
            counts[kind] += 1
            sizes[kind] += entry.size
            if kind in KINDS:
                when = "in use" if entry.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
                title = _manifest(root, entry.name).get("title", "(unfinished)")
                lines.append(f"{KINDS[kind]:<13}  {_megabytes(entry.size):>12}  {when:<16}  {title}")
    lines += [f"{counts[kind]} {what}, {_megabytes(sizes[kind])}" for kind, what in _COUNTED.items() if counts[kind]]
    state = "" if folder.is_on() else ", turned off by SHMPS_NO_CACHE"
    return [*lines, f"{_megabytes(sizes.total())} of {_megabytes(folder.size_cap())} in {folder.path()}{state}"]


def clear() -> str:
    with _root() as root:
        entries = room.survey(root)
        removed = [entry.size for entry in entries if room.evict(root, entry.name)]
    kept = len(entries) - len(removed)
    return f"removed {len(removed)} entries, {_megabytes(sum(removed))}" + f"; kept {kept} that are in use" * (kept > 0)


def verdict(entry: Entry, wanted: int, found: int) -> str:
    """Given how many of the parts that a job would read are sound."""
    outcome = "hit" if found == wanted else f"miss: {_reason(entry, wanted, found)}"
    return f"{KINDS[entry.kind]} ({entry.title}): {outcome}"


def _reason(entry: Entry, wanted: int, found: int) -> str:
    if not folder.is_on():
        return "the cache is turned off"
    if entry.read(MANIFEST) is not None:
        return f"{wanted - found} of {wanted} parts are damaged, evicted or not yet written"
    with _root() as root:
        names = [other.name for other in reversed(room.survey(root)) if other.name.startswith(f"{entry.kind}-")]
        manifests = [manifest for name in names if (manifest := _manifest(root, name))]
    if not manifests:
        return "the cache has nothing of this kind"
    inputs = json.loads(json.dumps(entry.inputs))
    changes = [(other["title"] != entry.title, list(_differences(other["inputs"], inputs))) for other in manifests]
    return "; ".join(min(changes, key=lambda change: (change[0], len(change[1])))[1])


def _differences(stored: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(now, dict):
        for key in stored | now:
            yield from _differences(stored.get(key, ...), now.get(key, ...), (*path, key))
    elif ... in (stored, now):
        yield f"{' '.join(path)} is {'new' if stored is ... else 'gone'}"
    elif stored != now:
        was, has = json.dumps(stored), json.dumps(now)
        yield f"{' '.join(path)} changed" + f" from {was} to {has}" * (max(len(was), len(has)) <= _LONGEST_VALUE)
