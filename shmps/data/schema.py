"""How each column becomes features. A run stores this, so its JSON form and its meaning never change in a version."""

from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shmps.data.lines.layout import Layout
from shmps.data.settings import DataSettings
from shmps.errors import RunFolderError

VERSION = 1


class Column(Struct, frozen=True, omit_defaults=True):
    """One input column. A word or a missing value is a category of its own in every kind of column.

    category: one feature for each distinct value.
    bins: one feature for each interval between `knots`.
    curve: a number is shared between the two `knots` around it, so a linear model fits a broken line.
    scaled: one feature, whose value is the number less knots[0], over knots[1].
    list: any number of features.
    cross: one feature for each combination of the columns `of`.
    weekday, month, hour, day: one feature for that part of the date column `of`.
    """

    name: str
    kind: Literal["category", "bins", "curve", "scaled", "list", "cross", "weekday", "month", "hour", "day"]
    knots: tuple[float, ...] = ()
    codes: bool = False  # the numbers may be codes, so each also has a feature of its own
    of: tuple[str, ...] = ()  # the columns that this one is made from, if it is not in the files
    dates: bool = False  # the cells are dates, and their numbers are seconds since 1970
    spaced: bool = False  # spaces part the values of a list, as bars, semicolons and commas always do
    typical: float = 0.0  # the mean length of a list

    @property
    def width(self) -> int:
        """Features for each row, not counting a list's."""
        return 0 if self.kind == "list" else 1 + (self.kind == "curve") + self.codes

    def describe(self) -> str:
        if self.kind == "category":
            return "categories"
        if self.kind == "list":
            return f"several values (mean {self.typical:.3g})"
        if self.of:
            return "categories, one for each combination" if self.kind == "cross" else f"categories, by {self.kind}"
        if self.kind == "scaled":
            return "numbers, standardised"
        if self.dates:
            return f"dates, as {len(self.knots) + 1} periods"
        if not self.knots:
            return "numbers, all the same" + (" in the sample, as codes" if self.codes else "")
        shape = f"{len(self.knots) + 1} bins" if self.kind == "bins" else f"a curve through {len(self.knots)} points"
        return f"numbers, as {shape}" + (" and as codes" if self.codes else "")


class Label(Struct, frozen=True, omit_defaults=True):
    """The column to predict. `mean` and `scale` (the standard deviation, never 0) come from the sample."""

    name: str
    task: Literal["binary", "regression", "multiclass"]
    mean: float  # for a binary label, the share of positive rows, strictly between 0 and 1
    scale: float
    classes: tuple[str, ...] = ()  # negative and positive, or all of a multiclass label
    sorted: bool = False  # the files are in order of the label, more or less, and need a wider shuffle
    shares: tuple[float, ...] = ()  # of the rows in each class of a multiclass label; none is 0

    def describe(self) -> str:
        if self.task == "regression":
            return f"label, a number (mean {self.mean:.4g}, deviation {self.scale:.4g})"
        if self.task == "multiclass":
            listed = ", ".join(map(repr, self.classes[:10])) + ", ..." * (len(self.classes) > 10)
            return f"label, one of {len(self.classes):,} classes: {listed}"
        return f"label, positive is {self.classes[1]!r} ({self.mean:.1%}), negative is {self.classes[0]!r}"


class Schema(Struct, frozen=True):
    """Everything needed to read another file the way the training files were read."""

    version: int
    label: Label
    columns: tuple[Column, ...]
    ignored: tuple[str, ...]
    settings: DataSettings
    thousands: str = ""  # how training files grouped digits, for a file too short to show its own way
    lines: Layout | None = None  # for libsvm, libffm and vw files, what their reader needs to know
    weight: str = ""  # the column of sample weights
    date_order: str = ""  # of the training files, for a file too short to show its own

    @property
    def fields(self) -> int:
        """Every number in `Batch.fields` is below this."""
        return len(self.columns)

    @property
    def ragged(self) -> bool:
        """Whether rows may differ in their number of features."""
        return self.lines is not None or any(column.kind == "list" for column in self.columns)

    @property
    def width(self) -> int:
        """Features for each row: exactly, or typically if rows are ragged."""
        if self.lines is not None:
            return max(self.lines.width, 1)
        return max(round(sum(column.width + column.typical for column in self.columns)), 1)

    def slot_fields(self) -> NDArray[np.uint16]:
        """The field of each feature that every row has."""
        return np.repeat(np.arange(self.fields, dtype=np.uint16), [column.width for column in self.columns])

    @property
    def inputs(self) -> list[Column]:
        """The columns that a table must have."""
        return [column for column in self.columns if not column.of]

    def describe(self) -> list[str]:
        """One line for each column, saying how it was understood."""
        lines = [
            (self.label.name, self.label.describe()),
            *((column.name, column.describe()) for column in self.columns),
        ]
        lines += [(self.weight, "the row's weight")] * bool(self.weight)
        lines += [(name or "(unnamed)", "ignored") for name in self.ignored]
        room = min(max(len(name) for name, _ in lines), 30)
        return [f"{name:<{room}}  {meaning}" for name, meaning in lines]

    def to_json(self) -> dict[str, Any]:
        """Plain lists and dicts, equal to what they are after a trip through a JSON file."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Schema":
        if saved.get("version") != VERSION:
            raise RunFolderError(f"the run's data encoding has version {saved.get('version')}: upgrade shmps")
        try:
            return msgspec.convert(saved, Schema)
        except msgspec.ValidationError as error:
            raise RunFolderError(f"the run's data encoding is damaged: {error}") from None
