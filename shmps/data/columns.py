"""Decides, from a sample, which columns are categories, and where the knots of the numeric ones go.

Whole numbers may be quantities or codes. They always get knots, and a feature for each value besides when there is
reason to think that values differ in ways that their size does not explain.
"""

import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from shmps.data.numerals import LARGEST_EXACT
from shmps.data.sample import Sample
from shmps.data.schema import Column

_ROWS_FOR_BINS = 200_000  # from here on narrow bins are as good as a curve for a class, at half the features
_MOST_KNOTS = 56
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|code|zip|key)|(user|item|movie|zip|post)(id|code))$|[a-z](Id|ID|Code)$")

Floats = NDArray[np.float64]


class _Numbers:
    """The numbers in one column of the sample, grouped by value."""

    def __init__(self, cells: Floats) -> None:
        self.present = np.flatnonzero(~np.isnan(cells))
        self.values, self.groups, self.counts = np.unique(cells[self.present], return_inverse=True, return_counts=True)
        self.ranks = np.cumsum(self.counts) / len(self.present)
        self.whole = bool((self.values == np.rint(self.values)).all())

    def at(self, shares: Floats | float) -> NDArray[np.intp]:
        """The positions in `values` of quantiles."""
        return np.unique(np.minimum(np.searchsorted(self.ranks, shares), len(self.values) - 1))

    def remove_trend(self, residuals: Floats) -> None:
        """Subtract what a few straight lines over the column explain."""
        pieces = max(min(len(self.values) // 5, round(len(self.present) ** (1 / 3) / 2)), 1)
        piece = np.unique(((self.ranks - 1e-9) * pieces).astype(np.intp), return_inverse=True)[1]
        sums = np.bincount(self.groups, residuals[self.present])
        size = np.bincount(piece, self.counts)
        x = self.values / (np.abs(self.values).max() or 1)
        x -= (np.bincount(piece, x * self.counts) / size)[piece]
        slope = np.bincount(piece, x * sums) / (np.bincount(piece, x * x * self.counts) + 1e-300)
        residuals[self.present] -= ((np.bincount(piece, sums) / size)[piece] + slope[piece] * x)[self.groups]

    def agreement(self, residuals: Floats) -> float:
        """How many standard errors above chance the residuals of rows with the same value agree."""
        own = residuals[self.present]
        sums, squares, fourths = (np.bincount(self.groups, power) for power in (own, own**2, (own**2) ** 2))
        variance = 2 * ((squares**2 - fourths) / self.counts**2).sum()
        return float(((sums**2 - squares) / self.counts).sum() / variance**0.5) if variance > 1e-12 else 0.0

    def mates(self) -> float:
        """How many other rows have a typical row's value."""
        return float((self.counts * (self.counts - 1.0)).sum() / len(self.present))

    def thins_out(self) -> bool:
        """Counts and amounts crowd at the low end of their range."""
        low, middle, high = (self.values[self.at(share)[0]] for share in (0.01, 0.5, 0.999))
        return bool(middle - low < 0.05 * (high - low))

    def is_gapless(self) -> bool:
        return bool(self.values[-1] - self.values[0] == len(self.values) - 1)

    def comes_in_runs(self) -> bool:
        """If the files are sorted by this column, a sample shows few of its values."""
        changes = np.count_nonzero(np.diff(self.groups)) / len(self.present)
        return bool(changes < 0.5 * (1 - (self.mates() + 1) / len(self.present)))


def infer_columns(
    names: list[str],
    sample: Sample,
    targets: Floats,
    rows: int,
    task: str,
    categorical: Collection[str],
    numeric: Collection[str],
    scaled: Collection[str],
    dates: Collection[str],
    crossed: Collection[str],
) -> tuple[Column, ...]:
    """`targets` are the sample's standardized labels, and `rows` is the size of all the data."""
    coverage = len(targets) / rows
    residuals = np.clip(targets, -10, 10)
    numbers: dict[str, _Numbers] = {}
    for name, keys, cells in zip(names, sample.keys, sample.numbers, strict=True):
        if name in scaled:
            continue
        if name not in categorical and is_numeric(keys, cells, name in numeric or name in dates):
            numbers[name] = _Numbers(cells)
        elif coverage > 0.5:
            groups = np.unique(keys, return_inverse=True)[1]
            residuals -= (np.bincount(groups, residuals) / (np.bincount(groups) + 10))[groups]
    for column in numbers.values():
        column.remove_trend(residuals)

    standardised = _standardise(
        {name: cells for name, cells in zip(names, sample.numbers, strict=True) if name in scaled}
    )

    def infer(name: str) -> Column:
        if name in standardised:
            return standardised[name]
        if name not in numbers:
            return Column(name, "category")
        column = numbers[name]
        curve = task == "regression" or rows < _ROWS_FOR_BINS
        count = min(max(round((rows * len(column.present) / len(targets)) ** (1 / 3) / (1 + curve)), 2), _MOST_KNOTS)
        few = len(column.values) <= count + 1 or (len(column.values) <= 32 and column.mates() > 100 * coverage)
        if name in dates:  # later dates fall in the last period, where a curve might run away
            return Column(name, "bins", _edges(column, count, few), dates=True)
        codes = name not in numeric and _may_be_codes(name, column, residuals, coverage, few)
        if name in crossed and name not in numeric and column.whole and not few and not column.thins_out():
            codes = True  # user:item means each user, not a range of them
        if len(column.values) <= 2 or not curve or (few and task != "regression"):
            seems_constant = len(column.values) == 1  # then bins cannot tell the values of later rows from it
            return Column(name, "bins", _edges(column, count, few), codes or seems_constant)
        return Column(name, "curve", tuple(column.values[_knots(column, count, few)].tolist()), codes)

    return tuple(map(infer, names))


def is_numeric(keys: NDArray[np.uint64], cells: Floats, declared: bool) -> bool:
    absent = np.isnan(cells)
    if declared or absent.all():
        return not absent.all()
    numbers, words = cells[~absent], keys[absent & (keys != 0)]
    if len(words) > len(numbers) / 4 and len(set(words[:1000].tolist())) > 3:
        return False
    long_ids = np.abs(numbers) >= LARGEST_EXACT
    return not (long_ids.mean() > 0.5 and (numbers == np.rint(numbers)).all())


def _standardise(columns: dict[str, Floats]) -> dict[str, Column]:
    """A pixel that is nearly always dark has a tiny deviation, so its range counts too, or else the other columns'."""
    moments = {}
    for name, cells in columns.items():
        size = float(np.nanmax(np.abs(cells))) or 1.0  # squares must not overflow
        numbers = cells[~np.isnan(cells)] / size
        moments[name] = float(numbers.mean()) * size, float(max(numbers.std(), np.ptp(numbers) / 5)) * size
    usual = float(np.median([scale for _, scale in moments.values() if scale] or [1.0]))
    return {name: Column(name, "scaled", (mean, scale or usual)) for name, (mean, scale) in moments.items()}


def _may_be_codes(name: str, column: _Numbers, residuals: Floats, coverage: float, few: bool) -> bool:
    if column.whole and _ID_NAME.search(name) and (coverage < 1 or (column.mates() > 0 and not few)):
        return True
    if column.whole and coverage < 0.5 and column.comes_in_runs() and not (few and column.is_gapless()):
        return True
    if few:
        return False
    if column.whole and coverage < 0.5 and column.mates() > coverage and not column.thins_out():
        return True  # the sample is too small a part of the data to rule it out
    column.remove_trend(residuals)
    return column.agreement(residuals) > (2 if column.whole and coverage > 0.5 else 3.5)


def _knots(column: _Numbers, count: int, few: bool) -> NDArray[np.intp]:
    """Evenly spaced quantiles, and more of them in a long tail."""
    if few:
        return np.arange(len(column.values))
    shares = np.linspace(0, 1, count + 1)
    if column.thins_out():
        crowd = column.ranks[0] if column.ranks[0] > 0.5 else 0  # mostly zeros: the rest needs knots too
        tail = 1 - (1 - crowd) / count / np.array([3, 9, 27])
        shares = np.concatenate([[0], crowd + (1 - crowd) * shares, tail[(1 - tail) * len(column.present) >= 20]])
    return column.at(shares)


def _edges(column: _Numbers, count: int, few: bool) -> tuple[float, ...]:
    """Edges lie between values, so that rounding cannot move a value to another bin."""
    above = _knots(column, count, few)
    crowded = np.flatnonzero(column.counts >= len(column.present) / count)  # these get a bin to themselves
    above = np.union1d(above[1:-1] if not few else above, np.concatenate([crowded - 1, crowded]))
    above = above[(above >= 0) & (above < len(column.values) - 1)]
    return tuple((column.values[above] / 2 + column.values[above + 1] / 2).tolist())
