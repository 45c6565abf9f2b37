"""Open files together with the schema that they are read by."""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from shmps.cache.entries import Entry, digest_of
from shmps.data.batch import Batch
from shmps.data.features import place_numbers, read_values
from shmps.data.files import Source
from shmps.data.merge import merge_ids, merge_ragged
from shmps.data.readers import AnyRows, AnyTable, make_batcher, make_encoder, make_rows
from shmps.data.ready import Makers, Shelf
from shmps.data.schema import Schema
from shmps.data.skipped import Skipped
from shmps.data.threads import map_in_order, threads_for
from shmps.data.tokenizer import split_cells

KERNELS = (split_cells, read_values, place_numbers, merge_ids, merge_ragged)

_SPAN_BYTES = 1 << 18
_SPANS_IN_A_PART = 16

Result = TypeVar("Result")


class Origin(NamedTuple):
    """What the cache knows a dataset by."""

    title: str
    digests: list[str]
    inputs: dict[str, Any]
    fill: bool


class Dataset:
    """Made by `open_dataset` or `reopen_dataset`. A pickled copy works for as long as the original is open."""

    def __init__(
        self,
        tables: Sequence[AnyTable],
        schema: Schema,
        labels: bool,
        sources: list[Source],
        origin: Origin | None,
        resources: ExitStack | None = None,
    ) -> None:
        self.tables, self.schema, self.labels = tables, schema, labels
        self._sources, self._origin, self._resources = sources, origin, resources or ExitStack()
        self._first_pieces = list(accumulate((table.pieces for table in tables), initial=0))
        self.pieces = self._first_pieces[-1]
        self.rows = sum(table.rows for table in tables)  # an estimate for large files
        self.consulted: list[tuple[Entry, list[str]]] = []  # the entries and parts that opening it looked for
        self._skipped: Skipped | None = None
        self._in_order = self.shelf({"order": "as in the files"})

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.tables, self.schema, self.labels, self._sources, self._origin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def find_piece(self, piece: int) -> tuple[AnyTable, int]:
        """The table that holds a piece of the dataset, and the piece's number there."""
        number = bisect_right(self._first_pieces, piece) - 1
        return self.tables[number], piece - self._first_pieces[number]

    def fingerprint(self) -> str:
        """A digest of every byte of the files."""
        if self._origin:
            return digest_of(self._origin.digests)
        from shmps.data.contents import Contents

        with closing(Contents(self._sources)) as contents:
            return digest_of(contents.digests())

    def shelf(self, shape: dict[str, Any]) -> Shelf:
        """The cache's place for these rows, when batched in the way that `shape` describes."""
        if not self._origin:
            return Shelf(None, self._sources, fill=False)
        entry = self._resources.enter_context(Entry("batches", self._origin.inputs | shape, self._origin.title))
        return Shelf(entry, self._sources, self._origin.fill)

    def batches(self, rank: int = 0, count: int = 1) -> Iterator[Batch]:
        """Worker `rank`'s part of the rows, in file order."""
        read, spans = self._span_reader(make_rows(self.schema)), self._spans()

        def make(first: int) -> Makers:
            return [partial(read, span) for span in spans[first : first + _SPANS_IN_A_PART]]

        for first in range(rank * _SPANS_IN_A_PART, len(spans), count * _SPANS_IN_A_PART):
            makers = self._in_order.batches(f"spans-{first}", partial(make, first))
            yield from (batch for maker in makers if (batch := maker()).rows)

    def wanted(self) -> tuple[Entry | None, list[str]]:
        """What `batches` looks for in the cache."""
        return self._in_order.entry, [f"spans-{first}" for first in range(0, len(self._spans()), _SPANS_IN_A_PART)]

    def map(self, function: Callable[[Batch], Result], threads: int | None = None) -> Iterator[Result]:
        """`function` of each batch, in file order. Several threads parse and call it at once."""
        local = threading.local()

        def call(span: tuple[AnyTable, int, int]) -> tuple[list[Result], Skipped]:
            if not hasattr(local, "read"):
                local.rows = make_rows(self.schema)
                local.read = self._span_reader(local.rows)
            batch = local.read(span)
            return [function(batch)] if batch.rows else [], local.rows.skipped

        spans, total = self._spans(), Skipped()
        threads = threads or threads_for(len(spans), sum(table.text.size for table in self.tables))
        for results, skipped in map_in_order(call, spans, min(threads, len(spans))):
            total.add(skipped.first, True, skipped.count)
            yield from results
        self._skipped = total

    def report_skipped(self) -> list[str]:
        """A line for the user if rows are skipped. To count them the files are read, unless `map` has done so."""
        if self.schema.settings.skip_bad_rows and self._skipped is None:
            deque(self.map(len), maxlen=0)
        if not self._skipped or not (count := self._skipped.count):
            return []
        rows = f"{count:,} bad row{'s' * (count > 1)}"
        done = f"skipped {rows}" if self.labels else f"predicted {rows} as if what could not be read were missing"
        return [f"{done}, such as {self._skipped.first()}"]

    def _spans(self) -> list[tuple[AnyTable, int, int]]:
        """Runs of consecutive pieces, each worth a batch."""
        spans = []
        for table in self.tables:
            step = max(_SPAN_BYTES // table.piece_bytes, 1)
            spans += [(table, piece, min(step, table.pieces - piece)) for piece in range(0, table.pieces, step)]
        return spans

    def _span_reader(self, rows: AnyRows) -> Callable[[tuple[AnyTable, int, int]], Batch]:
        encoder, batcher = make_encoder(self.schema, self.labels), make_batcher(self.schema, self.labels)

        def read(span: tuple[AnyTable, int, int]) -> Batch:
            rows.clear()
            encoder.append(rows, *span)
            return batcher.gather(rows, np.arange(rows.count))

        return read
