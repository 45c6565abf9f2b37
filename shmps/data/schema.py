"""How each column becomes features. A run stores this, so its JSON form and its meaning never change in a version."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from shmps.data.settings import DataSettings
from shmps.errors import RunFolderError

VERSION = 1


class Column(Struct, frozen=True, omit_defaults=True):
    """One input column. A word or a missing value is a category of its own in every kind of column.

    category: one feature for each distinct value.
    bins: one feature for each interval between `knots`.
    curve: a number is shared between the two `knots` around it, so a linear model fits a broken line.
    """

    name: str
    kind: Literal["category", "bins", "curve"]
    knots: tuple[float, ...] = ()
    codes: bool = False  # the numbers may be codes, so each also has a feature of its own

    @property
    def width(self) -> int:
        """Features for each row."""
        return 1 + (self.kind == "curve") + self.codes

    def describe(self) -> str:
        if self.kind == "category":
            return "categories"
        if not self.knots:
            return "numbers, all the same" + (" in the sample, as codes" if self.codes else "")
        shape = f"{len(self.knots) + 1} bins" if self.kind == "bins" else f"a curve through {len(self.knots)} points"
        return f"numbers, as {shape}" + (" and as codes" if self.codes else "")


class Label(Struct, frozen=True):
    """The column to predict. `mean` and `scale` (the standard deviation, never 0) come from the sample."""

    name: str
    task: Literal["binary", "regression"]
    mean: float  # for a binary label, the share of positive rows, strictly between 0 and 1
    scale: float
    classes: tuple[str, ...] = ()  # negative, positive
    sorted: bool = False  # the files are in order of the label, more or less, and need a wider shuffle

    def describe(self) -> str:
        if self.task == "regression":
            return f"label, a number (mean {self.mean:.4g}, deviation {self.scale:.4g})"
        return f"label, positive is {self.classes[1]!r} ({self.mean:.1%}), negative is {self.classes[0]!r}"


class Schema(Struct, frozen=True):
    """Everything needed to read another file the way the training files were read."""

    version: int
    label: Label
    columns: tuple[Column, ...]
    ignored: tuple[str, ...]
    settings: DataSettings
    thousands: str = ""  # how training files grouped digits, for a file too short to show its own way

    @property
    def width(self) -> int:
        """Features for each row."""
        return sum(column.width for column in self.columns)

    def describe(self) -> list[str]:
        """One line for each column, saying how it was understood."""
        lines = [
            (self.label.name, self.label.describe()),
            *((column.name, column.describe()) for column in self.columns),
        ]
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
