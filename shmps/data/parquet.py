"""Parquet as delimited text, so that one parser decides what a value means in every format."""

from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from shmps.data.dialect import distinct_names
from shmps.data.files import Text
from shmps.data.lists import JOINER
from shmps.data.threads import map_in_order
from shmps.errors import InputError
from shmps.linux import usable_cpus

_CELLS_AT_ONCE = 1 << 20
_CELLS_WORTH_THREADS = 1 << 16
_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, batch_size=4096)
_BARE_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, batch_size=4096, quoting_style="none")
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType
_WRITABLE = {pa.type_for_alias(name).id for name in ("int32", "int64", "float", "double", "string", "large_string")}


def write_as_text(text: Text, target: IO[bytes]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Write the rows with commas between their cells. Return the names of the columns written, and of the others.

    Records and lists of floats or bytes have no text form. They are left out, as is the index that pandas saves.
    """
    try:
        with pa.OSFile(text.path) as source:
            file = pyarrow.parquet.ParquetFile(_window(source, text), buffer_size=1 << 16, pre_buffer=False)
            fields = [(field.name, _is_plain(field)) for field in file.schema_arrow]
            names = [name for name, plain in fields if plain]
            left_out = tuple(name for name, plain in fields if not plain)
            step = max(_CELLS_AT_ONCE // max(len(names), 1), 1)
            large = file.metadata.num_rows * len(names) > _CELLS_WORTH_THREADS
            batches = file.iter_batches(step, columns=names, use_threads=large)
            for lines in map_in_order(to_text, batches, usable_cpus() if large else 1):
                target.write(lines)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{text.name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
    return distinct_names(names), left_out


def _window(source: Any, text: Text) -> Any:
    """The file itself, unless it was gzipped and now shares the temporary file with others."""
    return source if text.base == 0 else pa.BufferReader(pa.memory_map(text.path).read_at(text.size, text.base))


def _is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS)


def _join(lists: Any) -> Any:
    from pyarrow import compute

    lists = lists.cast(pa.list_(pa.string()))
    filled = pa.ListArray.from_arrays(lists.offsets, lists.values.fill_null(""))
    return compute.binary_join(filled, JOINER)


def _is_plain(field: Any) -> bool:
    listed = _is_list(kind := field.type)
    kind = kind.value_type if listed else kind
    vector = listed and (pa.types.is_floating(kind) or "binary" in str(kind))
    return not pa.types.is_nested(kind) and not vector and not field.name.startswith("__index_level_")


def _writable(column: Any) -> Any:
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        column = column.storage
    if _is_list(kind):
        column = _join(column)
    if "binary" in str(column.type):  # ids such as UUIDs, whose bytes need not be UTF-8
        column = column.cast(pa.binary()).view(pa.string())
    return column


def to_text(batch: Any) -> Any:
    if not _WRITABLE.issuperset([kind.id for kind in batch.schema.types]):
        batch = pa.RecordBatch.from_arrays(list(map(_writable, batch.columns)), batch.schema.names)
    if batch.num_columns == 1:  # a lone null would be a blank line, which is no row
        batch = batch.set_column(0, "cell", batch[0].cast(pa.string()).fill_null(""))
        return _write(batch, _OPTIONS)
    try:
        return _write(batch, _BARE_OPTIONS)  # quicker to write and to parse
    except pa.ArrowInvalid:  # some cell needs its quotes
        return _write(batch, _OPTIONS)


def _write(batch: Any, options: Any) -> Any:
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(batch, sink, options)
    return sink.getvalue()
