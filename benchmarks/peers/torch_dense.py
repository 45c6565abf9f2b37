"""Dense Adam in PyTorch: synchronous through gloo's all-reduce, and asynchronous as Hogwild."""

import tempfile
from collections.abc import Callable

import torch
from torch import distributed

from benchmarks.harness import Figures
from benchmarks.peers.pair import PROCESSES, pair_steps_per_second


def fused_adam(state: torch.Tensor, gradient: torch.Tensor, divisor: torch.Tensor | None = None) -> Callable[[], None]:
    """The fused kernel itself: `torch.optim.Adam(fused=True).step` around it more than doubles a small step's time."""
    weights, mean, square = state
    count = torch.zeros(())
    tensors = [weights], [gradient], [mean], [square], [], [count]
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8, "grad_scale": divisor}

    def step() -> None:
        count.add_(1)
        torch._fused_adam_(*tensors, amsgrad=False, maximize=False, **settings)

    return step


def gloo(size: int) -> Figures:
    def make_step(rank: int) -> Callable[[], None]:
        distributed.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=PROCESSES, rank=rank)
        gradient = torch.randn(size)
        # The kernel turns the sum into the mean in its own pass, and writes it back, so the gradient stays bounded.
        update = fused_adam(torch.zeros(3, size), gradient, divisor=torch.tensor(float(PROCESSES)))

        def step() -> None:
            distributed.all_reduce(gradient)
            update()

        return step

    with tempfile.TemporaryDirectory() as folder:
        return {"gradients/s": pair_steps_per_second(make_step)}


def hogwild(size: int) -> Figures:
    """Both processes update the same weights and moments, with no lock, copy or check."""
    state = torch.zeros(3, size).share_memory_()
    return {"gradients/s": pair_steps_per_second(lambda rank: fused_adam(state, torch.randn(size)))}
