"""From a sample of the training files to their schema."""

import numpy as np

from shmps.data.columns import infer_columns, is_numeric
from shmps.data.compound import date_parts, find_list, holds_dates, make_crosses, may_hold_lists, split_cross
from shmps.data.date_order import read_in_order, settle_orders
from shmps.data.dialect import MAX_COLUMNS, find_name, fold
from shmps.data.labels import show
from shmps.data.pieces import Table
from shmps.data.positions import find_all, find_column
from shmps.data.sample import Sample, draw_sample
from shmps.data.schema import VERSION, Column, Schema
from shmps.data.settings import DataSettings
from shmps.data.targets import infer_label
from shmps.errors import InputError

LABEL_NAMES = ("label", "target", "y")


class _Roles:
    """What the settings say about each column, by the name that the first file gives it."""

    def __init__(self, table: Table, settings: DataSettings) -> None:
        names, file = table.dialect.names, table.text.name

        def resolve(*wanted: str) -> set[str]:
            return {names[position] for position in find_all(wanted, names, file)}

        self.label = _label_name(names, file, settings)
        self.weight = resolve(settings.weight).pop() if settings.weight else ""
        ignored = resolve(*(name for name in settings.ignore if name not in table.text.left_out))
        ignored.discard(self.weight)
        ignored.add("")  # an unnamed column is a saved index or a trailing separator
        self.categorical, self.numeric = resolve(*settings.categorical), resolve(*settings.numeric)
        self.lists = resolve(*settings.multi_valued)
        if self.label in ignored:
            raise InputError(f"the label {self.label!r} cannot be ignored")
        if self.label == self.weight:
            raise InputError(f"the label {self.label!r} cannot be the weight too")
        if both := (self.categorical | self.lists) & self.numeric:
            raise InputError(f"the column {min(both)!r} cannot be both categorical and numeric")
        self.ignored = (*(name for name in names if name in ignored), *table.text.left_out)
        self.features = [name for name in names if name not in (self.label, self.weight) and name not in ignored]
        members = {fold(name) for cross in settings.cross for name in split_cross(cross)}
        self.crossed = {name for name in self.features if fold(name) in members}
        if not self.features:
            raise InputError(f"{file} has no column to learn from besides the label {self.label!r}")


def infer_schema(tables: list[Table], settings: DataSettings, scale_from: int) -> tuple[list[Table], Schema]:
    """The tables come back knowing their order of day and month."""
    roles = _Roles(tables[0], settings)
    for table in tables if roles.weight else ():
        find_column(roles.weight, table.dialect.names, table.text.name)
    sample = draw_sample(tables, roles.features, roles.label)
    label, targets = infer_label(roles.label, sample.labels, settings)
    dates, lists = _find_dates_and_lists(roles, sample)
    tables = _read_dates(tables, dates, sample, settings)
    scaled = _choose_scaled(roles, sample, settings, scale_from, {*dates, *lists})
    rows, categorical = sum(table.rows for table in tables), {*roles.categorical, *lists}
    plain = infer_columns(
        roles.features, sample, targets, rows, label.task, categorical, roles.numeric, scaled, dates, roles.crossed
    )
    columns = [lists.get(column.name, column) for column in plain]
    for name, number in dates.items():
        if columns[number].dates:
            columns += date_parts(name, sample.numbers[number], roles.features)
    columns += make_crosses(settings.cross, columns)
    if len(columns) > MAX_COLUMNS:
        raise InputError(
            f"with crosses and parts of dates there are {len(columns):,} columns; the limit is {MAX_COLUMNS:,}"
        )
    thousands = tables[0].dialect.thousands if tables[0].dialect.separator != "," else ""
    order = settings.date_order or tables[0].dialect.date_order
    return tables, Schema(
        VERSION, label, tuple(columns), roles.ignored, settings, thousands, weight=roles.weight, date_order=order
    )


def _find_dates_and_lists(roles: _Roles, sample: Sample) -> tuple[dict[str, int], dict[str, Column]]:
    dates, lists, marked = {}, {}, may_hold_lists(sample)
    for number, name in enumerate(roles.features):
        declared = name in roles.lists
        if not declared and (name in roles.categorical or name in roles.numeric):
            continue
        if not declared and holds_dates(sample, number):
            dates[name] = number
        elif (declared or marked) and (column := find_list(name, sample, number, declared)):
            lists[name] = column
    return dates, lists


def _read_dates(tables: list[Table], dates: dict[str, int], sample: Sample, settings: DataSettings) -> list[Table]:
    """Make seconds the sample's numbers in these columns."""
    if not dates:
        return tables
    positions = [find_all(list(dates), table.dialect.names, table.text.name) for table in tables]
    tables = settle_orders(tables, positions, settings.date_order or "", forced=bool(settings.date_order))
    for number in dates.values():
        sample.numbers[number] = np.concatenate(
            [
                read_in_order(part.cells, part.positions[number], tables[part.table].dialect.date_order)[0]
                for part in sample.parts
            ]
        )
    return tables


def _choose_scaled(
    roles: _Roles, sample: Sample, settings: DataSettings, scale_from: int, others: set[str]
) -> set[str]:
    if settings.numbers == "shaped" or not (settings.numbers or 0 < scale_from <= len(roles.features)):
        return set()
    others = others | roles.categorical | roles.crossed
    scaled = {
        name
        for name, keys, cells in zip(roles.features, sample.keys, sample.numbers, strict=True)
        if name not in others and is_numeric(keys, cells, name in roles.numeric)
    }
    return scaled if settings.numbers or len(scaled) >= scale_from else set()


def _label_name(names: tuple[str, ...], file: str, settings: DataSettings) -> str:
    if settings.label is not None:
        if settings.label in ("0", "1") and settings.label in names and not _are_numbered(names):
            raise InputError(f"the first row of {file} looks like data, not names: set no_header")
        return names[find_column(settings.label, names, file)]
    for usual in LABEL_NAMES:
        if (position := find_name(usual, names)) is not None:
            return names[position]
    raise InputError(f"set label to the column of {file} to predict: one of {', '.join(map(show, names[:20]))}")


def _are_numbered(names: tuple[str, ...]) -> bool:
    numbers = [int(name) for name in names if name.isdecimal()]
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
