import os
import random
import signal
import time

import gymnasium
import numpy as np
import pytest

import shmps
from shmps.runtime.events import Notice
from tests.recovery.jobs import first_time, survive_endings, wait_until


def noisy(theta, rng):
    time.sleep(os.urandom(1)[0] * 1e-6)
    return -float(np.sum((theta - 1) ** 2)) + rng.normal() + rng.spawn(1)[0].random()


def evolve(fitness=noisy, **settings):
    return shmps.evolve(fitness, np.zeros((2, 5)), **{"population": 10, "generations": 12, "workers": 2} | settings)


def bits(result):
    times = [entry["seconds"] for entry in result.history]
    assert times == sorted(times)  # also through a resume
    history = [{**entry, "seconds": 0} for entry in result.history]
    return result.snapshot["theta"].tobytes(), result.best.theta.tobytes(), result.best.reward, history


def test_sync_has_the_same_bits_on_any_number_of_workers_and_after_a_resume(tmp_path):
    one = evolve(workers=1)
    assert bits(one) == bits(evolve(workers=4)) != bits(evolve(seed=1))
    evolve(generations=None, evaluations=55, out=tmp_path / "run")
    assert bits(evolve(workers=3, out=tmp_path / "run", resume=True)) == bits(one)
    with pytest.raises(shmps.RunFolderError, match="population has changed from 10 to 12"):
        evolve(out=tmp_path / "run", resume=True, population=12)


def test_the_global_generators_follow_the_sample_and_not_the_worker():
    def careless(theta, rng):
        return noisy(theta, rng) + np.random.normal() + random.random()

    assert bits(evolve(careless, workers=1)) == bits(evolve(careless, workers=3)) != bits(evolve(workers=1))
    luck = evolve(lambda theta, rng: np.random.random() + random.random())
    assert not luck.snapshot["theta"].any() and len({each["reward"] for each in luck.history}) == 12


