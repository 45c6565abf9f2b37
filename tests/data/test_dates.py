from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmps.data import DataSettings, open_dataset, reopen_dataset
from shmps.data.dates import read_dates
from shmps.errors import InputError

MOMENTS = [datetime(2023, 11, 20) + timedelta(hours=17 * n, minutes=7 * n) for n in range(150)]
DAYS = ["%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%-m/%-d/%y", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%y", "%B %-d, %Y"]
DAYS += ["%-d %B %Y", "%A, %d %b %Y", "%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00:00.000Z", "%d%b%Y", "%Y-%b-%d"]
TIMES = ["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%-m/%-d/%Y %-I:%M %p", "%a, %d %b %Y %H:%M:%S GMT", "%c"]
TIMES += ["%Y%m%dT%H%M%S", "%b %-d, %Y, %I:%M:%S%p", "%Y-%m-%d %H:%M:%S.%f+00:00", "%Y-%m-%d %H:%M:%S UTC"]


def text(spelling, moments=MOMENTS):
    return "when,y\n" + "".join(f'"{moment:{spelling}}",{n % 2}\n' for n, moment in enumerate(moments))


def parse(cell):
    seconds = np.empty((2, 1))
    bounds = np.array([0, len(cell.encode()) + 1], np.uint32)
    read_dates(np.frombuffer(bytearray(cell.encode() + b"\n"), np.uint8), bounds, bounds[:1], 0, seconds)
    return seconds[:, 0].tolist()


@pytest.mark.parametrize("spelling", DAYS + TIMES)
def test_any_spelling_is_the_same_date(write, features, spelling):
    clean = open_dataset(write(text("%Y-%m-%d" if spelling in DAYS else "%Y-%m-%d %H:%M"), "iso"), DataSettings())
    assert [column.kind for column in clean.schema.columns[1:]] == ["day", "weekday", "month"] + ["hour"] * (
        spelling in TIMES
    )
    path = write(text(spelling))
    assert (
        features(open_dataset(path, DataSettings())) == features(clean) == features(reopen_dataset(path, clean.schema))
    )


@pytest.mark.parametrize(
    "kind", [pa.date32(), pa.timestamp("ns"), pa.timestamp("ms", "UTC"), pa.timestamp("s", "+05:30")]
)
def test_parquet_dates_are_the_same(write, features, tmp_path, kind):
    days = kind == pa.date32()
    when = pa.array([moment.date() if days else moment for moment in MOMENTS], kind)
    pq.write_table(pa.table({"when": when, "y": [0, 1] * 75}), tmp_path / "data.parquet")
    with open_dataset(tmp_path / "data.parquet", DataSettings()) as parquet:
        assert features(parquet) == features(open_dataset(write(text("%F" if days else "%F %T")), DataSettings()))


def test_seconds_equal_pythons():
    rng = np.random.default_rng(0)
    for seconds, zone in zip(rng.integers(-3e9, 8e9, 3000).tolist(), rng.integers(-48, 56, 3000).tolist(), strict=True):
        moment = datetime.fromtimestamp(seconds, UTC).astimezone(timezone(timedelta(minutes=15 * zone)))
        assert parse(moment.isoformat()) == parse(f"{moment:%d %b %Y %I:%M:%S %p %z}") == [seconds] * 2


@pytest.mark.parametrize(
    "cell",
    [
        "",
        "2023-02-29",
        "13/13/2024",
        "1.2.10",
        "10.0.0.1",
        "555-123-4567",
        "12:30",
        "May",
        "2024-01-01 25:00",
        "1,234.5",
        "0000-00-00",
        "2024-01-02 x",
    ],
)
def test_other_text_is_no_date(cell):
    assert np.isnan(parse(cell)).all()


def test_parts_group_rows_as_the_calendar_does(write):
    dataset = open_dataset(write(text("%F %T")), DataSettings())
    ids = np.concatenate([batch.ids[batch.index] for batch in dataset.batches()]).reshape(len(MOMENTS), -1)
    for field, spelling in enumerate(["%F", "%a", "%m", "%H"], 1):
        parts = [f"{moment:{spelling}}" for moment in MOMENTS]
        assert len(set(parts)) == len(set(ids[:, field])) == len(set(zip(parts, ids[:, field], strict=True)))


def test_an_unclear_order_is_refused_until_something_decides_it(write, features):
    early = [date(2024, month, day) for month in (1, 2, 3) for day in range(1, 13)]
    unclear, clean = write(text("%d/%m/%Y", early)), open_dataset(write(text("%F", early), "iso"), DataSettings())
    for attempt in lambda: open_dataset(unclear, DataSettings()), lambda: reopen_dataset(unclear, clean.schema):
        with pytest.raises(InputError, match=r"line 3: the date '02/01/2024' may .* date_order"):
            attempt()
    assert features(open_dataset(unclear, DataSettings(date_order="dmy"))) == features(clean)
    both = open_dataset([unclear, write(text("%d/%m/%Y"), "clear")], DataSettings())
    assert features(both)[: len(early)] == features(reopen_dataset(unclear, both.schema))
    assert features(both)[: len(early)] == features(reopen_dataset(write(text("%F", early), "iso"), both.schema))


def test_one_date_deep_in_a_file_decides(write):
    rows = "01/02/2024,0\n03/02/2024,1\n" * 100_000
    assert open_dataset(write(f"when,y\n{rows}02/13/2024,0\n{rows}"), DataSettings()).schema.date_order == "mdy"


def test_a_date_against_the_order_is_named(write):
    with pytest.raises(InputError, match="line 152: the date '01/31/2024' does not have the day first"):
        list(open_dataset(write(text("%d/%m/%Y") + "01/31/2024,1\n"), DataSettings()).batches())


def test_words_are_values_but_a_whole_file_of_unread_dates_is_refused(write, features):
    trained = open_dataset(write(text("%F") + "never,1\n,1\nnever,1\n"), DataSettings())
    never, missing, again = features(trained)[-3:]
    assert never == again != missing
    with pytest.raises(InputError, match="line 2: 'when' holds dates, but '2023 day 324' is none"):
        reopen_dataset(write(text("%Y day %j")), trained.schema)
