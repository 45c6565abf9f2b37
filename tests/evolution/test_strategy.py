import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import rankdata

import shmps
from shmps.checkpoints import plain
from shmps.checkpoints.folder import RunFolder


def reward(theta):
    return round(-float(np.sum((theta - 1) ** 2)), 1)  # rounded, for ties


def ascent(points, rewards, centre, sigma):
    ranks = (rankdata(rewards) - 1) / (len(rewards) - 1) - 0.5
    return np.tensordot(ranks, np.array(points, "f8") - centre, 1) / len(ranks) / sigma**2


@pytest.mark.parametrize("mirrored", [True, False])
@pytest.mark.parametrize("shape", [(3,), (7, 11), (40_001,)])
def test_updates_match_numpy_with_stale_samples_in_them(shape, mirrored):
    sigma = shmps.Linear(0.3, 4, end=0.1)
    search = shmps.Evolution(np.zeros(shape), sigma=sigma, population=12, optimizer=shmps.SGD(0.05), mirrored=mirrored)
    late = []
    for generation in range(1, 4):
        centre, used = search.centre, search.ask(12 - len(late)) + late
        late = search.ask(4)
        rewards = [reward(sample.theta) for sample in used]
        search.tell(used[::-1], rewards[::-1])
        expected = centre + 0.05 * ascent([sample.theta for sample in used], rewards, centre, sigma(generation))
        np.testing.assert_allclose(search.centre, expected, atol=2e-6)
    assert search.counts == {"evaluations": 36, "stale": 8, "dropped": 0, "failed": 0}


def test_noise_is_standard_normal_and_mirrored():
    first, second, third, _ = shmps.Evolution(np.full(50_000, 2), sigma=0.5).ask(4)
    np.testing.assert_allclose(first.theta + second.theta, 4, atol=1e-6)
    assert abs(first.theta.mean() - 2) < 0.01 and abs(first.theta.std() - 0.5) < 0.01
    assert abs(np.corrcoef(first.theta, third.theta)[0, 1]) < 0.02


@pytest.mark.parametrize("optimizer", [shmps.Adam(0.05), shmps.Sum(), shmps.Momentum(0.01, clip_norm=1.0)])
def test_every_optimizer_climbs_and_equal_rewards_move_nothing(optimizer):
    search = shmps.Evolution(np.zeros(5), population=10, optimizer=optimizer, sigma=0.5)
    for _ in range(60):
        search.tell(samples := search.ask(), [reward(sample.theta) for sample in samples])
    assert reward(centre := search.centre) > -1
    search.tell(search.ask(), [3.0] * 10)
    assert search.generations == 61 and search.centre.tobytes() == centre.tobytes()


def test_unknown_repeated_and_unreadable_rewards_are_refused_alone():
    search = shmps.Evolution(np.zeros(2), population=4)
    a, b, c, d = search.ask()
    with pytest.raises(shmps.InputError, match=r"99 is unknown; sample 0 has been told.*one number.*other 3"):
        search.tell([a, 99, a, b, d, c], [1, 5, 9, 2, "high", np.nan])
    assert search.generations == 0 and [sample.key for sample in search.pending()] == [d.key]
    search.tell(d.key, -np.inf)
    assert search.generations == 1 and search.counts["failed"] == 1
    assert search.best.reward == 2 and search.best.theta.tobytes() == b.theta.tobytes()


def test_a_folder_keeps_so_many_versions_and_drops_older_samples(tmp_path):
    search, late = shmps.Evolution(np.zeros(3), population=4, keep=3), []
    search.save(tmp_path / "run")
    for _ in range(5):
        late += search.ask(2)
        search.tell(samples := search.ask(), [reward(sample.theta) for sample in samples])
    folder = RunFolder(tmp_path / "run")
    assert len(folder.numbers()) == 1
    assert sorted(plain.loads(folder.model().cut().records[0])["centres"]) == [3, 4]  # and the current one
    again = shmps.Evolution.open(tmp_path / "run")
    assert [(s.key, s.theta.tobytes()) for s in again.pending()] == [(s.key, s.theta.tobytes()) for s in late[6:]]
    again.tell(late, range(10))
    assert search.counts == {"evaluations": 30, "stale": 4, "dropped": 6, "failed": 0}


def test_processes_that_tell_at_once_lose_nothing_and_match_one_that_never_saved(tmp_path):
    settings = {"population": 24, "sigma": shmps.Cosine(0.2, 9), "optimizer": shmps.Adam(shmps.Linear(0.1, 5))}
    saved, alone = (shmps.Evolution(np.zeros(6), seed=3, **settings) for _ in range(2))
    for search in (saved, alone):
        search.tell(search.ask(), range(24))
        search.ask()
    saved.save(tmp_path / "run")
    script = (
        "import shmps, sys\ns = shmps.Evolution.open(sys.argv[1])\nfor k in sys.argv[2:]: s.tell(int(k), int(k) % 7)"
    )
    tellers = [[sys.executable, "-c", script, tmp_path / "run", *map(str, range(24 + n, 48, 3))] for n in range(3)]
    assert [process.wait() for process in list(map(subprocess.Popen, tellers))] == [0, 0, 0]
    alone.tell({key: key % 7 for key in range(24, 48)})
    assert alone.generations == 2 and shmps.load(tmp_path / "run")["theta"].tobytes() == alone.centre.tobytes()


def test_saving_refuses_to_replace_a_run_or_to_lose_a_schedule(tmp_path):
    shmps.Evolution(np.zeros(2)).save(tmp_path / "run")
    with pytest.raises(shmps.RunFolderError, match="already holds a run"):
        shmps.Evolution(np.ones(2)).save(tmp_path / "run")
    with pytest.raises(shmps.InputError, match="a function cannot be saved"):
        shmps.Evolution(np.ones(2), sigma=lambda t: 1 / t).save(tmp_path / "other")


def test_one_tell_uses_all_its_rewards_and_only_for_its_own_search(tmp_path):
    search = shmps.Evolution(np.zeros(2), population=4, keep=2)
    search.tell(search.ask(40), range(40))
    assert (search.generations, search.counts["dropped"]) == (1, 0)
    search.save(tmp_path / "run")
    samples = search.ask()
    with pytest.raises(shmps.InputError, match="in the order of the samples"):
        search.tell(samples, {sample.key: 1.0 for sample in samples})
    shmps.Evolution(np.ones(2), population=4, keep=2).save(tmp_path / "run", overwrite=True)
    with pytest.raises(shmps.RunFolderError, match="another search"):
        search.tell(samples, range(4))


def test_the_rate_follows_sigma_through_flat_generations():
    search = shmps.Evolution(np.zeros(2), population=4, sigma=shmps.Cosine(0.1, 5, end=0.001))
    for rewards in [[0] * 4] * 5 + [range(4)]:
        search.tell(search.ask(), rewards)
    np.testing.assert_allclose(abs(search.centre), 0.001 / 4, rtol=1e-3)
