"""Chooses what encodes a schema's files, and the form of its rows."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shmps.data.batch import Batch
from shmps.data.dates import read_dates
from shmps.data.encoder import Encoder
from shmps.data.lines.table import LineTable
from shmps.data.lists import spread_lists
from shmps.data.pieces import Table
from shmps.data.ragged import RaggedBatcher, RaggedRows
from shmps.data.rows import Batcher, Rows
from shmps.data.schema import Schema
from shmps.kernels import Kernel

AnyRows = Rows | RaggedRows
AnyTable = Table | LineTable


class AnyEncoder(Protocol):
    def append(self, rows: Any, table: Any, piece: int, pieces: int = 1) -> None: ...


class AnyBatcher(Protocol):
    def gather(self, rows: Any, chosen: NDArray[np.int64]) -> Batch: ...


def special_kernels(schema: Schema) -> list[Kernel[Any, Any]]:
    """Those that few tables need. They are slow to compile, so other jobs do without."""
    kernels: list[Kernel[Any, Any]] = [read_dates] if any(column.dates for column in schema.columns) else []
    return kernels + [spread_lists] * any(column.kind == "list" for column in schema.columns)


def make_encoder(schema: Schema, labels: bool) -> AnyEncoder:
    if schema.lines is not None:
        from shmps.data.lines.reader import LineEncoder

        return LineEncoder(schema, labels)
    return Encoder(schema, labels)


def make_rows(schema: Schema) -> AnyRows:
    return RaggedRows() if schema.ragged else Rows(schema)


def make_batcher(schema: Schema, labels: bool) -> AnyBatcher:
    return RaggedBatcher(labels) if schema.ragged else Batcher(schema, labels)