def test_workers_compute_what_ask_and_tell_does_and_set_up_once(tmp_path):
    def setup(folder):
        (folder / os.urandom(8).hex()).touch()
        return np.arange(10).reshape(2, 5)

    result = evolve(lambda theta, rng, goal: -np.abs(theta - goal).sum(), setup=setup, args=(tmp_path,), population=9)
    search = shmps.Evolution(np.zeros((2, 5)), population=9)
    for _ in range(12):
        search.tell(samples := search.ask(), [-np.abs(s.theta - np.arange(10).reshape(2, 5)).sum() for s in samples])
    assert result.snapshot["theta"].tobytes() == search.centre.tobytes()
    assert result.best.theta.tobytes() == search.best.theta.tobytes()
    assert 1 <= len(list(tmp_path.iterdir())) <= 2


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_failed_samples_are_counted_and_the_run_goes_on(mode, tmp_path):
    def unlucky(theta, rng):
        if first_time(tmp_path / "crash"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if first_time(tmp_path / "hang"):
            time.sleep(100)
        if first_time(tmp_path / "raise"):
            raise KeyError("no such joint")
        return np.nan if first_time(tmp_path / "nan") else noisy(theta, rng) + 1000 * (tmp_path / "said").exists()

    def listen(event):
        """Puts the target within reach once every cause has been named."""
        if isinstance(event, Notice):
            unsaid.difference_update([cause for cause in unsaid if cause in event.text])
        if not unsaid:
            (tmp_path / "said").touch()

    unsaid = {"SIGSEGV", "time limit of 1 s", "in unlucky", "no such joint", "NaN"}
    result = evolve(unlucky, mode=mode, timeout=1, generations=None, target=500, seconds=60, on_event=listen)
    assert not unsaid
    assert (result.failed, result.restarts, result.ended_by) == (4, 0, "target") and result.generations > 0


@pytest.mark.parametrize(
    ("fitness", "cause"),
    [
        (lambda theta, rng: 1 // 0, r"(?s)ZeroDivisionError.*1 // 0"),
        (lambda theta, rng: theta, r"one number, not an array of shape \(2, 5\)"),
        (lambda theta, rng: os._exit(3), "exited with status 3"),
    ],
)
def test_it_stops_with_the_cause_when_most_samples_fail(fitness, cause):
    with pytest.raises(shmps.JobFailedError, match=cause):
        evolve(fitness, generations=10**6)


def test_a_replacement_may_fail_in_setup_once(tmp_path):
    def setup():
        if (tmp_path / "crash").exists() and first_time(tmp_path / "busy"):
            raise OSError("port in use")

    result = evolve(lambda *_: os._exit(1) if first_time(tmp_path / "crash") else 1, setup=setup, workers=1)
    assert (result.failed, result.restarts) == (1, 0) and (tmp_path / "busy").exists()


def test_an_error_or_a_crash_in_setup_ends_the_job():
    with pytest.raises(FileNotFoundError):
        evolve(setup=lambda: open("/no/such/model"))  # noqa: SIM115
    with pytest.raises(shmps.ProcessDiedError, match="before its first task"):
        evolve(setup=lambda: os._exit(1), restarts=0)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_limits(mode):
    assert evolve(mode=mode, generations=None, evaluations=35).evaluations == 35
    assert evolve(mode=mode, generations=None, seconds=0.3).ended_by == "seconds"
    *before, last = evolve(mode=mode, generations=1000, target=-5).history
    assert last["reward"] >= -5 > max(entry["reward"] for entry in before)


def test_async_goes_on_past_a_slow_sample_and_drops_it_when_too_old(tmp_path):
    def slow_once(theta, rng):
        if first_time(tmp_path / "slow"):
            wait_until((tmp_path / "go").exists)
        return noisy(theta, rng)

    def release(event):
        if not isinstance(event, Notice) and event.step > 5:
            (tmp_path / "go").touch()

    result = evolve(slow_once, mode="async", max_age=3, generations=200, on_event=release)
    assert result.dropped >= 1 and result.stale > 0 and np.abs(result.snapshot["theta"] - 1).max() < 0.7


JOB = """
import os, time
x0 = [0.0] * 6
def build(): return float(os.environ.get("PAUSE", 0))
def fitness(theta, rng, pause):
    time.sleep(pause)
    return -abs(theta - 1).sum() + rng.normal()
"""
TOML = """checkpoint_every = 3
[evolve]
fitness = "job.py:fitness"
setup = "job.py:build"
x0 = "job.py:x0"
sigma = { name = "cosine", lr = 0.2, steps = 80 }
population = 8
generations = 80
"""


def test_a_job_file_survives_a_kill_and_a_stop_with_the_same_bits(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "job.toml").write_text(TOML)
    survive_endings(tmp_path, 80)


def test_a_killed_scheduler_is_a_restart_with_the_same_bits(tmp_path):
    import psutil

    def killing(theta, rng):
        if theta.mean() > 0.2 and first_time(tmp_path / "kill"):
            max(psutil.Process().parent().children(), key=lambda child: (child.create_time(), child.pid)).kill()
        return noisy(theta, rng)

    result = evolve(killing, generations=30, checkpoint_every=2)
    assert result.restarts == 1 and bits(result) == bits(evolve(generations=30))


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("seed", range(5))
def test_cartpole_is_solved(mode, seed):
    cartpole = shmps.Environment("CartPole-v1")
    result = shmps.evolve(cartpole, population=32, target=495, generations=500, mode=mode, seed=seed, workers=2)
    act, simulators = cartpole.policy(result.snapshot), gymnasium.make_vec("CartPole-v1", 100, "vector_entry_point")
    (observations, _), playing, steps = simulators.reset(seed=0), np.ones(100, bool), 0
    while playing.any():
        observations, _, terminated, truncated, _ = simulators.step(np.array([act(each) for each in observations]))
        steps, playing = steps + playing.sum(), playing & ~(terminated | truncated)
    assert steps / 100 >= 475


def test_observations_are_normalised_by_all_workers_episodes():
    gymnasium.register("OnlyHere-v0", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=20)
    pendulum = shmps.Environment("OnlyHere-v0", hidden=[], options={"g": 9.0})
    one, three = (shmps.evolve(pendulum, population=40, generations=3, workers=n).snapshot for n in (1, 3))
    assert all(one[name].tobytes() == three[name].tobytes() for name in ("theta", "observations"))
    mean, scale = one["observations"]
    assert np.sum(mean[:2] ** 2 + scale[:2] ** -2) == pytest.approx(1, abs=1e-5)  # they are a cosine and a sine
    assert pendulum.make().action_space.contains(pendulum.policy(one)(np.array([1, 0, 8])))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_sine_regression_of_evokit(mode):
    rng = np.random.default_rng(0)
    x, test_x = rng.uniform(-3, 9, (300, 1)), rng.uniform(-3, 9, (100, 1))
    y, layers = np.sin(x) + rng.normal(0, 0.05, x.shape), [(1, 10), (10, 5), (5, 1)]

    def error(theta, x, y):
        for inputs, outputs in layers:
            layer, theta = np.split(theta, [(inputs + 1) * outputs])
            x = np.tanh(x @ layer[outputs:].reshape(inputs, outputs) + layer[:outputs])
        return float(np.mean((x - y) ** 2))

    x0 = np.concatenate([rng.uniform(-1, 1, (inputs + 1) * outputs) / inputs**0.5 for inputs, outputs in layers])
    settings = {"sigma": 0.005, "population": 10, "generations": 1001, "optimizer": shmps.Adam(0.005), "seed": 1024}
    theta = shmps.evolve(lambda t, _: -error(t, x, y), x0, mode=mode, workers=2, **settings).snapshot["theta"]
    train, test = error(theta, x, y), error(theta, test_x, np.sin(test_x))
    assert train < 0.05 and test < 0.05 and abs(train - test) < 0.03


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sigma": 0}, "sigma must be"),
        ({"population": 1}, "population cannot be 1"),
        ({"generation": 5}, "did you mean 'generations'"),
        ({"stale": "keep"}, "choose from shift, drop"),
        ({"mode": "bounded"}, "sync and async"),
        ({"optimizer": "adam"}, "unknown optimizer"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(shmps.InputError, match=message):
        evolve(**settings)
