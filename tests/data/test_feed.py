import numpy as np
import pytest

from shmps.data import DataSettings, Feed, feed, open_dataset

ROWS = 60_000


@pytest.fixture(params=["resident", "streamed"])
def regime(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(feed, "_MOST_RESIDENT_FEATURES", 0)
        monkeypatch.setattr(feed, "_MOST_WINDOW_FEATURES", 20_000)


@pytest.fixture
def numbered(write, regime):
    """Each row's label is its number."""
    return open_dataset(write("a,y\n" + "".join(f"w{n % 50},{n}\n" for n in range(ROWS))), DataSettings())


def copies(batches):
    return [([array.tolist() for array in batch], position) for batch, position in batches]


@pytest.mark.parametrize("count", [1, 3])
def test_each_row_is_trained_on_or_held_out_once(numbered, count):
    feeds = [Feed(numbered, rank=rank, count=count, batch_size=100, holdout=0.1) for rank in range(count)]
    held = [row for one in feeds for batch in one.held_out() for row in batch.labels]
    alone = Feed(numbered, rank=0, count=1, batch_size=7, seed=5, holdout=0.1)
    assert sorted(held) == sorted(row for batch in alone.held_out() for row in batch.labels)
    assert len(held) == pytest.approx(ROWS / 10, rel=0.1)
    for epoch in range(2):
        batches = [batch.labels.tolist() for one in feeds for batch, _ in one.batches(epoch)]
        assert max(map(len, batches)) <= 100
        assert sorted(held + [row for batch in batches for row in batch]) == list(range(ROWS))


def test_resuming_gives_the_same_batches_and_epochs_and_seeds_differ(numbered):
    def run(epoch, position=None, seed=1):
        return copies(Feed(numbered, rank=1, count=2, batch_size=500, seed=seed).batches(epoch, position))

    whole = run(3)
    for stop in range(0, len(whole), 7):
        assert run(3, whole[stop][1]) == whole[stop + 1 :]
    assert run(3, whole[-1][1]) == []
    assert run(4)[0] != whole[0] != run(3, seed=2)[0]


def test_scoring_held_out_rows_does_not_disturb_the_epoch(numbered):
    one = Feed(numbered, rank=0, count=1, batch_size=5000, holdout=0.1)
    assert copies(item for item in one.batches(0) if list(one.held_out())) == copies(one.batches(0))


def test_one_file_for_each_class_is_mixed(write, regime):
    files = [write("a,y\n" + f"w,{label}\n" * rows, f"{label}.csv") for label, rows in ((0, 45_000), (1, 15_000))]
    dataset = open_dataset(files, DataSettings())
    assert dataset.schema.label.sorted
    shares = [batch.labels.mean() for batch, _ in Feed(dataset, rank=1, count=2, batch_size=1000).batches(0)]
    assert 0.18 < min(shares) < max(shares) < 0.32


def test_more_workers_than_rows(write):
    dataset = open_dataset(write("a,y\nu,0\nv,1\n"), DataSettings())
    feeds = [Feed(dataset, rank=rank, count=5, batch_size=8) for rank in range(5)]
    assert sorted(label for one in feeds for batch, _ in one.batches(0) for label in batch.labels) == [0, 1]


def test_a_batch_holds_each_id_once(write):
    dataset = open_dataset(
        write("a,b,y\n" + "".join(f"w{n % 900},w{n % 7},{n % 2}\n" for n in range(5000))), DataSettings()
    )
    ((batch, _),) = Feed(dataset, rank=0, count=1, batch_size=5000).batches(0)
    assert len(batch.ids) == len(set(batch.ids.tolist())) == 907
    assert sorted(np.bincount(batch.index[batch.fields == 0])[np.unique(batch.index[::2])]) == [5] * 400 + [6] * 500
    assert np.array_equal(batch.offsets, np.arange(0, 10_001, 2))
