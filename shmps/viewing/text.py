"""Numbers, names and tables for a terminal or a page."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def workers_of(facts: Mapping[str, Any]) -> str:
    return f"{facts['workers']} {facts['mode']} worker{'s' * (facts['workers'] > 1)}"


def printable(name: str) -> str:
    """A name from the user's data must not steer the terminal."""
    return name if name.isprintable() else repr(name)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
