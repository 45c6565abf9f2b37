"""Against plain PyTorch in one process. Models share a job, since each worker takes a second to import torch."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shmps.torch

OPTIMIZERS = {
    "sgd": (shmps.SGD(0.1, weight_decay=0.01), lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.01)),
    "momentum": (shmps.Momentum(0.05, nesterov=True), lambda p: torch.optim.SGD(p, 0.05, 0.9, nesterov=True)),
    "adam": (shmps.Adam(0.01), lambda p: torch.optim.Adam(p, 0.01)),
    "adamw": (
        shmps.Adam(0.01, weight_decay=0.1, decoupled=True),
        lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
    ),
    "adagrad": (shmps.Adagrad(0.05), lambda p: torch.optim.Adagrad(p, 0.05)),
}


class Awkward(nn.Module):
    """Tied, frozen, and sometimes unused parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.again, self.frozen, self.rare = (nn.Linear(6, 6) for _ in range(4))
        self.again.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("mask", torch.full((2,), -torch.inf))

    def forward(self, x, step):
        x = self.frozen(self.again(self.first(x).tanh()))
        return (self.rare(x) if step % 3 == 0 else x).sum(1)


def loader(rows=131, **options):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x[:, 0] * x[:, 1]), **{"batch_size": 16} | options)


def run(models, batches, update, accumulate=1):
    trace = []
    for step, (x, y) in enumerate(batches):
        sum(nn.functional.mse_loss(model(x, step), y) for model in models.values()).backward()
        if (step + 1) % accumulate == 0:
            update()
            trace.append(torch.cat([each.detach().flatten() for each in models.parameters()]))
    return torch.stack(trace)


def stepping(*optimizers):
    return lambda: [(each.step(), getattr(each, "zero_grad", int)()) for each in optimizers]


