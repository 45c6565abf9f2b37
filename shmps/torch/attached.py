"""A module whose parameters are a job's tables."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shmps.errors import InputError
from shmps.torch.buffers import Buffers
from shmps.torch.embeddings import Keyed, embed, embed_bags
from shmps.torch.loaders import Dealing, Shares
from shmps.torch.lookups import LiveRows
from shmps.torch.parts import ATTACHED, Part, check_against, parts_of
from shmps.torch.rates import Rates

if TYPE_CHECKING:
    from shmps.runtime.worker import Worker

_FORWARDS: dict[Any, Any] = {nn.Embedding.forward: embed, nn.EmbeddingBag.forward: embed_bags}


def attach(model: nn.Module, worker: "Worker") -> "Attached":
    """Gives the model the tables' weights, now and after each step. Use the result as you would a torch optimizer."""
    nn.Parameter.data = property(_counted_data, torch.Tensor.data.__set__)  # type: ignore[assignment,attr-defined]
    return Attached(model, worker)


def _counted_data(parameter: nn.Parameter) -> torch.Tensor:
    """torch's own `.data` hides writes from the version counter, which is how `step` finds them."""
    return parameter.detach() if parameter in ATTACHED else super(nn.Parameter, parameter).data


def _tensor_on(array: Any) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors; `step` looks for writes instead
        return torch.from_numpy(array)


class Attached(torch.optim.Optimizer):
    """It is an `Optimizer` only so that torch's schedulers take it. That class's set-up would import the compiler."""

    def __init__(self, model: nn.Module, worker: "Worker") -> None:
        self._worker = worker
        self._rows: int | None = None  # that `batches` gave out since the last step
        specs, self._sync = worker._session.specs, worker._sync
        parts = check_against(
            parts_of(model), {name: spec.form[:2] for name, spec in specs.items()}, "the job's tables"
        )
        for name in sorted({name for name, spec in specs.items() if spec.role} - {part.name for part in parts}):
            raise InputError(f"the job has the table {name!r}, which is not in the model")
        self._parameters = [part for part in parts if part.kind != "buffer"]
        trained = [part for part in self._parameters if specs[part.name].role != "kept"]
        self._frozen = [part for part in self._parameters if specs[part.name].role == "kept"]
        self._dense = [(part.name, part.tensor) for part in trained if part.kind == "dense"]
        sparse = {part.name: self._connect_rows(part) for part in self._parameters if part.kind != "dense"}
        self._sparse = {part.name: sparse[part.name] for part in trained if part.name in sparse}
        for part in self._parameters:
            self._share(part, specs[part.name].role != "kept")
        self._stamps = self._stamp()
        self._buffers = Buffers(worker, [part for part in parts if part.kind == "buffer"], self._sync)
        self._rates = Rates(worker, trained)
        self.param_groups, self.defaults, self.state = self._rates.groups, {}, {}  # type: ignore[assignment]
        self._least_rows = 1 + any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())
        self._constants = [(part, part.tensor._version) for part in parts_of(model) if part.name not in specs]
        self._keep_generator()

    def _connect_rows(self, part: Part) -> LiveRows:
        rows = LiveRows(self._worker, part.name, part.tensor, part.kind == "keyed")
        for module, _ in part.owners:
            if isinstance(module, Keyed):
                module.source = rows
            elif forward := _FORWARDS.get(type(module).forward):
                module.forward = partial(forward, rows, module)
        return rows

    def _share(self, part: Part, trained: bool) -> None:
        """Sync tables change only during a step. In the other modes a worker has its own copy of the dense ones."""
        name, parameter, worker = part.name, part.tensor, self._worker
        if any(getattr(module, "max_norm", None) for module, _ in part.owners):
            raise InputError(f"{name!r} has a max_norm, which would write to the shared weights")
        if part.kind != "keyed":
            own = trained and part.kind == "dense"
            parameter.data = _tensor_on(
                worker.weights(name) if own else worker._session.image.tables[name].tensors()["weights"]
            )
        parameter.grad, ATTACHED[parameter] = None, True

    def _keep_generator(self) -> None:
        """For dropout in a loop without `batches`. A model that never draws can resume on any number of workers."""
        saved, first = self._worker._record.get("kept", {}).get("torch"), torch.get_rng_state()
        if saved is not None:
            torch.set_rng_state(torch.from_numpy(saved))
        self._worker._keepers["torch"] = lambda: None if (now := torch.get_rng_state()).equal(first) else now.numpy()

    def _stamp(self) -> list[tuple[int, int]]:
        return [(part.tensor._version, part.tensor.data_ptr()) for part in self._parameters]

    def step(self, weight: float | None = None) -> None:  # type: ignore[override]
        """Pushes all gradients as one request, steps, refreshes the parameters and clears the gradients.

        `weight` is this worker's share of a sync mean: by default the rows that `batches` gave it, or else 1.
        """
        self._check_parameters()
        self._rates.send(self)
        pushes, ids, offsets, pools = dict[str, Any](), dict[str, Any](), dict[str, Any](), dict[str, Any]()
        for name, parameter in self._dense:
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                pushes[name] = (gradient.to_dense() if gradient.is_sparse else gradient).detach().numpy()
        for name, rows in self._sparse.items():
            if taken := rows.take():
                (ids[name], offsets[name], pools[name], _), pushes[name] = taken
        self._buffers.add_changes(pushes)
        weight, self._rows = next(each for each in (weight, self._rows, 1) if each is not None), None
        if pushes:
            self._worker.push(pushes, ids=ids or None, offsets=offsets or None, pool=pools or None)
        self._worker.step(weight)
        self._buffers.refresh()

    def _check_parameters(self) -> None:
        if (stamps := self._stamp()) != self._stamps:
            name = next(
                part.name
                for part, *both in zip(self._parameters, stamps, self._stamps, strict=True)
                if both[0] != both[1]
            )
            raise InputError(f"parameter {name!r} was changed after attach, but only the job may: use worker.set")
        for part, version in self._constants:
            if getattr(*part.owners[0])._version != version or getattr(*part.owners[0]) is not part.tensor:
                raise InputError(
                    f"buffer {part.name!r} changes, but no table can hold its first value: make that finite"
                )
        for part in self._frozen:
            if part.tensor.grad is not None:
                raise InputError(f"parameter {part.name!r} has no optimizer: freeze it only after making the tables")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients so far. There is no need for it after a step."""
        for part in self._parameters:
            part.tensor.grad = None

    def batches(self, loader: Any, epochs: int = 1, *, call: int | None = None) -> Iterator[Any]:
        """This worker's share of each of a DataLoader's batches. After a resume it goes on where it was."""
        self._worker._keepers.pop("torch", None)  # each batch seeds the generator
        return self._counted(Dealing(self._worker, loader, epochs, call, self._least_rows).shares())

    def _counted(self, shares: Shares) -> Iterator[Any]:
        """Batches that were only scored have no part in a step's weight."""
        for batch, rows in shares:
            if torch.is_grad_enabled():
                self._rows = (self._rows or 0) + rows
            yield batch
            if self._rows is not None and all(part.tensor.grad is None for part in self._parameters):
                self._rows = None

    def register_step_pre_hook(self, hook: Any) -> Any:
        raise InputError("this optimizer takes no hooks: call the function beside step()")

    register_step_post_hook = register_step_pre_hook

    def state_dict(self) -> dict[str, Any]:
        raise InputError("the optimizer's state is in the job's checkpoints: give the job out=RUN")
