import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shmps.cache import folder, reports
from shmps.cache.entries import Entry


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMPS_CACHE_DIR", str(tmp_path))
    return Path(folder.path())


def put(number, content=b"x" * 1000):
    with Entry("batches", {"n": number}) as entry:
        entry.write("a", content)
    return Path(entry.path("a"))


def get(number):
    with Entry("batches", {"n": number}) as entry:
        return entry.read("a")


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"y", lambda b: put(2).read_bytes()]
)
def test_a_damaged_or_foreign_part_is_a_miss_until_written_again(damage):
    path = put(1)
    path.write_bytes(damage(path.read_bytes()))
    assert get(1) is None
    put(1)
    assert get(1) == b"x" * 1000


@pytest.mark.parametrize("level", range(3))
def test_only_what_is_private_is_read(level):
    path = put(1)
    place = [path, *path.parents][level]
    assert not place.stat().st_mode & 0o077
    place.chmod(0o770)
    assert get(1) is None


def test_the_least_recently_used_goes_unless_it_is_in_use(monkeypatch):
    monkeypatch.setenv("SHMPS_CACHE_SIZE", "3.5K")
    with Entry("batches", {"n": 0}) as held:
        held.write("a", b"x" * 1000)
        for number, path in enumerate([Path(held.path("a")), put(1), put(2)]):
            os.utime(path.parent, (number, number))
        get(1)
        put(3)
        put(4, b"x" * 3000)
        assert [number for number in range(5) if get(number)] == [0, 1, 3]
        assert "full" in folder.trouble()
        assert "kept 1" in reports.clear()
        assert [number for number in range(5) if get(number)] == [0]


def test_other_files_are_never_deleted(root):
    others = [place / "notes.txt" for place in (put(1).parent, root, root.parent)]
    for other in others:
        other.write_text("mine")
    reports.clear()
    assert get(1) is None
    assert all(other.read_text() == "mine" for other in others)


def test_racing_writers_and_evictions_keep_to_the_cap(monkeypatch, root):
    monkeypatch.setenv("SHMPS_CACHE_SIZE", "10K")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: put(number // 2 % 20), range(200)))
    assert folder.trouble() is None
    assert 5000 < sum(path.stat().st_size for path in root.glob("*/*")) <= 10_000


def test_turned_off(monkeypatch):
    put(1)
    monkeypatch.setenv("SHMPS_NO_CACHE", "1")
    assert get(1) is None
    assert not put(2).exists()
