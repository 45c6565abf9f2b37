"""Frames and arrays as Arrow tables, which mean what the same values mean in Parquet."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from shmps.data.dialect import distinct_names
from shmps.errors import InputError

_WORTH_NARROWING = 1000  # rows
_SHORT, _WIDE = 2000, 50  # rows and columns
_PLAIN = ("float64", "int64", "str")  # Arrow takes their arrays in half the time that it takes a Series


def has_names(data: Any) -> bool:
    """pandas numbers the columns that it is given no names for, and those count as an array's."""
    if hasattr(data, "iloc"):
        return data.ndim == 2 and list(data.columns) != list(range(data.shape[1]))
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def as_table(data: Any, positions: Sequence[str] | None = None) -> Any:
    """An array's columns are named by `positions`, or else 0, 1, 2 and so on."""
    if hasattr(data, "iloc") and data.ndim == 2:
        names, columns = list(map(str, data.columns)), list(map(as_column, _columns_of_frame(data)))
    elif has_names(data):
        table = data.to_arrow() if hasattr(data, "to_arrow") else pa.table(data)
        names, columns = table.column_names, table.columns
    else:
        array = np.asarray(data, dtype=None if hasattr(data, "dtype") else object)
        if array.ndim != 2:
            raise InputError(f"X must have rows and columns, but its shape is {array.shape}")
        names, columns = list(map(str, range(array.shape[1]))), list(map(as_column, _columns_of(array)))
    if not columns:
        raise InputError("X has no columns")
    if positions is not None and not has_names(data):
        if len(positions) != len(columns):
            raise InputError(f"X has {len(columns)} columns, but the model was trained on {len(positions)}")
        names = list(positions)
    return pa.Table.from_arrays(columns, names=distinct_names(names))


def as_column(values: Any) -> Any:
    kind = _numpy_name(values.dtype) if isinstance(values.dtype, np.dtype) else getattr(values.dtype, "name", "")
    if kind == "category" and values.cat.categories.dtype.name.startswith("interval"):  # as from pandas.cut
        values = values.cat.rename_categories(str)
    try:
        column = pa.array(getattr(values, "values", values) if kind in _PLAIN else values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Python objects of several types, or integers beyond 64 bits
        return pa.array([None if _is_missing(value) else str(value) for value in values], pa.string())
    if kind == "float64" and len(column) >= _WORTH_NARROWING:
        with suppress(pa.ArrowInvalid):  # whole numbers mean the same as integers, which are far quicker to spell
            return column.cast(pa.int32())
    return column


@cache
def _numpy_name(kind: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, which takes longer than converting a short column."""
    return kind.name


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _columns_of_frame(frame: Any) -> Any:
    """Making a Series takes longer than copying a short column of numbers."""
    if len(frame) <= _SHORT and frame.shape[1] >= _WIDE:
        kind, *others = set(frame.dtypes)
        if not others and isinstance(kind, np.dtype) and kind.kind in "iuf":
            return _columns_of(frame.to_numpy())
    return (column for _, column in frame.items())


def _columns_of(array: Any) -> Any:
    """Transposed in blocks that fit the processor's cache."""
    if array.flags.f_contiguous:
        return array.T
    columns, step = np.empty(array.shape[::-1], array.dtype), max((1 << 15) // array.shape[1], 16)
    for start in range(0, len(array), step):
        columns[:, start : start + step] = array[start : start + step].T
    return columns
