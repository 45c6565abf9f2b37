import gzip
import random
from collections import Counter

import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

from shmps import InputError
from shmps.data import DataSettings, open_dataset, reopen_dataset
from shmps.data.files import Source
from shmps.data.lines.lines import Lines
from shmps.data.lines.table import LineTable
from shmps.data.skipped import Skipped

SAMPLES = {
    "libsvm": "# made up\n+1 qid:3 1:0.5 7:1 # a comment\n-1 cost:2 2:1 7:-3e2\n-1\n+1 1:2\n",
    "libffm": "1 0:1:0.5 1:7:1\n0 0:2:1 2:7:-3e2\n0 1:1:1\n1 0:1:2\n",
    "vw": "1 2 'first |a x y:0.5 |b:2 z\n-1 second| x colour:red\nthird|a x\n-1 |a x\n1 |b :3 z\n",
}


def mix(code):
    code = code * 0x9E3779B97F4A7C15 % 2**64
    code = (code ^ code >> 32) * 0xD6E8FEB86659FD93 % 2**64
    return code ^ code >> 32


def hashed(name, code=0):
    spelled = name.encode()
    for at in range(0, len(spelled), 8):
        code = mix(code) ^ int.from_bytes(spelled[at : at + 8], "little")
    return code


def feature_id(code, field=0):
    """As the manual defines it."""
    return mix(code ^ mix(field ^ 0x6C696E6573A5C3E1))


def parse(path, format):
    """Each labelled row, before any scaling."""
    table, lines, rows = LineTable.divide(Source.find(str(path)).as_text(), 300), Lines(format, {}, 0), []
    for piece in range(table.pieces):
        lines.load(table, piece, 1, Skipped(), may_skip=False, labels=True)
        pairs, ends = list(zip(lines.keys.tolist(), lines.values.tolist(), strict=True)), [0, *lines.ends.tolist()]
        rows += [(lines.labels[n], lines.weights[n], pairs[ends[n] : ends[n + 1]]) for n in range(len(lines.ends))]
    return rows


def read(data):
    rows = []
    for batch in data.batches():
        values = batch.values if len(batch.values) else np.ones(len(batch.index))
        pairs = list(zip(batch.ids[batch.index].tolist(), values.tolist(), strict=True))
        labels = batch.labels.tolist() or [None] * batch.rows
        rows += [(labels[n], pairs[batch.offsets[n] : batch.offsets[n + 1]]) for n in range(batch.rows)]
    return rows


def read_file(path, **settings):
    with open_dataset(path, DataSettings(**settings)) as data:
        return data.schema, read(data)


def make_row(chance, format):
    """A line's words, and what they mean."""

    def number():
        return chance.choice(["1", "1", "0", "-2.5", "+.25", "3e4", "1E-3", "7.", str(chance.randrange(10**6))])

    def name():
        return "".join(chance.choices("abcé_=#'19", k=chance.choice([1, 3, 7, 8, 9, 16, 17, 70])))

    label, weight, pairs = number(), "1", []
    words = [label]
    if format != "vw":
        words += ["qid:5"] * (chance.random() < 0.2)
        for index in sorted({chance.randrange(10 ** chance.randint(1, 9)) for _ in range(chance.randrange(30))}):
            field, value = chance.randrange(50) * (format == "libffm"), number()
            words.append(f"{field}:" * (format == "libffm") + f"{index}:{value}")
            pairs.append((feature_id(index, field), float(value)))
        words += ["#", "1:2", "x|y"] * (chance.random() < 0.2)
    else:
        if chance.random() < 0.3:
            words.append(weight := chance.choice(["0", "2.5"]))
        words += [f"'{name()}:1"] * (chance.random() < 0.3)
        for _ in range(chance.randint(1, 3)):
            space, scale = chance.choice(["", name()]), chance.choice(["", "", ":0.5"])
            words.append(f"|{space}{scale}")
            for _ in range(chance.randrange(8)):
                feature, value = name(), chance.choice(["", number()])
                words.append(feature + f":{value}" * bool(value))
                pairs.append((feature_id(hashed(feature), hashed(space)), float(value or 1) * (0.5 if scale else 1)))
    return words, (float(label), float(weight), [pair for pair in pairs if pair[1]])


