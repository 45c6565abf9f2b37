"""A job's numbers for each generation or round. Unlike a result's `metrics`, they last through a resume."""

import sys
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmps.runtime.result import MOST_LOGGED_STEPS

_ABSENT = -sys.float_info.max  # not NaN, which an entry may hold


class History:
    """Keeps the latest MOST_LOGGED_STEPS."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._columns = {name: array("d", column.tobytes()) for name, column in (saved or {}).items()}

    def add(self, entry: Mapping[str, float]) -> None:
        length = max(map(len, self._columns.values()), default=0)
        for name in entry:
            if name not in self._columns:
                self._columns[name] = array("d", [_ABSENT]) * length
        for name, column in self._columns.items():
            column.append(entry.get(name, _ABSENT))
            if length > 1.1 * MOST_LOGGED_STEPS:
                del column[:-MOST_LOGGED_STEPS]

    def saved(self) -> dict[str, Any]:
        return {name: np.array(column[-MOST_LOGGED_STEPS:]) for name, column in self._columns.items()}

    def entries(self, whole: tuple[str, ...]) -> list[dict[str, float]]:
        """`whole` names the counts."""
        rows = zip(*(column[-MOST_LOGGED_STEPS:] for column in self._columns.values()), strict=True)
        return [
            {
                name: int(value) if name in whole else value
                for name, value in zip(self._columns, row, strict=True)
                if value != _ABSENT
            }
            for row in rows
        ]
