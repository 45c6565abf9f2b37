"""Finds the columns whose cells are more than one value, dates and lists, and makes the columns that combine others."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from shmps.data.date_order import both_readings
from shmps.data.dialect import find_name
from shmps.data.lists import JOINER
from shmps.data.sample import Sample
from shmps.data.schema import Column
from shmps.errors import InputError

_GLANCE, _CLOSER_LOOK = 12, 500  # cells
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_LIKE_A_DATE = re.compile(  # spares other tables the compiling of the real parser
    rf"\d[-/. ]+\d+[-/. ]+\d|^(19|20)\d{{6}}(T|$)|\b{_MONTH}[a-z]*\W+\d|^\d\d?{_MONTH}(\d\d|19\d\d|20\d\d)\b",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(f"[|;,{JOINER}]")
_LIST_MARKS = "|;[" + JOINER
_LIST_MARK = re.compile(f"[{re.escape(_LIST_MARKS)}]")
_WRAPPING = " \"'[]{}"


def holds_dates(sample: Sample, column: int) -> bool:
    numbers = sample.numbers[column]
    if ((numbers < 19_000_101) | (numbers > 20_991_231)).mean() > 0.5:
        return False
    texts = sample.texts(column, _GLANCE)
    if not any(map(_LIKE_A_DATE.search, texts)):
        return False
    seconds = np.hstack([both_readings(part.cells, part.positions[column]) for part in sample.parts])
    dated = ~np.isnan(seconds).all(axis=0)
    others = ~dated & (sample.keys[column] != 0)
    if np.isfinite(numbers).sum() > dated.sum() / 2:  # 20240131 is a date only if all its kind are
        return bool(dated.any() and np.nanmax(numbers) < 20_991_232 and not np.isfinite(numbers[others]).any())
    placeholders = len(np.unique(sample.keys[column][others])) <= 3 and others.sum() < 4 * dated.sum()
    return bool(placeholders or others.sum() < 0.05 * dated.sum())


def date_parts(name: str, seconds: NDArray[np.float64], taken: Collection[str]) -> list[Column]:
    """Even parts that the sample does not vary, since tomorrow's log will."""
    timed = (seconds[np.isfinite(seconds)] % 86_400).any()
    parts = [Column(f"{name}.{kind}", kind, of=(name,)) for kind in ("day", "weekday", "month", "hour")]
    return [part for part in parts[: 3 + bool(timed)] if part.name not in taken]


def may_hold_lists(sample: Sample) -> bool:
    texts = (part.cells.text[: part.cells.length].tobytes() for part in sample.parts)
    return any(mark in text for text in texts for mark in _LIST_MARKS.encode())


def find_list(name: str, sample: Sample, column: int, declared: bool) -> Column | None:
    """Unless declared, a list has bars, semicolons or brackets, and values that recur in different cells."""
    if not declared and np.isfinite(sample.numbers[column]).mean() > 0.9:
        return None
    if not declared and not _LIST_MARK.search("".join(sample.texts(column, 4 * _GLANCE))):
        return None
    texts = sample.texts(column, _CLOSER_LOOK)
    bracketed = 2 * sum(text[:1] + text[-1:] == "[]" for text in texts) > len(texts)
    spaced = (declared or bracketed) and not any(map(_SEPARATOR.search, texts))
    lists = [text.split() if spaced else _SEPARATOR.split(text) for text in texts]
    lists = [[value.strip(_WRAPPING) for value in values] for values in lists]
    recurring = len({value for values in lists for value in values}) < len(set(texts))
    several = 20 * sum(len(values) > 1 for values in lists) > len(lists)
    marked = 20 * sum("|" in text or ";" in text for text in texts) > len(texts)  # commas alone are prose
    if not (declared or any(JOINER in text for text in texts) or (marked and recurring) or (bracketed and several)):
        return None
    present = float((sample.keys[column] != 0).mean())
    typical = 1 + present * sum(len(values) - 1 for values in lists) / max(len(lists), 1)
    return Column(name, "list", spaced=spaced, typical=round(typical, 2))


def split_cross(cross: str) -> list[str]:
    return [name.strip() for name in re.split("[:*]", cross)]


def make_crosses(crosses: Sequence[str], columns: Sequence[Column]) -> list[Column]:
    names, made = [column.name for column in columns], dict[frozenset[str], Column]()
    for cross in crosses:
        members = []
        for name in split_cross(cross):
            if (position := find_name(name, names)) is None:
                raise InputError(f"the cross {cross!r} names {name!r}, which is no column that the model learns from")
            if columns[position].kind == "list":
                raise InputError(
                    f"the cross {cross!r} names {name!r}, which holds several values and cannot be crossed"
                )
            members.append(names[position])
        if len(set(members)) < max(len(members), 2):
            raise InputError(f"the cross {cross!r} needs two or more different columns, written like user:item")
        made.setdefault(frozenset(members), Column(":".join(members), "cross", of=tuple(members)))
    return list(made.values())
