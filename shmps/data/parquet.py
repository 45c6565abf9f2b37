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
_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, batch_size=4096)
_BARE_OPTIONS = pyarrow.csv.WriteOptions(include_header=False, batch_size=4096, quoting_style="none")


def write_as_text(text: Text, target: IO[bytes]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Write the rows with commas between their cells. Return the names of the columns written, and of the others.

    Records and lists of floats or bytes have no text form. They are left out, as is the index that pandas saves.
    """
    try:
        with pa.OSFile(text.path) as source:
            file = pyarrow.parquet.ParquetFile(_window(source, text), buffer_size=1 << 16, pre_buffer=False)
            names = [field.name for field in file.schema_arrow if _is_plain(field)]
            batches = file.iter_batches(max(_CELLS_AT_ONCE // max(len(names), 1), 1), columns=names, use_threads=True)
            for lines in map_in_order(to_text, batches, usable_cpus()):
                target.write(lines)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{text.name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
    return distinct_names(names), tuple(field.name for field in file.schema_arrow if not _is_plain(field))


def _window(source: Any, text: Text) -> Any:
    """The file itself, unless it was gzipped and now shares the temporary file with others."""
    return source if text.base == 0 else pa.BufferReader(pa.memory_map(text.path).read_at(text.size, text.base))


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _join(lists: Any) -> Any:
    from pyarrow import compute

    lists = lists.cast(pa.list_(pa.string()))
    filled = pa.ListArray.from_arrays(lists.offsets, lists.values.fill_null(""))
    return compute.binary_join(filled, JOINER)


def _is_plain(field: Any) -> bool:
    kind = field.type.value_type if _is_list(field.type) else field.type
    vector = _is_list(field.type) and (pa.types.is_floating(kind) or "binary" in str(kind))
    return not pa.types.is_nested(kind) and not vector and not field.name.startswith("__index_level_")


def to_text(batch: Any) -> Any:
    for number, field in enumerate(batch.schema):
        if isinstance(field.type, pa.BaseExtensionType):
            batch = batch.set_column(number, field.name, batch[number].storage)
        if _is_list(field.type):
            batch = batch.set_column(number, field.name, _join(batch[number]))
        if "binary" in str(batch[number].type):  # ids such as UUIDs, whose bytes need not be UTF-8
            batch = batch.set_column(number, field.name, batch[number].cast(pa.binary()).view(pa.string()))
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
