import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import shmps.torch
from tests.federated.fashion import write_fashion
from tests.manual import run_examples
from tests.recovery.jobs import bits, die, first_time

ROOT = Path(__file__).parents[2]


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.tensor(number % 50), torch.tensor(number / 100)) for number in range(100))


def test_a_killed_worker_changes_no_bit_whatever_the_loader(tmp_path):
    def train(worker, model, loaders, marks):
        optimizer = shmps.torch.attach(model, worker)
        for loader in loaders:
            for ids, y in optimizer.batches(loader, epochs=2):
                nn.functional.mse_loss(model(ids).sum(1), y).backward()
                optimizer.step()
                if marks and worker.steps in (13, 33, 50) and worker.rank and first_time(marks / str(worker.steps)):
                    die()

    torch.manual_seed(0)
    model = nn.Sequential(shmps.torch.Embedding(8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    rows = TensorDataset(torch.randint(50, (100,)), torch.randn(100))
    weighted = WeightedRandomSampler(torch.rand(100), 100)
    loaders = [
        DataLoader(rows, 10, shuffle=True),
        DataLoader(list(rows), 10, sampler=weighted, num_workers=1),
        DataLoader(Stream(), 5),
    ]
    tables, options = (
        shmps.torch.tables(model, shmps.LazyAdam(0.01)),
        {"workers": 2, "restarts": 3, "checkpoint_every": 4},
    )
    calm, killed = (shmps.launch(train, tables, args=(model, loaders, marks), **options) for marks in (None, tmp_path))
    assert (killed.restarts, killed.steps) == (3, 60) and bits(killed.snapshot) == bits(calm.snapshot)


def test_a_scheduler_that_starts_again_after_a_resume_is_refused(tmp_path):
    def train(worker, model, steps):
        optimizer = shmps.torch.attach(model, worker)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        while worker.steps < steps:
            model(torch.ones(1)).backward()
            optimizer.step()
            scheduler.step()

    tables, options = (
        shmps.torch.tables(model := nn.Linear(1, 1), shmps.SGD(1.0)),
        {"out": tmp_path / "run", "workers": 1},
    )
    shmps.launch(train, tables, args=(model, 3), **options)
    with pytest.raises(shmps.InputError, match="its scheduler is at its start"):
        shmps.launch(train, tables, args=(model, 6), resume=True, **options)


def test_data_may_be_read_and_that_of_a_copy_written():
    def train(worker, model):
        optimizer = shmps.torch.attach(model, worker)
        average = copy.deepcopy(model)
        loss = (model(x := torch.ones(1, requires_grad=True)) + average(x)).sum()
        average.weight.data.lerp_(model.weight.data + 2, 0.5)  # autograd would refuse a write that it could see
        loss.backward()
        optimizer.step()
        return (average.weight - model.weight).item()

    tables = shmps.torch.tables(model := nn.Linear(1, 1), shmps.SGD(0.25))
    assert shmps.launch(train, tables, args=(model,), workers=1).returns == [pytest.approx(1.25)]


def test_what_does_not_fit_is_refused_by_name():
    def make(width=3):
        return nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1))

    def tries(worker):
        def changed_in_place():
            optimizer = shmps.torch.attach(model := make(), worker)
            nn.init.zeros_(model[1].weight)
            optimizer.step()

        def changed_through_data():
            optimizer = shmps.torch.attach(model := make(), worker)
            model[0].weight.data.clamp_(-0.01, 0.01)
            optimizer.step()

        def unfrozen():
            optimizer = shmps.torch.attach(model := make(), worker)
            model(torch.ones(2)).backward()
            optimizer.step()

        models = [make().double(), make().to("meta"), make(4), make()[:1], make().append(nn.Linear(1, 1))]
        for attempt in [
            *(lambda model=model: shmps.torch.attach(model, worker) for model in models),
            unfrozen,
            changed_in_place,
            changed_through_data,
        ]:
            with pytest.raises(shmps.InputError) as refusal:
                attempt()
            yield str(refusal.value)

    (model := make())[0].bias.requires_grad_(False)
    said = shmps.launch(lambda worker: list(tries(worker)), shmps.torch.tables(model, shmps.SGD()), workers=1).returns[
        0
    ]
    expected = [
        "'0.weight' is torch.float64",
        "'0.weight' is on meta",
        "'0.weight' is dense (4, 2) in the model, and dense (3, 2)",
        "'1.bias', which is not in the model",
        "'2.weight', which is not in the job's tables",
        "'0.bias' has no optimizer",
        "'1.weight' was changed",
        "'0.weight' was changed",
    ]
    assert [text in message for text, message in zip(expected, said, strict=True)] == [True] * 8, said
    with pytest.raises(shmps.InputError, match="one of shmps's"):
        shmps.torch.tables(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(shmps.InputError, match="'head' matches no parameter"):
        shmps.torch.tables(model, {"head": shmps.SGD(), "*": shmps.SGD()})


def test_without_torch_only_the_adapter_is_missing():
    script = "import sys; sys.modules['torch'] = None; import shmps; shmps.launch; print('fine'); import shmps.torch"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "fine\n" and "pip install 'shmps[torch]'" in done.stderr


def test_a_federated_client_keeps_its_torch_optimizer_and_repeats():
    def make():
        return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))

    def train(client, weights, model):
        optimizer = torch.optim.SGD(shmps.torch.load(model, weights).parameters(), 0.05, momentum=0.5)
        if client.state:
            optimizer.load_state_dict(client.state)
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x := torch.randn(16, 2)), x[:, :1])).backward()
        optimizer.step()
        client.state = optimizer.state_dict()
        client.log(loss=loss.item())
        return model.state_dict(), 16

    first = torch.manual_seed(0) and make().state_dict()
    one, two = (shmps.federate(train, first, setup=make, clients=4, rounds=30, workers=n) for n in (1, 2))
    assert bits(one.snapshot) == bits(two.snapshot) and one.history[-1]["loss"] < one.history[0]["loss"] / 3
    assert shmps.torch.load(make(), one)[1].num_batches_tracked == 30


