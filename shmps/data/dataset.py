"""Open files together with the schema that they are read by."""

import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np
from xxhash import xxh3_64

from shmps.data.batch import Batch
from shmps.data.dialect import Dialect
from shmps.data.encoder import Encoder, find_columns, lacks_label
from shmps.data.features import place_numbers, read_values
from shmps.data.files import Spool, Text, expand
from shmps.data.infer import LABEL_NAMES, infer_schema
from shmps.data.merge import merge_ids
from shmps.data.pieces import Table, divide, read_dialect
from shmps.data.rows import Batcher, Rows
from shmps.data.schema import Schema
from shmps.data.settings import DataSettings
from shmps.data.threads import map_in_order
from shmps.data.tokenizer import split_cells
from shmps.errors import InputError
from shmps.linux import usable_cpus

KERNELS = (split_cells, read_values, place_numbers, merge_ids)

_PIECE_ROWS = 1024
_FEWEST_PIECES = 256
_MOST_PIECE_BYTES = 1 << 18
_SPAN_BYTES = 1 << 18

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Result = TypeVar("Result")


class Dataset:
    """Made by `open_dataset` or `reopen_dataset`. A pickled copy works for as long as the original is open."""

    def __init__(self, tables: list[Table], schema: Schema, labels: bool, spool: Spool | None) -> None:
        self.tables, self.schema, self.labels, self._spool = tables, schema, labels, spool
        self._first_pieces = list(accumulate((table.pieces for table in tables), initial=0))
        self.pieces = self._first_pieces[-1]
        self.rows = sum(table.rows for table in tables)  # an estimate for large files

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.tables, self.schema, self.labels, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    def find_piece(self, piece: int) -> tuple[Table, int]:
        """The table that holds a piece of the dataset, and the piece's number there."""
        number = bisect_right(self._first_pieces, piece) - 1
        return self.tables[number], piece - self._first_pieces[number]

    def fingerprint(self) -> str:
        """A digest of each file's size and text: all of its first 8 MiB, and 256 samples of the rest."""
        digest = xxh3_64()
        for text in (table.text for table in self.tables):
            digest.update(text.size.to_bytes(8, "little") + text.read(0, 8 << 20))
            for offset in range(text.size - 4096, 8 << 20, -(text.size // 256 + 1)):
                digest.update(text.read(offset, 4096))
        return digest.hexdigest()

    def batches(self, rank: int = 0, count: int = 1) -> Iterator[Batch]:
        """Worker `rank`'s part of the rows, in file order."""
        return filter(lambda batch: batch.rows, map(self._span_reader(), self._spans()[rank::count]))

    def map(self, function: Callable[[Batch], Result], threads: int | None = None) -> Iterator[Result]:
        """`function` of each batch, in file order. Several threads parse and call it at once."""
        local = threading.local()

        def call(span: tuple[Table, int, int]) -> list[Result]:
            if not hasattr(local, "read"):
                local.read = self._span_reader()
            batch = local.read(span)
            return [function(batch)] if batch.rows else []

        spans = self._spans()
        for results in map_in_order(call, spans, min(threads or usable_cpus(), len(spans))):
            yield from results

    def _spans(self) -> list[tuple[Table, int, int]]:
        """Runs of consecutive pieces, each worth a batch."""
        spans = []
        for table in self.tables:
            step = max(_SPAN_BYTES // table.piece_bytes, 1)
            spans += [(table, piece, min(step, table.pieces - piece)) for piece in range(0, table.pieces, step)]
        return spans

    def _span_reader(self) -> Callable[[tuple[Table, int, int]], Batch]:
        encoder, batcher = Encoder(self.schema, self.labels), Batcher(self.schema, self.labels)
        rows = Rows(self.schema)

        def read(span: tuple[Table, int, int]) -> Batch:
            rows.clear()
            encoder.append(rows, *span)
            return batcher.gather(rows, np.arange(rows.count))

        return read


def open_dataset(files: Paths, settings: DataSettings) -> Dataset:
    """Open training files, and infer their schema from a sample."""
    return _open(files, settings, None, labels=True)


def reopen_dataset(files: Paths, schema: Schema, *, labels: bool = True) -> Dataset:
    """Open files to be read by an earlier schema. With `labels=False` they need not have the label column."""
    return _open(files, schema.settings, schema, labels)


def _open(files: Paths, settings: DataSettings, schema: Schema | None, labels: bool) -> Dataset:
    names = [name for file in ([files] if isinstance(files, str | os.PathLike) else files) for name in expand(file)]
    if not names:
        raise InputError("no data file was given")
    spool = Spool()
    with ExitStack() as on_error:
        on_error.callback(spool.close)
        threads = min(usable_cpus(), len(names))
        texts = list(map_in_order(lambda name: spool.open(name, settings), names, threads))
        tables = _divide_all(texts, settings, schema, labels, threads)
        if labels and not any(table.rows for table in tables):
            raise InputError(f"{names[0]} has no rows")
        schema = schema or infer_schema(tables, settings)
        for table in tables:
            find_columns(table, schema, labels)
        on_error.pop_all()
    return Dataset(tables, schema, labels, spool)


def _divide_all(
    texts: list[Text], settings: DataSettings, schema: Schema | None, labels: bool, threads: int
) -> list[Table]:
    if schema:
        expected = [schema.label.name, *(column.name for column in schema.columns)]
    else:
        expected = [settings.label] if settings.label else list(LABEL_NAMES)
    dialects = [read_dialect(text, settings, expected, schema.thousands if schema else "") for text in texts]
    even_share = max(sum(text.size for text in texts) // _FEWEST_PIECES, 1)

    def divide_one(file: tuple[Text, Dialect]) -> Table:
        text, dialect = file
        unlabelled = not labels and schema is not None and lacks_label(dialect.names, schema, settings.no_header)
        piece_bytes = min(int(_PIECE_ROWS * dialect.row_bytes), _MOST_PIECE_BYTES, even_share)
        return divide(text, dialect, unlabelled or text.columns is not None, piece_bytes)

    return list(map_in_order(divide_one, zip(texts, dialects, strict=True), threads))
