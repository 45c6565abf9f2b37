"""From the names of files to a dataset. The cache can spare the unpacking, the scan for pieces and the inference."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from shmps.cache.entries import HEADER_BYTES, Entry
from shmps.cache.versions import sources_digest, version_digest
from shmps.data.contents import Contents
from shmps.data.dataset import Dataset, Origin
from shmps.data.date_order import settle_orders
from shmps.data.dialect import Dialect
from shmps.data.files import Source, Text, expand, is_stream
from shmps.data.lines.layout import Format
from shmps.data.lines.recognition import recognise
from shmps.data.pieces import Table, divide, read_dialect
from shmps.data.positions import find_columns, lacks_label
from shmps.data.readers import AnyTable, special_kernels
from shmps.data.schema import Schema
from shmps.data.settings import DataSettings
from shmps.data.spool import Spool, is_packed
from shmps.data.threads import map_in_order, threads_for
from shmps.errors import InputError
from shmps.kernels import build

_PIECE_ROWS = 1024
_FEWEST_PIECES = 256
_MOST_PIECE_BYTES = 1 << 18
_COPY_BYTES = 1 << 20

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Caching = Literal["off", "use", "fill"]  # "use" stores nothing large
Layout = tuple[Schema, list[tuple[Dialect, bool, int, list[int] | None, int]]]  # each table without its text


def open_dataset(files: Paths, settings: DataSettings, *, caching: Caching = "off", scale_from: int = 0) -> Dataset:
    """Open training files, and infer their schema from a sample.

    Unless the settings say otherwise, numbers are scaled if at least `scale_from` columns hold them. 0 means never.
    """
    return _Opening(files, settings, None, True, caching, scale_from).open()


def reopen_dataset(files: Paths, schema: Schema, *, labels: bool = True, caching: Caching = "off") -> Dataset:
    """Open files to be read by an earlier schema. With `labels=False` they need not have the label column."""
    return _Opening(files, schema.settings, schema, labels, caching).open()


class _Opening:
    def __init__(
        self,
        files: Paths,
        settings: DataSettings,
        schema: Schema | None,
        labels: bool,
        caching: Caching,
        scale_from: int = 0,
    ) -> None:
        names = [name for file in ([files] if isinstance(files, str | os.PathLike) else files) for name in expand(file)]
        if not names:
            raise InputError("no data file was given")
        self._names = names
        self._settings, self._schema, self._labels, self._caching = settings, schema, labels, caching
        self._scale_from = scale_from
        self._stack = ExitStack()
        self._consulted: list[tuple[Entry, list[str]]] = []

    def open(self) -> Dataset:
        with self._stack as stack:
            spool = Spool()
            stack.callback(spool.close)
            self._sources = [spool.drain(name) if is_stream(name) else Source.find(name) for name in self._names]
            self._threads = threads_for(len(self._sources), sum(source.size for source in self._sources))
            first = self._sources[0].name if is_stream(self._names[0]) else self._sources[0].path
            self._title = first + f" and {len(self._names) - 1} more" * (len(self._names) > 1)
            if self._caching == "off":
                tables, schema = self._examine(self._unpack(spool))
                build(special_kernels(schema))
                return Dataset(tables, schema, self._labels, self._sources, None, stack.pop_all())
            self._contents = Contents(self._sources)
            stack.callback(self._contents.close)
            tables, schema = self._recall_or_examine(self._recall_or_unpack(spool))
            digests, fill = self._contents.digests(), self._caching == "fill"
            self._contents.close()
            build(special_kernels(schema))
            origin = Origin(self._title, digests, self._inputs(), fill)
            dataset = Dataset(tables, schema, self._labels, self._sources, origin, stack.pop_all())
        dataset.consulted = self._consulted
        return dataset

    def _unpack(self, spool: Spool) -> list[Text]:
        return list(map_in_order(lambda source: spool.open(source, self._settings), self._sources, self._threads))

    def _examine(self, texts: list[Text]) -> tuple[Sequence[AnyTable], Schema]:
        from shmps.data.infer import infer_schema

        if format := self._line_format(texts):
            from shmps.data.lines.opening import examine

            return examine(texts, format, self._settings, self._schema, self._labels)
        tables = _divide_all(texts, self._settings, self._schema, self._labels, self._threads, self._known_unquoted)
        if self._labels and not any(table.rows for table in tables):
            raise InputError(f"{texts[0].name} has no rows")
        tables, schema = (
            (tables, self._schema) if self._schema else infer_schema(tables, self._settings, self._scale_from)
        )
        found = [find_columns(table, schema, self._labels).columns for table in tables]
        if self._schema and (dates := [field for field, column in enumerate(schema.columns) if column.dates]):
            positions = [[columns[field] for field in dates] for columns in found]
            tables = settle_orders(tables, positions, schema.date_order, forced=False)
        return tables, schema

    def _known_unquoted(self, text: Text) -> bool:
        return self._caching != "off" and self._contents.rules_out_quotes(text)

    def _line_format(self, texts: list[Text]) -> Format | None:
        return recognise(texts, self._settings, self._schema)

    def _text_inputs(self) -> dict[str, Any]:
        return {
            "the content of the files": self._contents.digests(),
            "the files' suffixes": [os.path.splitext(source.name)[1] for source in self._sources],
            "format": self._settings.format,
            **_reader_versions(),
        }

    def _inputs(self) -> dict[str, Any]:
        given = {"the earlier run's columns": [self._schema.to_json()]} if self._schema else {}
        uses = {"labels": self._labels, "the model's form of numbers": self._scale_from}
        return self._text_inputs() | msgspec.structs.asdict(self._settings) | given | uses

    def _consult(self, kind: str, inputs: dict[str, Any], parts: list[str]) -> Entry:
        entry = self._stack.enter_context(Entry(kind, inputs, self._title))
        self._consulted.append((entry, parts))
        return entry

    def _unchanged(self) -> bool:
        return all(source.is_unchanged() for source in self._sources)

    def _recall_or_unpack(self, spool: Spool) -> list[Text]:
        """The text is kept beside the batches, so that any batch that is missing can be made again."""
        packed = [number for number, source in enumerate(self._sources) if is_packed(source, self._settings)]
        if not packed:
            return self._unpack(spool)
        parts = [f"{part}-{number}" for number in packed for part in ("names", "text")]
        entry, wanted, lock = self._consult("text", self._text_inputs(), parts), set(packed), threading.Lock()
        describe_once = cache(entry.write_manifest)  # the manifest grows with the number of files

        def get(number: int) -> Text:
            source = self._sources[number]
            if number not in wanted:
                return source.as_text()
            with lock:
                text = _recall_text(entry, number, source)
            if text is None:
                text = spool.open(source, self._settings)
                if self._caching == "fill" and source.is_unchanged():
                    with lock:
                        describe_once()
                        _store_text(entry, number, text)
            return text

        return list(map_in_order(get, range(len(self._sources)), self._threads))

    def _recall_or_examine(self, texts: list[Text]) -> tuple[Sequence[AnyTable], Schema]:
        """Large files that are new to the cache are examined while they are hashed."""
        if self._line_format(texts):  # these need no scan
            return self._examine(texts)
        examined = None if self._contents.at_hand else self._examine(texts)
        entry = self._consult("columns", self._inputs(), ["layout"])
        stored = entry.read("layout")
        if stored is not None:
            return examined or _decode_layout(stored, texts)
        tables, schema = examined or self._examine(texts)
        if self._unchanged():
            layout = (schema, [table[1:] for table in tables])
            entry.write("layout", msgspec.msgpack.encode(layout, enc_hook=lambda array: array.tolist()))
            entry.write_manifest()
        return tables, schema


def _decode_layout(stored: memoryview, texts: list[Text]) -> tuple[list[Table], Schema]:
    schema, layouts = msgspec.msgpack.decode(stored, type=Layout)
    tables = [
        Table(text, dialect, keep_empty, piece_bytes, None if cuts is None else np.array(cuts, np.int64), rows)
        for text, (dialect, keep_empty, piece_bytes, cuts, rows) in zip(texts, layouts, strict=True)
    ]
    return tables, schema


def _recall_text(entry: Entry, number: int, source: Source) -> Text | None:
    if (names := entry.read(f"names-{number}")) is None or (text := entry.read(f"text-{number}")) is None:
        return None
    columns, left_out = msgspec.msgpack.decode(names, type=tuple[tuple[str, ...] | None, tuple[str, ...]])
    return Text(source.name, entry.path(f"text-{number}"), HEADER_BYTES, len(text), columns, left_out)


def _store_text(entry: Entry, number: int, text: Text) -> None:
    entry.write_stream(
        f"text-{number}", (text.read(at, _COPY_BYTES) for at in range(0, text.size, _COPY_BYTES)), text.size
    )
    entry.write(f"names-{number}", msgspec.msgpack.encode((text.columns, text.left_out)))


@cache
def _reader_versions() -> dict[str, str]:
    return {
        "shmps's reader": sources_digest(Path(__file__).parent),
        "numpy": np.__version__,
        "pyarrow": version_digest("pyarrow", "_generated_version.py"),
    }


def _most_piece_bytes(texts: list[Text]) -> int:
    return min(max(sum(text.size for text in texts) // _FEWEST_PIECES, 1), _MOST_PIECE_BYTES)


def _divide_all(
    texts: list[Text],
    settings: DataSettings,
    schema: Schema | None,
    labels: bool,
    threads: int,
    known_unquoted: Callable[[Text], bool],
) -> list[Table]:
    from shmps.data.infer import LABEL_NAMES

    if schema:
        expected = [schema.label.name, *(column.name for column in schema.inputs)]
    else:
        expected = [settings.label] if settings.label else list(LABEL_NAMES)
    dialects = [read_dialect(text, settings, expected, schema.thousands if schema else "") for text in texts]
    most_bytes = _most_piece_bytes(texts)

    def divide_one(file: tuple[Text, Dialect]) -> Table:
        text, dialect = file
        unlabelled = not labels and schema is not None and lacks_label(dialect.names, schema, settings.no_header)
        piece_bytes = min(int(_PIECE_ROWS * dialect.row_bytes), most_bytes)
        return divide(text, dialect, unlabelled or text.columns is not None, piece_bytes, known_unquoted)

    return list(map_in_order(divide_one, zip(texts, dialects, strict=True), threads))
