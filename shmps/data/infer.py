"""From a sample of the training files to their schema."""

from shmps.data.columns import infer_columns
from shmps.data.dialect import find_name
from shmps.data.encoder import find_column
from shmps.data.labels import show
from shmps.data.pieces import Table
from shmps.data.sample import draw_sample
from shmps.data.schema import VERSION, Schema
from shmps.data.settings import DataSettings
from shmps.data.targets import infer_label
from shmps.errors import InputError

LABEL_NAMES = ("label", "target", "y")


def infer_schema(tables: list[Table], settings: DataSettings) -> Schema:
    names, file = tables[0].dialect.names, tables[0].text.name

    def resolve(wanted: tuple[str, ...]) -> set[str]:
        return {names[find_column(name, names, file)] for name in wanted}

    name = _label_name(names, file, settings)
    left_out = tables[0].text.left_out
    ignored = resolve(tuple(other for other in settings.ignore if other not in left_out))
    ignored.add("")  # an unnamed column is a saved index or a trailing separator
    categorical, numeric = resolve(settings.categorical), resolve(settings.numeric)
    if name in ignored:
        raise InputError(f"the label {name!r} cannot be ignored")
    if both := categorical & numeric:
        raise InputError(f"the column {min(both)!r} cannot be both categorical and numeric")
    features = [other for other in names if other != name and other not in ignored]
    if not features:
        raise InputError(f"{file} has no column to learn from besides the label {name!r}")
    sample = draw_sample(tables, features, name)
    rows = sum(table.rows for table in tables)
    label, targets = infer_label(name, sample.labels, settings)
    columns = infer_columns(features, sample, targets, rows, label.task, categorical, numeric)
    thousands = tables[0].dialect.thousands if tables[0].dialect.separator != "," else ""
    return Schema(
        VERSION, label, columns, (*(other for other in names if other in ignored), *left_out), settings, thousands
    )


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
