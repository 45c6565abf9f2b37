import gzip
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmps.data import DataSettings, Schema, open_dataset, reopen_dataset
from shmps.errors import InputError, RunFolderError

HEADER = ["city", "price", "count", "flag", "y"]
ROWS = [
    [f"town {n % 7}", f"{n * 37 % 101}.25", str(n % 13 * 200) if n % 5 else "", ["true", "false"][n % 2], label]
    for n, label in enumerate(["yes", "no", "no"] * 60)
]


def text(rows=ROWS, header=HEADER, separator=",", ending="\n", cell=str):
    return "".join(separator.join(map(cell, row)) + ending for row in [header, *rows] if row)


def column(number, change):
    return [[change(cell) if at == number else cell for at, cell in enumerate(row)] for row in ROWS]


SAVED = {
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text(cell=lambda cell: f'"{cell}"').replace(".", ","),
    "thousands": text(column(2, lambda cell: cell and f'"{int(cell):,}"')),
    "thousands with points": text(column(2, lambda cell: cell and f"{int(cell):_}"), separator=";").translate(
        str.maketrans("._", ",.")
    ),
    "byte-order mark": "\ufeff" + text(),
    "crlf": text(ending="\r\n"),
    "cr": text(ending="\r"),
    "no last line break": text().rstrip(),
    "blank rows": "\n" + text(ending="\n\n,,,,\n"),
    "title": "Sales, by town\nExported today\n\n" + text(),
    "padded title": "Sales,,,,\n,,,,\n" + text(),
    "spaces": text(separator=", ", cell=lambda cell: f'"{cell}"'),
    "trailing separator": text(ending=",\n"),
    "upper-case header": text(header=[name.upper() for name in HEADER]),
    "label spellings": text(column(4, lambda cell: cell.upper() + ".")),
    "other booleans": text(column(3, str.title)),
    "floats for integers": text(column(2, lambda cell: cell and cell + ".0")),
    "words for missing": text(column(2, lambda cell: cell or "NA")),
    "column order": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "gzip": gzip.compress(text().encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them(way, write, features):
    clean = open_dataset(write(text(), "clean.csv"), DataSettings())
    with (
        open_dataset(write(SAVED[way]), DataSettings()) as trained,
        reopen_dataset(write(SAVED[way]), clean.schema) as read,
    ):
        assert features(trained) == features(read) == features(clean)
    assert len(features(clean)) == len(ROWS)


@pytest.mark.parametrize("categorical", [(), ("price", "count")])
@pytest.mark.parametrize("gzipped", [False, True])
def test_parquet_means_the_same(write, features, tmp_path, categorical, gzipped):
    city, price, count, flag, label = zip(*ROWS, strict=True)
    columns = {
        "y": label,
        "city": pa.array(city).dictionary_encode(),
        "price": pa.array(map(float, price), pa.float32()),
        "count": [float(cell) if cell else None for cell in count],
        "flag": [cell == "true" for cell in flag],
    }
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table(columns), path, row_group_size=50)
    if gzipped:
        path = write(gzip.compress(path.read_bytes()), "data.parquet.gz")
    settings = DataSettings(categorical=categorical)
    with open_dataset(path, settings) as parquet:
        assert features(parquet) == features(open_dataset(write(text()), settings))


def test_parquet_bytes_are_categories_and_vectors_are_said_to_be_ignored(features, tmp_path):
    ids = [b"\xff,\n\xfe", b'\xfd"\0\xfc', b"\xff,\n\xfe"]
    table = pa.table({"id": pa.array(ids, pa.binary(4)), "tags": [[1.5], [], [2.5]], "y": [0, 1, 0]})
    pq.write_table(table, tmp_path / "data.parquet")
    with open_dataset(tmp_path / "data.parquet", DataSettings()) as dataset:
        first, second, third = (row for _, row in features(dataset))
    assert first == third != second
    assert dataset.schema.ignored == ("tags",)


def test_a_folder_or_pattern_is_its_files_in_order(write, features, tmp_path):
    whole = features(open_dataset(write(text(), ".whole"), DataSettings()))
    write(text(ROWS[:100]), "part-0.csv")
    write(gzip.compress(text([row[::-1] for row in ROWS[100:]], HEADER[::-1], "\t").encode()), "part-1.gz")
    write(text([]), "part-2.csv")
    write("", "_SUCCESS")
    for files in tmp_path, tmp_path / "part-*":
        with open_dataset(files, DataSettings()) as dataset:
            assert features(dataset) == whole


def test_another_process_reads_a_pickled_dataset(write):
    code = "import pickle, sys; print(sum(batch.rows for batch in pickle.load(sys.stdin.buffer).batches()))"
    with open_dataset(write(SAVED["gzip"]), DataSettings()) as dataset:
        output = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(dataset))
    assert int(output) == len(ROWS)


