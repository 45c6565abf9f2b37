import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shmps import linux, memory
from shmps.memory import LINE, Arena
from shmps.segments import OwnedSegments


@pytest.fixture
def segments():
    owned = OwnedSegments()
    yield owned
    owned.close()


def holds(arena, blocks):
    return all((arena.array(offset, np.uint8, (size,)) == mark).all() for offset, size, mark in blocks)


def bytes_behind(arena):
    return 512 * os.fstat(arena.descriptor).st_blocks


@pytest.mark.parametrize("seed", range(4))
def test_blocks_are_zeroed_apart_backed_by_memory_and_copied(segments, monkeypatch, seed):
    monkeypatch.setattr(memory, "_LEAST_HOLE", (4 if seed else 48) << 20)  # so that holes open, shrink and close
    rng, blocks = np.random.default_rng(seed), []
    arena, copy = Arena.create(segments.path("arena")), Arena.create(segments.path("copy"))
    other_view = Arena.open(segments.path("arena"))
    for turn in range(150):
        if len(blocks) > rng.integers(12):
            arena.free(*blocks.pop(rng.integers(len(blocks)))[:2])
        else:
            size = int(rng.integers(1, rng.choice([200, 100_000, 6_000_000])))
            offset = (arena, other_view)[turn % 2].allocate(size)
            backed, block = bytes_behind(arena), arena.array(offset, np.uint8, (size,))
            assert offset % LINE == 0 and not block.any()
            block[:] = turn + 1
            assert bytes_behind(arena) == backed  # else a full /dev/shm would have meant SIGBUS
            blocks.append((offset, size, turn + 1))
        assert bytes_behind(arena) == arena.size
        if turn % 25 == 24:
            (copy.copy_from if turn % 2 else copy.restore)(arena, threads=2)
            assert bytes_behind(copy) == copy.size == arena.size
            assert not copy.array(copy.allocate(3_000_000), np.uint8, (3_000_000,)).any()
            assert holds(other_view, blocks) and holds(copy, blocks)


def test_two_threads_with_their_own_mappings_get_separate_blocks(segments):
    views = [Arena.create(segments.path("arena")), Arena.open(segments.path("arena"))]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda view: {view.allocate(70_000) for _ in range(300)}, views)
    assert len(first | second) == 600


def test_an_array_keeps_its_arena_mapped_and_only_the_owner_may_open_it(segments):
    arena = Arena.create(segments.path("arena"))
    array = arena.array(arena.add(b"abc")[0], np.uint8, (3,))
    assert {segments.path(part).stat().st_mode & 0o777 for part in segments.parts()} == {0o600}
    del arena
    segments.remove("arena")
    assert array.tobytes() == b"abc"


@pytest.mark.parametrize(
    ("memberships", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "50000 100000\n"}, [8, 1]),
        ("0::/not/mounted", {"cpu.max": "300000 100000\n"}, [3]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        (
            "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n1:name=systemd:/a:b\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            [4],
        ),
    ],
)
def test_cgroup_quotas(tmp_path, memberships, files, quotas):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux._cpu_quotas(tmp_path, memberships) == quotas


def test_what_a_copy_once_held_does_not_come_back_in_restored_free_space(segments):
    arena, copy = Arena.create(segments.path("arena")), Arena.create(segments.path("copy"))
    for size in (900_000, 100_000):
        copy.copy_from(arena, threads=1)
        copy.add(b"x" * size)
    arena.restore(copy, threads=1)
    assert not arena.array(arena.allocate(1000), np.uint8, (1000,)).any()
