"""The two kinds of file in a run folder: JSON that carries its own checksum, and safetensors."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128, xxh3_128_hexdigest

from shmps.errors import RunFolderError
from shmps.tables.storage import copy_rows

FORMAT = 1
_TYPES = {"float32": "F32", "uint32": "U32", "uint64": "U64"}
_PIECE_BYTES = 4 << 20


class DamagedError(RunFolderError):
    """An earlier checkpoint may still be sound."""


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def _document_digest(document: Mapping[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "checksum"}
    return xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def write_document(path: Path, content: Mapping[str, Any]) -> None:
    document = {"format": FORMAT, **content}
    path.write_text(json.dumps(document | {"checksum": _document_digest(document)}, indent=1))


def read_document(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise RunFolderError(
                f"{path} has format {document['format']}, and this release reads up to {FORMAT}: upgrade shmps"
            )
        if document["checksum"] == _document_digest(document):
            return document
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        pass
    except OSError as error:
        raise RunFolderError(f"cannot read {path}: {error.strerror}") from None
    raise DamagedError(f"{path} is missing or damaged")


def write_tensors(path: Path, tensors: Mapping[str, NDArray[Any]]) -> str:
    """Gives the file's checksum. The library's writer would first copy every table whose rows hold state too."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # so that each is aligned
    header, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _TYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    digest = xxh3_128(start_of_file := len(text).to_bytes(8, "little") + text)
    with open(path, "wb") as file:
        file.write(start_of_file)
        for _, tensor in ordered:
            for piece in _pieces(tensor):
                digest.update(piece)
                file.write(piece)
    return digest.hexdigest()


def _pieces(tensor: NDArray[Any]) -> Iterator[memoryview]:
    if not tensor.size:
        return
    rows = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor
    step = max(1, _PIECE_BYTES // rows[:1].nbytes)
    buffer = np.empty(rows[:step].shape, rows.dtype)
    for first in range(0, len(rows), step):
        piece = rows[first : first + step]
        if not piece.flags.c_contiguous:
            copy_rows(buffer[: len(piece)], piece)
            piece = buffer[: len(piece)]
        yield piece.data.cast("B")
