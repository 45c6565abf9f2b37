"""Whether a file writes the day or the month first."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shmps.data.cells import Cells
from shmps.data.dates import read_dates
from shmps.data.labels import normalize, show
from shmps.data.pieces import Table
from shmps.errors import InputError

ORDERS = ("dmy", "mdy")
_SPAN_BYTES = 1 << 18
_SPANS_EXAMINED = 4
_DOTTED = re.compile(r"\d+\. ?\d+\.")  # nobody who writes dots puts the month first


def both_readings(cells: Cells, position: int) -> NDArray[np.float64]:
    seconds = np.empty((2, cells.count))
    read_dates(cells.text, cells.bounds, cells.firsts, position, seconds)
    return seconds


def read_in_order(cells: Cells, position: int, order: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """A column's seconds, and which of its dates do not fit the order, or need one where there is none."""
    seconds = both_readings(cells, position)
    chosen = seconds[ORDERS.index(order)] if order else np.where(seconds[0] == seconds[1], seconds[0], np.nan)
    return chosen, np.isnan(chosen) & ~np.isnan(seconds).all(axis=0)


def explain_date(text: str, order: str) -> str:
    if order:
        return f"the date {show(text)} does not have the {'day' if order == 'dmy' else 'month'} first, as others do"
    return f"the date {show(text)} may have the day or the month first: train with date_order dmy or mdy"


def settle_orders(tables: list[Table], positions: Sequence[Sequence[int]], usual: str, forced: bool) -> list[Table]:
    """A file follows its own dates, else the `usual` order, else the other files. `positions` are its date columns."""
    findings = [_examine(table, columns) for table, columns in zip(tables, positions, strict=True)]
    shown = {order for order, _ in findings if order}
    usual = usual or (shown.pop() if len(shown) == 1 else "")
    settled = []
    for table, (order, doubt) in zip(tables, findings, strict=True):
        order = usual if forced else order or usual
        if doubt and not order:
            if not _DOTTED.match(doubt[1]):
                advice = "or write dates like 2024-12-31"
                raise InputError(f"{doubt[0]}: {explain_date(doubt[1], '')}, {advice}")
            order = "dmy"
        settled.append(table._replace(dialect=table.dialect._replace(date_order=order)))
    return settled


def _examine(table: Table, positions: Sequence[int]) -> tuple[str, tuple[str, str] | None]:
    """The order that a file shows, and the place and text of a date that needs one. A doubt is followed to the end."""
    cells, doubt, spans = Cells(), None, table.spans(_SPAN_BYTES)
    for number, span in enumerate(np.random.default_rng(0).permutation(len(spans)).tolist()):
        if number >= _SPANS_EXAMINED and not doubt:
            break
        table.load(cells, *spans[span])
        votes = np.zeros(2, np.int64)
        for position in positions:
            seconds = both_readings(cells, position)
            valid = ~np.isnan(seconds)
            if not valid.any():
                _refuse_other_spelling(cells, position, table.dialect.names[position])
            votes += (valid & ~valid[::-1]).sum(axis=1)
            if not doubt and (unclear := valid.all(axis=0) & (seconds[0] != seconds[1])).any():
                row = int(unclear.argmax())
                doubt = cells.locate(row), cells.cell(row, position)
        if votes.any():
            return ORDERS[votes.argmax()], doubt
    return "", doubt


def _refuse_other_spelling(cells: Cells, position: int, name: str) -> None:
    """A word like `never` is a value of its own. Many values with digits and no date among them are unread dates."""
    texts = {cells.cell(row, position): row for row in reversed(range(min(cells.count, 200)))}
    strange = [text for text in texts if normalize(text) and re.search("[1-9]", text)]
    if len(strange) > 2:
        text = min(strange, key=texts.__getitem__)
        raise InputError(f"{cells.locate(texts[text])}: {name!r} holds dates, but {show(text)} is none like 2024-12-31")
