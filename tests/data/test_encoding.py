import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn.linear_model import Ridge
from xxhash import xxh64_intdigest

from shmps.data import DataSettings, Schema, open_dataset, reopen_dataset

SAVED_SCHEMA = {
    "version": 1,
    "label": {"name": "y", "task": "regression", "mean": 0.0, "scale": 1.0},
    "columns": [
        {"name": "Word", "kind": "category"},
        {"name": "count", "kind": "bins", "knots": [0.5, 10.0, 99.5], "codes": True},
        {"name": "size", "kind": "curve", "knots": [0.0, 4.0, 8.0]},
    ],
    "ignored": [],
    "settings": {},
}


def mix(code):
    code = code * 0x9E3779B97F4A7C15 % 2**64
    code = (code ^ code >> 32) * 0xD6E8FEB86659FD93 % 2**64
    return code ^ code >> 32


def text_code(text):
    code = 0
    for start in range(0, len(text.encode()), 8):
        code = mix(code) ^ int.from_bytes(text.encode()[start : start + 8], "little")
    return code


def number_code(number):
    return mix(int(np.float64(number).view(np.uint64))) | 0xFE << 56


def knot_code(number):
    return 0xFF << 56 | number


def identify(column, code):
    return mix(code ^ xxh64_intdigest(column.encode()))


@pytest.mark.parametrize(
    ("word", "code"),
    [
        *[(word, text_code(word)) for word in ("a", "007", "1e5", "0a1b2c3d", "a longer word, é", "9" * 25, "-5")],
        *[(word, 0) for word in ("", " ", "NA", "n/a", "NaN", "NULL", "\\N")],
        *[(word, text_code("260")) for word in ("260", " 260 ", "260.0", "260,00", "2.6e+2", '"260"')],
        *[(word, text_code('a"b')) for word in ('a"b', '"a""b"')],
        *[(word, number_code(1.5)) for word in ("1.5", "1,50")],
        ("TRUE", text_code("true")),
        ("9" * 25 + ".0", text_code("9" * 25)),
    ],
)
def test_version_1_categories_never_change(write, features, word, code):
    ((_, row),) = features(reopen_dataset(write(f"word;count;size;y\n{word};1;1;1"), Schema.from_json(SAVED_SCHEMA)))
    assert (identify("word", code), 1) in row


@pytest.mark.parametrize(
    ("count", "bin_code", "size", "shares"),
    [
        ("0", knot_code(0), "1", [(knot_code(0), 0.75), (knot_code(1), 0.25)]),
        ("10", knot_code(2), "6.0", [(knot_code(1), 0.5), (knot_code(2), 0.5)]),
        ("1e3", knot_code(3), "16", [(knot_code(0), -1), (knot_code(2), 2)]),
        ("many", text_code("many"), "", [(0, 1), (0, 0)]),
    ],
)
def test_version_1_numbers_never_change(write, features, count, bin_code, size, shares):
    ((_, row),) = features(
        reopen_dataset(write(f"word,count,size,y\n,{count},{size},1"), Schema.from_json(SAVED_SCHEMA))
    )
    own = identify("count", bin_code) if count == "many" else number_code(float(count))
    expected = [(identify("word", 0), 1), (identify("count", bin_code), 1), (identify("count", own ^ 2**64 - 1), 1)]
    assert row == sorted(expected + [(identify("size", code), share) for code, share in shares])


def as_text(**columns):
    rows = zip(*columns.values(), strict=True)
    return ",".join(columns) + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("rows", [5_000, 250_000])
def test_codes_are_told_from_quantities(write, rows):
    rng = np.random.default_rng(0)
    shop, visits = rng.integers(0, 200, rows), rng.lognormal(3, 1.5, rows).astype(int)
    y = rng.logistic(size=rows) < rng.normal(size=200)[shop] + np.log1p(visits) - 3
    long_ids = [10**22 + int(number) for number in shop]
    text = as_text(shop=shop, visits=visits, account=long_ids, amount=rng.normal(size=rows).round(6), y=y)
    columns = open_dataset(write(text), DataSettings(ignore=("account",))).schema.columns
    assert [column.codes for column in columns] == [True, False, False]
    assert {column.kind for column in columns} == {"curve" if rows < 100_000 else "bins"}
    assert open_dataset(write(text), DataSettings()).schema.columns[2].kind == "category"


def test_a_file_sorted_by_a_code_still_shows_it(write):
    shop = np.arange(200_000) // 2000
    text = as_text(shop=shop, y=np.random.default_rng(0).integers(0, 2, len(shop)))
    assert open_dataset(write(text), DataSettings()).schema.columns[0].codes


def test_a_linear_relation_is_exact_also_beyond_the_training_range(write, features):
    def draw(name, rows, low, high):
        a, b = np.random.default_rng(rows).uniform(low, high, (2, rows))
        return write(as_text(a=a, b=b.round(), y=3 * a - 2 * b.round() + 5), name)

    train = open_dataset(draw("train", 1000, 0, 100), DataSettings())
    rows = features(train) + features(reopen_dataset(draw("test", 100, -100, 200), train.schema))
    ids = np.unique(np.array([[key for key, _ in row] for _, row in rows], np.uint64), return_inverse=True)[1]
    values = [value for _, row in rows for _, value in row]
    x, y = csr_matrix((values, ids.ravel(), np.arange(0, ids.size + 1, ids.shape[1]))).toarray(), [y for y, _ in rows]
    assert Ridge(1e-6).fit(x[:1000], y[:1000]).predict(x[1000:]) == pytest.approx(y[1000:], abs=0.01)


@pytest.mark.parametrize(
    ("negative", "positive", "choice"),
    [("0", "1", None), ("-1", "+1", None), ("No", "Yes", None), ("FALSE", "TRUE", None), ("1", "2", None),
     ("rare", "common", "Common"), ("1", "0", "0")],
)  # fmt: skip
def test_the_positive_label(write, features, negative, positive, choice):
    dataset = open_dataset(write(f"a,y\nu,{positive}\nv,{negative}\nw,{positive}\n"), DataSettings(positive=choice))
    assert [label for label, _ in features(dataset)] == [1, 0, 1]
    assert f"positive is {positive!r}" in dataset.schema.describe()[0]


def test_a_class_that_the_sample_misses_is_found(write):
    labels = ["ok"] * 300_000
    labels[2500] = "fraud"
    dataset = open_dataset(write(as_text(a="u" * len(labels), y=labels)), DataSettings())
    assert dataset.schema.label.classes == ("ok", "fraud")
    assert dataset.schema.label.mean < 1e-5  # so the sample held none
    assert sum(dataset.map(lambda batch: batch.labels.sum())) == 1


@pytest.mark.parametrize("spelling", ["{}e-31", "{}e+40", "${}", "-{}.5"])
def test_labels_that_are_numbers_mean_regression(write, spelling):
    text = as_text(a="uvw", y=[spelling.format(number) for number in (1, 2, 3)])
    label = open_dataset(write(text), DataSettings()).schema.label
    assert label.task == "regression"
    assert label.mean == pytest.approx(float(spelling.format(2).strip("$")), rel=1e-9, abs=0)
