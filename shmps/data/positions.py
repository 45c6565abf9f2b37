"""Where a file has the columns that a schema names."""

from collections.abc import Sequence
from typing import NamedTuple

from shmps.data.dialect import find_name, fold
from shmps.data.labels import show
from shmps.data.pieces import Table
from shmps.data.schema import Schema
from shmps.errors import InputError


class Positions(NamedTuple):
    columns: dict[int, int]  # by field, of those that are in the files
    label: int  # -1 if it is not wanted
    weight: int  # also if this file has none


def find_column(name: str, names: Sequence[str], file: str) -> int:
    position = find_name(name, names)
    if position is None:
        listed = ", ".join(map(show, names[:20])) + (", ..." if len(names) > 20 else "")
        advice = " (if that row is data, set no_header)" if name.isdecimal() and "0" not in names else ""
        raise InputError(f"{file} has no column {name!r}; its columns are {listed}{advice}")
    return position


def find_all(wanted: Sequence[str], names: Sequence[str], file: str) -> list[int]:
    known = {name: position for position, name in enumerate(names)}
    if not known.keys() >= set(wanted):  # as `find_name` does, without a search for each name
        folded = {fold(name): position for position, name in reversed(list(enumerate(names)))}
        known = {name: folded[fold(name)] for name in wanted if fold(name) in folded} | known
    return [known[name] if name in known else find_column(name, names, file) for name in wanted]


def lacks_label(names: Sequence[str], schema: Schema, numbered: bool) -> bool:
    if numbered:
        return len(names) == _training_width(schema) - 1
    return find_name(schema.label.name, names) is None


def find_columns(table: Table, schema: Schema, labels: bool) -> Positions:
    names, file = table.dialect.names, table.text.name
    if schema.settings.no_header and table.text.columns is None:
        width = _training_width(schema)
        if not labels and lacks_label(names, schema, numbered=True):
            names = tuple(name for name in map(str, range(width)) if name != schema.label.name)
        elif len(names) != width:
            raise InputError(f"{file} has {len(names)} columns, but the training data has {width} with its label")
    inputs = {field: column.name for field, column in enumerate(schema.columns) if not column.of}
    columns = dict(zip(inputs, find_all(list(inputs.values()), names, file), strict=True))
    weight = find_name(schema.weight, names) if labels and schema.weight else None
    label = find_column(schema.label.name, names, file) if labels else -1
    return Positions(columns, label, -1 if weight is None else weight)


def _training_width(schema: Schema) -> int:
    return len(schema.inputs) + len(schema.ignored) + bool(schema.weight) + 1