@pytest.mark.parametrize("format", SAMPLES)
@pytest.mark.parametrize("seed", range(4))
def test_random_files_mean_what_they_were_made_from(write, format, seed):
    chance = random.Random(seed)
    lines, expected = zip(*(make_row(chance, format) for _ in range(200)), strict=True)
    newline = ["\n", "\r\n", "\n", "\r"][seed]
    spaced = ["".join(word + chance.choice([" ", " ", "\t", "  "]) for word in words) for words in lines]
    text = "".join(chance.choice([line, line.strip()]) + newline * chance.choice([1, 1, 2]) for line in spaced)
    path = write("\ufeff" * (seed == 1) + (text.rstrip() if seed == 2 else text), "rows")
    assert parse(path, format) == list(expected)
    assert read_file(path)[0].lines.format == format
    if format == "libsvm" and seed in (0, 2):
        matrix, labels = load_svmlight_file(str(path), zero_based=True)
        matrix.eliminate_zeros()
        theirs = [list(zip(map(feature_id, row.indices.tolist()), row.data, strict=True)) for row in matrix]
        assert list(zip(labels, [1] * 200, theirs, strict=True)) == parse(path, format)


def test_the_rarer_forms(write):
    text = "1 2 0 tag| a:red a:nan b: |n :3 :4\n# a comment\nunlabelled| a\n? | a\n1|tagged\n-1 |\n"
    red, space = hashed("red", mix(hashed("a")) ^ 0xFF << 56), hashed("n")
    nameless = [(feature_id(0xFF << 56 | place, space), place + 3) for place in (0, 1)]
    assert parse(write(text), "vw") == [(1, 2, [(feature_id(red), 1), *nameless]), (-1, 1, [])]
    pairs = [(feature_id(7), 1), (feature_id(2**64 - 1), 2), (feature_id(3), 4)]
    assert parse(write(f"1 cost:0.5 007:1 {2**64 - 1}:2 5:nan 3:4#c\n2:1\n"), "libsvm") == [(1, 0.5, pairs)]


@pytest.mark.parametrize("format", SAMPLES)
def test_a_format_is_recognised_however_the_file_is_saved(write, format):
    text = SAMPLES[format]
    schema, expected = read_file(write(text, "rows.txt"))
    assert schema.lines.format == format
    assert [label for label, _ in expected] == [1, 0, 0, 1]
    assert read_file(write(gzip.compress(text.encode()), f"rows.{format}.gz"))[1] == expected
    assert read_file(write(text, "rows.csv"), format=format)[1] == expected


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("y|city\n1|New York\n0|San Jose\n", {}),
        ("y | city\n1 | New York\n0 | San Jose\n", {}),
        ("1 | New York\n0 | San Jose\n", {"no_header": True, "label": "0"}),
        ("y\ttime\n1\t10:30\n0\t11:45\n", {}),
        ("1\t10:30:15\n0\t11:45:00\n", {"no_header": True, "label": "0"}),
        ("time,y\n10:30 am,1\n11:45 am,0\n", {}),
    ],
)
def test_tables_stay_tables(write, text, settings):
    assert read_file(write(text, "rows.txt"), **settings)[0].lines is None