@pytest.mark.parametrize(("workers", "mode"), [(1, "sync"), (1, "async"), (4, "sync")])
def test_every_optimizer_matches_torch_step_for_step(workers, mode):
    def train(worker, models):
        optimizer = shmps.torch.attach(models, worker)
        return run(models, optimizer.batches(loader(), epochs=2), optimizer.step)

    torch.manual_seed(0)
    models = nn.ModuleDict({name: Awkward() for name in OPTIMIZERS})
    tables = shmps.torch.tables(models, {name: pair[0] for name, pair in OPTIMIZERS.items()})
    result, fresh = shmps.launch(train, tables, args=(models,), workers=workers, mode=mode), copy.deepcopy(models)
    expected = run(
        models, [*loader()] * 2, stepping(*(pair[1](models[n].parameters()) for n, pair in OPTIMIZERS.items()))
    )
    for trace in result.returns:  # the last batch has three rows, so one of four workers has none
        torch.testing.assert_close(trace, expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(shmps.torch.load(fresh, result).state_dict(), models.state_dict(), atol=2e-5, rtol=1e-4)


class Wide(nn.Module):
    """Its tables have many shards."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 45_000), nn.Tanh(), nn.Linear(45_000, 1))

    def forward(self, x, step):
        return self.layers(x).sum(1)


@pytest.mark.parametrize(("workers", "mode"), [(2, "sync"), (1, "async")])
def test_clipping_accumulation_a_scheduler_and_loader_processes(workers, mode):
    def train(worker, models):
        optimizer = shmps.torch.attach(models, worker)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        rows = DataLoader(list(loader(128).dataset), batch_size=16, num_workers=2)
        return run(models, optimizer.batches(rows), stepping(optimizer, scheduler), accumulate=2)

    torch.manual_seed(0)
    models = nn.ModuleDict({"wide": Wide(), "awkward": Awkward()})
    tables = shmps.torch.tables(models, {"wide": shmps.SGD(0.001, clip_norm=2), "*": shmps.SGD(0.3, clip_norm=2)})
    trace = shmps.launch(train, tables, args=(models,), workers=workers, mode=mode).returns[0]
    sgd = torch.optim.SGD(
        [{"params": models.wide.parameters(), "lr": 0.001}, {"params": models.awkward.parameters()}], 0.3
    )
    update, norms = stepping(sgd, torch.optim.lr_scheduler.StepLR(sgd, 2, 0.5)), []
    clipped = run(
        models, loader(128), lambda: (norms.append(nn.utils.clip_grad_norm_(models.parameters(), 2)), update()), 2
    )
    torch.testing.assert_close(trace, clipped, atol=2e-6, rtol=1e-4)
    assert min(norms) > 2


class Lookups(nn.Module):
    def __init__(self, keyed):
        super().__init__()
        self.spread = -(2**40) - 1 if keyed else 1

        def table(kind, **options):
            if keyed:
                return getattr(shmps.torch, kind)(4, init=0.25, **options)
            return getattr(nn, kind).from_pretrained(torch.full((30, 4), 0.25), False, sparse=True, **options)

        self.rows, self.means, self.sums = table("Embedding"), table("EmbeddingBag"), table("EmbeddingBag", mode="sum")
        self.padded = nn.Embedding(30, 4, padding_idx=3, sparse=True)
        self.padded_bags = nn.EmbeddingBag(30, 4, padding_idx=3, sparse=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x, step):
        small = (x.abs() * 10).long().clamp(max=29)
        ids, offsets = small * self.spread, torch.arange(len(x)) * 6
        rows = self.rows(ids[:, 0]).mul_(2) * self.rows(ids[:, 1:3]).sum(1) + self.padded(small).mean(1)
        bags = self.means(ids[:, :4]) - self.means(ids.flatten(), offsets) + self.padded_bags(small)
        return self.head(rows + bags + self.sums(ids, per_sample_weights=x) * self.sums(ids[:, :2])).sum(1)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_embeddings_match_torch_in_the_job_and_after_loading(tmp_path, set_to_none):
    def train(worker, models):
        optimizer = shmps.torch.attach(models, worker)
        for model in models.values():
            model(torch.ones(1, 6), 0).sum().backward()
        models.zero_grad(set_to_none)
        run(models, optimizer.batches(loader()), optimizer.step)
        before = worker.size("keyed.rows.weight").rows
        models.keyed.eval().rows(torch.tensor([77, 78])).sum().backward()
        optimizer.step()
        return before, worker.size("keyed.rows.weight").rows

    def make(keyed):
        return torch.manual_seed(0) and Lookups(keyed)

    models, plain = nn.ModuleDict({"keyed": make(True), "fixed": make(False)}), nn.ModuleDict({"plain": make(False)})
    tables = shmps.torch.tables(models, shmps.Adagrad(0.05, initial_state=0.1))
    assert [tables[f"{name}.rows.weight"].rows for name in models] == [None, 30]
    before, after = shmps.launch(train, tables, args=(models,), workers=2, out=tmp_path / "run").returns[0]
    torch.sparse.check_sparse_tensor_invariants.disable()
    run(plain, loader(), stepping(torch.optim.Adagrad(plain.parameters(), 0.05, initial_accumulator_value=0.1)))
    x = loader().dataset.tensors[0]
    shmps.torch.load(models, tmp_path / "run").eval()
    (copied := make(True)).load_state_dict(models.keyed.state_dict())
    for model in (*models.values(), copied):
        torch.testing.assert_close(model(x, 0), plain.plain(x, 0), atol=1e-5, rtol=1e-4)
    assert before == after > 10 and not models.keyed.rows(torch.tensor(77)).any()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_batch_norm_statistics_are_shared_and_counted(mode):
    def train(worker, model):
        optimizer = shmps.torch.attach(model, worker)
        for _ in range(60):
            model(torch.tensor([[-1.0], [1.0]]) + 4 * worker.rank).sum().backward()
            optimizer.step()
            worker.barrier()

    model = nn.BatchNorm1d(1)
    result = shmps.launch(train, shmps.torch.tables(model, shmps.SGD(0.0)), args=(model,), workers=2, mode=mode)
    shmps.torch.load(model, result.snapshot)
    assert model.num_batches_tracked.item() == (60 if mode == "sync" else 120)
    assert model.running_mean.item() == pytest.approx(2, abs=0.1) and model.running_var.item() == pytest.approx(
        2, abs=0.01
    )