def test_the_manual(tmp_path):
    names = run_examples("torch.md", tmp_path)
    assert names["evolved"].best.reward > -0.1


def last_number(*arguments):
    return float(re.findall(r"[\d.]+", subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True))[-1])


def test_the_examples_learn(tmp_path):
    assert last_number("examples/cnn.py", write_fashion(tmp_path, 2000)) > 0.9
    rng = np.random.default_rng(0)
    users, films = rng.integers(100, size=(2, 20_000))
    rows = np.stack([users * 10**9, films, 3 + users % 2 + (users % 3 - 1) * (films % 3 - 1)], 1)
    np.savetxt(tmp_path / "ratings.csv", rows, "%d", ",", header="userId,movieId,rating", comments="")
    assert last_number("examples/two_tower.py", tmp_path / "ratings.csv") < 0.3


class Shuffler(torch.utils.data.Sampler):
    epochs = 0

    def __len__(self):
        return 18

    def __iter__(self):
        self.epochs += 1
        return iter(np.roll(np.random.permutation(18), self.epochs).tolist())


class ShuffledStream(IterableDataset):
    def __iter__(self):
        for start in (0, 6, 12):
            yield from (start + torch.randperm(6)).tolist()


def test_any_shuffle_deals_each_row_once_and_scoring_carries_no_weight():
    def train(worker, model):
        optimizer, rows = shmps.torch.attach(model, worker), list(range(18))
        loaders = [DataLoader(rows, 8, sampler=Shuffler()), DataLoader(ShuffledStream(), 2)]
        seen = [torch.cat(list(optimizer.batches(each, call=n))).tolist() for n, each in enumerate(loaders)]
        list(optimizer.batches(DataLoader(rows, 1)))
        for x in optimizer.batches(DataLoader([0.0, 10.0], 2)):
            model(x.float()[:, None]).mean().backward()
            optimizer.step()
        return seen

    nn.init.zeros_((model := nn.Linear(1, 1)).weight)
    result = shmps.launch(train, shmps.torch.tables(model, shmps.SGD(1.0)), args=(model,), workers=2)
    assert [sorted(first + second) for first, second in zip(*result.returns, strict=True)] == [list(range(18))] * 2
    assert result.snapshot["weight"].item() == -5
