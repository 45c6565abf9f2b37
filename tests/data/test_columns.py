"""Classes, weights, crosses, lists, scaled numbers and skipped rows."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shmps.data import DataSettings, Feed, Schema, feed, open_dataset, reopen_dataset
from shmps.errors import InputError

GENRES = ["war", "comedy", "science fiction", "drama", "7"]
LISTS = [[genre for bit, genre in enumerate(GENRES) if number >> bit & 1] for number in range(32)] * 3


def joined(batches, name):
    return np.concatenate([getattr(batch, name).copy() for batch in batches])


def test_three_words_are_classes(write):
    dataset = open_dataset(write("a,y\n1,dog\n2,Cat\n3,emu\n4,DOG\n"), DataSettings())
    assert (dataset.schema.label.task, dataset.schema.label.classes) == ("multiclass", ("Cat", "dog", "emu"))
    assert joined(dataset.batches(), "labels").tolist() == [1, 0, 2, 1]
    with pytest.raises(InputError, match="line 2: the label 'yak' is none of the 3 classes"):
        list(reopen_dataset(write("a,y\n1,yak\n"), dataset.schema).batches())


def test_numbers_are_classes_on_request(write):
    path = write("a,y\n" + "".join(f"u,{number}.0\n" for number in range(300)))
    dataset = open_dataset(path, DataSettings(task="multiclass"))
    assert dataset.schema.label.classes == tuple(map(str, range(300)))
    assert joined(dataset.batches(), "labels").tolist() == list(range(300))


@pytest.mark.parametrize("common", [["cat", "dog"], ["cat", "dog", "emu"]])
def test_a_class_outside_the_sample_is_known_from_the_start(write, common):
    rows = [f"1,{word}\n" for word in common] * 300_000
    rows[2500] = "1,yak\n"
    label = open_dataset(write("a,y\n" + "".join(rows)), DataSettings()).schema.label
    assert label.classes == (*common, "yak")
    assert min(label.shares) > 0
    assert sum(label.shares) == pytest.approx(1)


def test_a_slip_among_yes_and_no_is_no_class(write):
    rows = "a,y\n" + "1,yes\n2,no\n" * 200
    with pytest.raises(InputError, match=r"line 402: the label 'yse' is a third class.* multiclass"):
        open_dataset(write(rows + "3,yse\n"), DataSettings())
    assert open_dataset(write(rows + "3,maybe\n" * 20), DataSettings()).schema.label.task == "multiclass"


def test_weights_follow_their_rows(write):
    rows = "".join(f"u,{number / 4},{number}\n" for number in range(500))
    dataset = open_dataset(write("a,W,y\n" + rows), DataSettings(weight="w"))
    assert [column.name for column in dataset.schema.columns] == ["a"]
    for batch, _ in Feed(dataset, rank=0, count=1, batch_size=64).batches(0):
        assert np.array_equal(batch.weights * 4, batch.labels)
    assert joined(reopen_dataset(write("a,y\nu,3\n"), dataset.schema).batches(), "weights").tolist() == [1]
    assert not len(joined(open_dataset(write("a,w,y\n" + rows), DataSettings()).batches(), "weights"))


def test_a_cross_has_one_id_for_each_combination(write, features):
    pairs = [("uvw"[number % 3], number % 4) for number in range(60)]
    path = write("a,b,y\n" + "".join(f"{a},{b},{number * 0.5}\n" for number, (a, b) in enumerate(pairs)))
    dataset = open_dataset(path, DataSettings(cross=("a:b",)))
    ids = np.concatenate([batch.ids[batch.index[batch.fields == 2]] for batch in dataset.batches()])
    assert len(set(ids)) == len(set(zip(ids, pairs, strict=True))) == 12
    assert features(open_dataset(path, DataSettings(cross=("B*A", "a:b")))) == features(dataset)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("a,w,y\nu,1,0\nv,-2,1\n", {"weight": "w"}, "line 3: the weight '-2' is not a number from 0"),
        ("a,w,y\nu,NaN,0\nv,2,1\n", {"weight": "w"}, "line 2: the weight 'NaN'"),
        ("a,w,y\nu,1,0\nv,1e99,1\n", {"weight": "w"}, "line 3: the weight '1e99'"),
        ("a,y\nu,0\nv,1\n", {"weight": "w"}, "has no column 'w'"),
        ("a,y\nu,0\nv,1\n", {"weight": "y"}, "cannot be the weight"),
        ("a,y\nu,0\nv,1\n", {"cross": ("a:y",)}, "names 'y', which is no column"),
        ("a,y\nu,0\nv,1\n", {"cross": ("a",)}, "needs two or more"),
        ("a,b,y\nu,u,0\nv,v,1\n", {"cross": ("a:b",), "multi_valued": ("a",)}, "cannot be crossed"),
        pytest.param("a,y\n" + "".join(f"1,c{n}\n" for n in range(10_001)), {}, "more than 10,000 classes", id="many"),
    ],
)
def test_bad_input_is_named(write, content, settings, message):
    with pytest.raises(InputError, match=message):
        list(open_dataset(write(content), DataSettings(**settings)).batches())


def lists_as(spell):
    return "tags,a,y\n" + "".join(f'"{spell(tags)}",{n % 7},{n}\n' for n, tags in enumerate(LISTS))


def test_each_value_of_a_list_is_the_feature_that_it_would_be_alone(write, features):
    alone = write("tags,y\n" + "".join(f"{genre},{n}\n" for n, genre in enumerate([*GENRES, ""])), "alone")
    ids = [row[0][0] for _, row in features(open_dataset(alone, DataSettings(categorical=("tags",))))]
    dataset = open_dataset(write(lists_as("|".join)), DataSettings(ignore=("a",)))
    for (_, row), tags in zip(features(dataset), LISTS, strict=True):
        expected = sorted(ids[GENRES.index(tag)] for tag in tags) or ids[-1:]
        assert row == [(key, pytest.approx(len(expected) ** -0.5)) for key in expected]
    assert Schema.from_json(dataset.schema.to_json()) == dataset.schema


@pytest.mark.parametrize(("spell", "declared"), [("; ".join, ()), (repr, ()), (",".join, ("tags",)), (None, ())])
def test_lists_in_any_form_are_the_same(write, features, tmp_path, spell, declared):
    path, numbers = tmp_path / "data.parquet", np.arange(len(LISTS))
    pq.write_table(pa.table({"tags": [tags or None for tags in LISTS], "a": numbers % 7, "y": numbers}), path)
    path = write(lists_as(spell)) if spell else path
    clean = open_dataset(write(lists_as("|".join), "clean"), DataSettings())
    with open_dataset(path, DataSettings(multi_valued=declared)) as trained, reopen_dataset(path, clean.schema) as read:
        assert features(trained) == features(clean) == features(read)


@pytest.mark.parametrize("resident", [0, 1 << 20])
def test_ragged_rows_are_the_same_shuffled_and_from_the_cache(write, features, monkeypatch, resident):
    monkeypatch.setattr(feed, "_MOST_RESIDENT_FEATURES", resident)
    path, settings = write(lists_as("|".join)), DataSettings(weight="a")
    expected = features(open_dataset(path, settings))
    for caching in "off", "fill", "use":
        with open_dataset(path, settings, caching=caching) as dataset:

            def shuffled():
                for batch, _ in Feed(dataset, rank=0, count=1, batch_size=10).batches(0):
                    assert len(set(batch.ids)) == len(batch.ids)
                    assert np.array_equal(batch.weights, batch.labels % 7)
                    yield batch

            assert sorted(features(type("Shuffled", (), {"batches": shuffled}))) == expected


def test_wide_numbers_are_scaled_for_a_model_that_asks(write):
    pixels = np.random.default_rng(0).integers(256, size=(200, 6))
    path = write("a,b,c,d,e,f,y\n" + "".join(",".join(map(str, [*row, n % 2])) + "\n" for n, row in enumerate(pixels)))
    assert open_dataset(path, DataSettings(), scale_from=7, caching="fill").schema.columns[0].kind == "curve"
    dataset = open_dataset(path, DataSettings(), scale_from=6, caching="fill")
    expected = (pixels - pixels.mean(0)) / pixels.std(0)
    assert np.allclose(joined(dataset.batches(), "values").reshape(200, 6), expected, atol=1e-6)
    (odd,) = reopen_dataset(write("a,b,c,d,e,f\n,1e9,1,1,1,1\n3,1,1,1,1,1\n"), dataset.schema, labels=False).batches()
    assert (odd.values[:2].tolist(), len(odd.ids)) == ([1, 5], 7)


@pytest.mark.parametrize("lists", [(), ("a",)])
@pytest.mark.parametrize("bad", ["u,1", "u,1,0,9", '"u,1,0', "u,1,", "u,1,oops", "u,-1,0"])
def test_bad_rows_are_skipped_and_counted_on_request(write, features, bad, lists):
    good = [f"{'uvw'[n % 3]},{n % 5},{n % 2}\n" for n in range(3000)]
    settings = DataSettings(weight="w", skip_bad_rows=True, multi_valued=lists)
    clean = open_dataset(write("a,w,y\n" + "".join(good), "clean"), settings)
    path = write("".join(["a,w,y\n", *good[:7], bad + "\n", *good[7:], bad + "\n", bad]))
    dataset = open_dataset(path, settings)
    assert features(dataset) == features(clean)
    assert clean.report_skipped() == []
    assert dataset.report_skipped()[0].startswith(f"skipped 3 bad rows, such as {path}, line 9: ")
    scored = [row for _, row in features(reopen_dataset(path, clean.schema, labels=False))]
    assert len(scored) == 3003
    assert scored[:7] + scored[8:-2] == [row for _, row in features(clean)]


def test_a_quote_that_is_never_closed_costs_one_row_of_a_large_file(write):
    rows = f"{'x' * 60},0\n{'z' * 60},1\n" * 50_000
    dataset = open_dataset(write(f'a,y\n{rows}"oops,1\n{rows}'), DataSettings(skip_bad_rows=True))
    assert sum(batch.rows for batch in dataset.batches()) == 200_000
    assert "line 100002: a quote opens" in dataset.report_skipped()[0]
