"""Digests of the code that makes a cache entry, for the entry's key."""

import importlib.util
from pathlib import Path

from xxhash import xxh3_128_hexdigest


def sources_digest(folder: Path) -> str:
    return xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py"))))


def version_digest(package: str, version_file: str) -> str:
    """Without importing the package, which would cost more than a hit saves."""
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return xxh3_128_hexdigest(Path(spec.origin).with_name(version_file).read_bytes())
