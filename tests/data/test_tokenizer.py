import csv
import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmps.data.cells import Cells
from shmps.data.dialect import Dialect
from shmps.data.encoder import read_cells
from shmps.data.files import Text
from shmps.data.pieces import divide
from shmps.errors import InputError

quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tokenizer") / "data.csv"


def table_of(path, text, columns, separator=",", piece_bytes=1 << 20):
    path.write_bytes(text.encode())
    dialect = Dialect(separator, "\n", "", tuple(map(str, range(columns))), 0, 10)
    return divide(Text("data.csv", str(path), 0, path.stat().st_size), dialect, False, piece_bytes)


def pieces_of(table):
    cells = Cells()
    for piece in range(table.pieces):
        cells.load(table.text, table.dialect, False, table.cut(piece), table.cut(piece + 1))
        yield cells


@quick
@given(
    st.lists(st.lists(st.text('ab,;\t"\n é', max_size=40), min_size=3, max_size=3), max_size=12),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 200),
)
def test_reads_what_the_csv_module_writes_wherever_it_is_divided(path, rows, separator, ending, quoting, piece_bytes):
    rows = [[f"k{number}", *row] for number, row in enumerate(rows)]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(rows)
    table = table_of(path, text.getvalue(), 4, separator, piece_bytes)
    found = [[c.cell(row, column).strip() for column in range(4)] for c in pieces_of(table) for row in range(c.count)]
    assert found == [[cell.strip() for cell in row] for row in rows]


@quick
@given(st.lists(st.tuples(*[st.sampled_from(["a", '5"', '"', '"x"', '"x"y', ' "p,q"', '""', '"\n"', 'a"b"'])] * 2)))
def test_stray_quotes_give_the_rows_of_the_csv_module_or_an_error(path, rows):
    text = "".join(f"k,{left},{right}\n" for left, right in rows)
    expected = [row for row in csv.reader(io.StringIO(text), skipinitialspace=True) if "".join(row).strip(',"\n ')]
    try:
        table = table_of(path, text, 3, piece_bytes=7)
    except InputError:
        assert any('"' in row for row in rows)
    else:
        assert table.rows == len(expected)
        assert all(len(row) >= 3 and not any(row[3:]) for row in expected)


def number_in(path, text):
    (cells,) = pieces_of(table_of(path, f"k;{text}", 2, ";"))
    numbers = np.empty((1, 1))
    read_cells(cells, np.array([[1, 0, 0, 0]], np.uint64), np.empty((1, 1), np.uint64), numbers)
    return numbers[0, 0]


@quick
@given(st.floats(-1e250, 1e250).filter(lambda x: not 0 < abs(x) < 1e-250) | st.integers(-(10**25), 10**25))
def test_numbers_equal_pythons(path, number):
    assert number_in(path, repr(number)) == pytest.approx(float(number), rel=1e-15, abs=0)


@quick
@given(st.text("0123456789.-+ex:", max_size=9))
def test_only_numbers_are_numbers(path, text):
    try:
        expected = float(text)
    except ValueError:
        assert math.isnan(number_in(path, text)) or "-" in text or "+" in text  # accountants put signs elsewhere
    else:
        if 1e-250 < abs(expected) < 1e250 and "e0" not in text.replace("-", "").replace("+", ""):
            assert number_in(path, text) == pytest.approx(expected, rel=1e-15, abs=0)


@pytest.mark.parametrize(
    ("text", "number"),
    [("$1 200.50", 1200.5), ("1\xa0200,5 €", 1200.5), ("1'200", 1200), ("15%", 15), ("(15)", -15), ("15-", -15),
     ("\N{MINUS SIGN}15", -15), ("2024-101", math.nan), ("1 2", math.nan), ("3 days", math.nan), ("-", math.nan)],
)  # fmt: skip
def test_numbers_with_ornaments(path, text, number):
    assert number_in(path, text) == pytest.approx(number, nan_ok=True)


def test_quotes_mean_the_same_at_every_place_in_a_block(path):
    row = ['"a"', '"b,\n"', '""', '5"', '"c""d"', '"e"']
    for shift in range(130):
        (cells,) = pieces_of(table_of(path, "".join(f"{'k' * shift}k,{cell},{cell}\n" * 9 for cell in row), 3))
        assert [cells.cell(9 * n + 8, 2) for n in range(6)] == ["a", "b,\n", "", '5"', 'c"d', "e"]
        assert cells.count == 54
