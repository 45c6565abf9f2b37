"""The `param_groups` through which torch's schedulers, or a program, change the tables' learning rates."""

import gc
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from shmps.errors import InputError
from shmps.torch.parts import Part

if TYPE_CHECKING:
    from shmps.runtime.worker import Worker


class Rates:
    """One group for each optimizer."""

    def __init__(self, worker: "Worker", parts: list[Part]) -> None:
        self._worker, self._session, by_optimizer = worker, worker._session, dict[int, dict[str, Any]]()
        for part in parts:
            optimizer = self._session.specs[part.name].optimizer
            rate = optimizer.rate(1) if callable(optimizer.rate) else optimizer.rate
            group = by_optimizer.setdefault(id(optimizer), {"params": [], "names": [], "lr": rate})
            group["params"].append(part.tensor)
            group["names"].append(part.name)
        self.groups = list(by_optimizer.values())
        self._sent, self._resumed = [group["lr"] for group in self.groups], worker.steps > 0

    def send(self, optimizer: object) -> None:
        if self._resumed:
            self._resumed = False
            self._check_schedulers(optimizer)
        for number, group in enumerate(self.groups):
            if group["lr"] != self._sent[number]:
                self._sent[number] = group["lr"]
                for name in group["names"]:
                    self._worker.set_lr(name, group["lr"])

    def _check_schedulers(self, optimizer: object) -> None:
        """A resumed function makes its scheduler anew, which would quietly start the schedule again."""
        if not any("initial_lr" in group for group in self.groups):
            return
        self._sent = [None] * len(self.groups)
        saved = [self._session.image.tables[group["names"][0]].header.lr for group in self.groups]
        if all(rate < 0 or rate == group["lr"] for rate, group in zip(saved, self.groups, strict=True)):
            return
        schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        if all(each.last_epoch <= 0 for each in schedulers if getattr(each, "optimizer", None) is optimizer):
            raise InputError(
                f"the job resumes at step {self._worker.steps}, but its scheduler is at its start: first step it "
                "as often as it had been by then, or use a schedule of shmps's"
            )