@pytest.mark.parametrize(
    ("format", "line", "message"),
    [
        ("libsvm", "python 1:1", "the label 'python' is not a number"),
        ("libsvm", "1,0 1:1", "the label '1,0' has a comma"),
        ("libsvm", "1 1:1 5", "expected index:value, found '5'"),
        ("libsvm", "1 1:1 5:", "expected index:value, found '5:'"),
        ("libsvm", "1 -1:1", "expected index:value"),
        ("libsvm", "1 1:inf", "expected a number"),
        ("libsvm", "1 1:2,5", "point for its decimals"),
        ("libffm", "1 0:1:1 2:1", "expected field:index:value, found '2:1'"),
        ("libffm", "1 a:1:1", "expected field:index:value"),
        ("vw", "1 -2 | a", "the weight '-2'"),
        ("vw", "1 1 0.3 | a", "only a label, a weight and a tag"),
        ("vw", "1 |a:big x", "expected a number"),
        ("vw", "1", r"expected a \|"),
    ],
)
def test_a_malformed_line_is_named_or_skipped(write, format, line, message):
    good = SAMPLES[format] * 50
    path = write(f"{good}{line}\n{good}", f"rows.{format}")
    with pytest.raises(InputError, match=rf"rows.{format}, line {good.count(chr(10)) + 1}: .*{message}"):
        read_file(path)
    schema, rows = read_file(path, skip_bad_rows=True)
    assert len(rows) == 400
    with reopen_dataset(path, schema, labels=False) as data:
        assert len(read(data)) == 401 + 100 * (format == "vw")


def test_a_stranger_among_the_labels_is_named(write):
    schema, _ = read_file(write(SAMPLES["libffm"], "rows.ffm"))
    with pytest.raises(InputError, match="line 2: the label '7'"), reopen_dataset(write("1\n7 0:1:1"), schema) as data:
        read(data)


def test_a_line_past_the_limit_is_refused(write):
    with pytest.raises(InputError, match="line 3: the row is longer than 4 MiB"):
        read_file(write("1 1:1\n0 2:1\n1" + " 1:1" * 1_100_000 + "\n0 2:1\n", "rows.svm"))


def test_namespaces_are_fields_and_can_be_ignored(write):
    with open_dataset(write("1 2 |b x |a y z | w\n0 |a y\n" * 9, "rows.vw"), DataSettings(ignore=("b",))) as data:
        assert [column.name for column in data.schema.columns] == ["a", "features"]
        assert Counter(field for batch in data.batches() for field in batch.fields.tolist()) == {0: 27, 1: 9}
        assert sum(batch.weights.sum() for batch in data.batches()) == 27


def test_values_of_any_size_are_brought_near_one(write):
    chance = np.random.default_rng(0)
    columns = chance.normal([0, 0, 1.7e9], [1e-30, 1e12, 100], (500, 3)).tolist()
    text = "".join(f"{n % 2} 1:{a} 2:{b} 3:{c} {n + 9}:1\n" for n, (a, b, c) in enumerate(columns))
    values = np.array([[value for _, value in pairs] for _, pairs in read_file(write(text, "rows"))[1]])
    np.testing.assert_allclose(values.std(axis=0), [1, 1, 1, 0], atol=0.02)
    np.testing.assert_allclose(values.mean(axis=0), [0, 0, 0, 1], atol=0.15)


@pytest.mark.parametrize("format", [*SAMPLES, "csv"])
def test_mutated_files_are_read_or_refused(write, format):
    clean = SAMPLES.get(format, 'y,a,b\n1,"x, ""y""\nz",2.5\n0,w,\n1,w,7\n0,,1e3\n').encode() * 3
    insertions = [bytes([byte]) for byte in b"\0\xff\n\r\t :|#',\"-.e019"] + [b"9" * 70, b"1e308", b"nan", b"\n" * 70]
    chance, outcomes = random.Random(0), Counter()
    for _ in range(150):
        text = bytearray(clean[: len(clean) // 3] if format == "csv" else clean)
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(text))
            text[at : at + chance.randrange(3)] = chance.choice(insertions)
        try:
            _, rows = read_file(write(bytes(text), f"rows.{format}"), skip_bad_rows=chance.random() < 0.5)
            assert np.isfinite([value for _, pairs in rows for _, value in pairs]).all()
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 10
