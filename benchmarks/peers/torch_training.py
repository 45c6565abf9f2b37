"""Plain PyTorch on the adapter's cases: DDP on gloo, Hogwild, and one process with two threads."""

import tempfile
import time
from collections.abc import Callable

import torch
from torch import distributed, nn

from benchmarks.harness import Figures
from benchmarks.peers.pair import PROCESSES, pair_steps_per_second
from benchmarks.timing import steps_per_second
from benchmarks.torch_cases import CASES, make_step

UNIT = "rows/s"


def updater(model: nn.Module, name: str, shared: bool = False) -> Callable[[], None]:
    """Fused wherever torch has it, which is not for sparse gradients."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    sparse = [module.weight for module in model.modules() if getattr(module, "sparse", False)]
    dense = [each for each in model.parameters() if not any(each is table for table in sparse)]
    kind = getattr(torch.optim, CASES[name].optimizer)
    optimizers = [kind(dense, lr=1e-3, fused=True), *([kind(sparse, lr=1e-3)] if sparse else [])]
    for optimizer in optimizers if shared and sparse else ():
        optimizer.share_memory()

    def update() -> None:
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return update


def ddp(name: str) -> Figures:
    def of_rank(rank: int) -> Callable[[], None]:
        distributed.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=PROCESSES, rank=rank)
        model = case.model()
        torch.manual_seed(rank)
        tuning = {"gradient_as_bucket_view": True, "broadcast_buffers": False, "init_sync": False}
        return make_step(case, nn.parallel.DistributedDataParallel(model, **tuning), case.batch, updater(model, name))

    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        return {UNIT: case.batch * pair_steps_per_second(of_rank)}


def hogwild(name: str) -> Figures:
    def of_rank(rank: int) -> Callable[[], None]:
        torch.manual_seed(rank)
        return make_step(case, model, case.batch, update)

    case = CASES[name]
    update = updater(model := case.model().share_memory(), name, shared=True)
    return {UNIT: case.batch * pair_steps_per_second(of_rank)}


def threads(name: str) -> Figures:
    torch.set_num_threads(PROCESSES)
    model, batch = CASES[name].model(), PROCESSES * CASES[name].batch
    return {UNIT: batch * steps_per_second(make_step(CASES[name], model, batch, updater(model, name)), time.monotonic)}