def test_prediction_needs_no_label_and_keeps_rows_of_missing_values(write, features):
    trained = open_dataset(write(text()), DataSettings())
    unlabelled = write(text([row[:-1] for row in ROWS], HEADER[:-1]) + ",,,\n", "new.csv")
    found = features(reopen_dataset(unlabelled, trained.schema, labels=False))
    assert [row for _, row in found[:-1]] == [row for _, row in features(trained)]
    with pytest.raises(InputError, match="has no column 'flag'"):
        reopen_dataset(write(text([row[:3] for row in ROWS], HEADER[:3])), trained.schema, labels=False)


def test_without_a_header(write, features):
    trained = open_dataset(write(text([row[::-1] for row in ROWS], None)), DataSettings(label="0", no_header=True))
    titled = write("|1x3 test\n" + text([row[::-1] for row in ROWS], None, ", "), "titled")
    assert features(reopen_dataset(titled, trained.schema)) == features(trained)
    unlabelled = write(text([row[-2::-1] for row in ROWS], None), "new")
    expected = [(None, row) for _, row in features(trained)]
    assert features(reopen_dataset(unlabelled, trained.schema, labels=False)) == expected


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "data.csv is empty"),
        ("a,y\n", {}, "has no rows"),
        ("a,y\n1,0\n", {"label": "click"}, "has no column 'click'; its columns are 'a', 'y'"),
        ("a,b\n1,0\n", {}, "set label"),
        ("a,b\n1,n\n2,y\n3,n\n", {}, "set label"),
        ("0,u,7\n1,v,8\n0,w,9\n", {"label": "0"}, "set no_header"),
        ("a,y\n1,0\n2,1\n", {"ignore": ("b",)}, "has no column 'b'"),
        ("a,y\n1,0\n2,0.0\n", {}, "only one value"),
        ('a,y\n"1\n2",0\n\n3\n4,1\n', {}, "data.csv, line 5: expected 2 cells, found 1"),
        ("a,y\n1,0\n2,1,3\n4,1\n", {}, "line 3: expected 2 cells, found 3"),
        ('a,y\n1,0\n"2,1\n3,0\n', {}, "line 3: a quote opens"),
        ('a,y\n1,0\n"2,1\n"3,0\n4,1\n', {}, "line 3: a quote opens"),
        ("a,y\n1,0\n2,\n3,1\n", {}, "line 3: the label 'y' is missing"),
        ("a,y\n1,0\n2,1\n3,oops\n", {}, "line 4: the label 'oops' is a third class"),
        ("a,y\n1,0.5\n2,1\n3,7\n4,oops\n", {}, "line 5: the label 'oops' is not a number"),
        ("a,y\n1,cat\n2,dog\n", {"positive": "cow"}, "positive is 'cow', but"),
        ("a\ty\n1,234\t0\n5\t1\n", {}, "1,234 may mark decimals or thousands"),
        ("a,y\n1,0\n".encode("utf-16"), {}, "not UTF-8"),
        (SAVED["gzip"][:-30], {}, "damaged gzip"),
        ("a,y\n1,0\n", {"format": "parquet"}, "cannot be read as Parquet"),
        pytest.param("a,y\n" + "1,0\n" * 9 + "x" * (5 << 20) + ",1\n", {}, "line 11: the row is longer", id="long"),
        pytest.param("y" + ",a" * 50_000 + "\n", {}, "the limit is 50,000", id="wide"),
    ],
)
def test_bad_input_is_named(write, content, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        list(open_dataset(write(content), DataSettings(**settings)).batches())
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named():
    with pytest.raises(InputError, match=r"cannot read nowhere\.csv: No such file"):
        open_dataset("nowhere.csv", DataSettings())


@pytest.mark.parametrize("caching", ["off", "use"])
@pytest.mark.parametrize(
    "cell",
    ["1000", '"' + "first, second\nthird\n" * 3000 + '"', '"' + "pasted,7\n" * 9000 + '"'],
    ids=["no quotes", "prose", "lines like rows"],
)
def test_a_large_file_keeps_every_row_wherever_it_is_divided(write, cell, caching):
    lines = [f"{'x' * 60},{number}\n" for number in range(140_000)]
    lines[1000] = f"{cell},1000\n"
    dataset = open_dataset(write("a,y\n" + "".join(lines)), DataSettings(), caching=caching)
    labels = np.concatenate(list(dataset.map(lambda batch: batch.labels.copy(), threads=3)))
    assert np.array_equal(labels, np.arange(140_000))


def test_a_word_after_a_million_integers_is_a_value_of_its_own(write):
    rows = "".join(f"{number},{number % 2}\n" for number in range(1000)) * 1000
    dataset = open_dataset(
        write(f"a,y\n{rows}unknown,1\n,0\nunknown,0\n{rows[:100_000].rpartition(',')[0]},1\n"), DataSettings()
    )
    assert dataset.schema.columns[0].kind == "bins"
    width = dataset.schema.width
    ids = np.concatenate(list(dataset.map(lambda batch: batch.ids[batch.index[::width]])))
    word, missing, again = ids[1_000_000:1_000_003]
    assert word == again != missing
    assert word not in ids[:1_000_000]


@pytest.mark.parametrize("settings", [{}, {"categorical": ("a",)}, {"cross": ("a:b",)}])
def test_260_in_one_file_is_260_point_0_in_the_next(write, features, settings):
    first, second = (write(f"a,b,y\n260{end},u,1\n7{end},v,0\n", f"day{end}.csv") for end in ("", ".0"))
    rows = features(open_dataset([first, second], DataSettings(**settings)))
    assert rows[:2] == rows[2:]
    assert rows[0][1] != rows[1][1]


def test_rows_and_headers_up_to_the_limits_are_read(write, features):
    long = open_dataset(write("a,y\n" + "u,0\n" * 9 + "x" * ((4 << 20) - 3) + ",1\n"), DataSettings())
    assert len(features(long)) == 10
    header = "y" + "".join(f",c{number}" for number in range(49_999))
    wide = open_dataset(write(f"{header}\n0{',u' * 49_999}\n1{',v' * 49_999}\n"), DataSettings())
    assert [len(row) for _, row in features(wide)] == [49_999] * 2


def test_an_endless_row_in_a_large_file_is_refused(write):
    with pytest.raises(InputError, match="line 600002: the row is longer than 4 MiB"):
        list(open_dataset(write("a,y\n" + "u,0\nv,1\n" * 300_000 + "x" * (9 << 20)), DataSettings()).batches())


@pytest.mark.parametrize("way", ["crlf", "gzip"])
def test_a_named_pipe_is_read_like_a_file(write, features, tmp_path, way):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=write, args=(SAVED[way], "pipe"), daemon=True)
    writer.start()
    with open_dataset(tmp_path / "pipe", DataSettings(), caching="use") as piped:
        assert features(piped) == features(open_dataset(write(text()), DataSettings()))


def test_a_dash_is_standard_input():
    code = "from shmps.data import *; list(open_dataset('-', DataSettings()).batches())"
    done = subprocess.run([sys.executable, "-c", code], input=text() + "1,2\n", capture_output=True, text=True)
    assert "standard input, line 182: expected 5 cells, found 2" in done.stderr


def test_a_schema_survives_json_and_a_newer_one_is_refused(write):
    schema = open_dataset(write(text()), DataSettings(ignore=("City",))).schema
    assert Schema.from_json(schema.to_json()) == schema
    with pytest.raises(RunFolderError, match="version 2"):
        Schema.from_json(schema.to_json() | {"version": 2})


def test_settings_load_without_numpy():
    code = "import sys; from shmps.data import DataSettings; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_short_file_groups_digits_as_the_training_file_did(write, features):
    trained = open_dataset(write("a;y\nu;1.018\nv;520\nw;871\nx;133\n"), DataSettings())
    assert [label for label, _ in features(trained)] == [1018, 520, 871, 133]
    assert features(reopen_dataset(write("a;y\nu;1.018\n", "short"), trained.schema))[0][0] == 1018


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("skip", [False, True])
def test_damaged_files_are_read_or_refused_in_one_line(write, skip):
    rng = np.random.default_rng(0)
    splices = [b'"', b",", b"\n", b"\r", b"\0", b"\xff", b" ", b"1e299", b"-1e299", b"1e-320", b"9" * 400, b"(", b""]
    outcomes = set()
    for _ in range(250):
        content = bytearray(text(ROWS[: rng.integers(1, 30)]).encode())
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(content))
            content[at : at + rng.integers(6)] = splices[rng.integers(len(splices))]
        try:
            lists = ("city",) * rng.integers(2)
            settings = DataSettings(label=["y", "price"][rng.integers(2)], skip_bad_rows=skip, multi_valued=lists)
            dataset = open_dataset(write(bytes(content)), settings)
            assert all(np.isfinite([*batch.values, *batch.labels]).all() for batch in dataset.batches())
            assert Schema.from_json(dataset.schema.to_json()) == dataset.schema
            outcomes.add("read")
        except InputError as error:
            assert "\n" not in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
