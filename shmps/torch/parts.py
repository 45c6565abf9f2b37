"""A module's parameters and buffers, and the table that stands for each. A table has its tensor's name."""

import dataclasses
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shmps.errors import InputError
from shmps.optimizers import Optimizer, Sum
from shmps.tables.specs import MOST_EXACT_INTEGER, Dense, Sparse, TableSpec
from shmps.torch.embeddings import Keyed

_CARRIED = Sum()  # of what is stored and never trained
ATTACHED: Any = WeakIdKeyDictionary()  # the parameters that are views on a job


class Part(NamedTuple):
    name: str
    tensor: torch.Tensor
    kind: str  # "buffer", or the kind of a parameter's table
    owners: list[tuple[nn.Module, str]]  # several, if it is tied

    @property
    def table_shape(self) -> tuple[str, tuple[int, ...]]:
        return "dense" if self.kind == "buffer" else self.kind, tuple(self.tensor.shape)


def parts_of(model: nn.Module) -> list[Part]:
    """A tied tensor comes once, under its first name."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    found: dict[int, Part] = {}
    for path, module in model.named_modules():
        for attribute, tensor, kind in _own_tensors(module):
            part = found.setdefault(id(tensor), Part(f"{path}.{attribute}".lstrip("."), tensor, kind, []))
            part.owners.append((module, attribute))
            if kind == "dense":  # also a sparse embedding that is tied to another layer
                found[id(tensor)] = part._replace(kind=kind)
    for part in found.values():
        _check(part)
    return list(found.values())


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, str]]:
    is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    of_weight = "keyed" if isinstance(module, Keyed) else "fixed" if is_sparse else "dense"
    for attribute, parameter in module._parameters.items():
        if parameter is not None:
            yield attribute, parameter, of_weight if attribute == "weight" else "dense"
    for attribute, buffer in module._buffers.items():
        if buffer is not None and attribute not in module._non_persistent_buffers_set:
            yield attribute, buffer, "buffer"


def _check(part: Part) -> None:
    tensor, what = part.tensor, f"{'buffer' if part.kind == 'buffer' else 'parameter'} {part.name!r}"
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"{what} has no shape yet: run the model once first")
    if not tensor.is_cpu:
        raise InputError(f"{what} is on {tensor.device}, and must be on the CPU")
    if part.kind != "buffer" and tensor.dtype != torch.float32:
        raise InputError(f"{what} is {tensor.dtype}, and must be torch.float32")


def is_constant(part: Part) -> bool:
    """A buffer that no table could hold, such as a mask of infinities. It stays as the module made it."""
    tensor = part.tensor
    if part.kind != "buffer" or not tensor.numel():
        return False
    if tensor.is_complex() or tensor.layout != torch.strided:
        return True
    return not tensor.double().abs().max() <= (1e19 if tensor.is_floating_point() else MOST_EXACT_INTEGER)


def check_against(parts: list[Part], shapes: Mapping[str, tuple[str, tuple[int, ...]]], where: str) -> list[Part]:
    """Gives the parts that have a table, by the kind and shape of each."""
    for part in parts:
        if (found := shapes.get(part.name)) is None and not is_constant(part):
            raise InputError(f"the model has {part.name!r}, which is not in {where}")
        if found and found != part.table_shape:
            wanted, has = (f"{kind} {shape}" for kind, shape in (part.table_shape, found))
            raise InputError(f"{part.name!r} is {wanted} in the model, and {has} in {where}")
    return [part for part in parts if part.name in shapes]


def tables(model: nn.Module, optimizer: Optimizer | Mapping[str, Optimizer]) -> dict[str, TableSpec]:
    """The tables for `shmps.launch`, which start from the model's present values.

    `optimizer` may be a dict from names or patterns, such as "embedding.*", of which the first match counts.
    A `clip_norm` is of all the gradients together, as in `torch.nn.utils.clip_grad_norm_`.
    """
    rules = dict(optimizer) if isinstance(optimizer, Mapping) else {"*": optimizer}
    parts, made = [part for part in parts_of(model) if not is_constant(part)], {}
    for pattern, rule in rules.items():
        if not isinstance(rule, Optimizer):
            raise InputError(f"the optimizer must be one of shmps's, such as shmps.Adam(1e-3), not {type(rule)}")
        if pattern != "*" and not any(_matches(part, pattern) for part in parts):
            raise InputError(f"{pattern!r} matches no parameter of the model")
        rules[pattern] = dataclasses.replace(rule, joint_norm=True) if rule.clip_norm else rule
    for part in parts:
        trained = part.kind != "buffer" and part.tensor.requires_grad
        chosen = next((rule for pattern, rule in rules.items() if _matches(part, pattern)), None)
        if trained and chosen is None:
            raise InputError(f"parameter {part.name!r} has no optimizer: add '*' for all the rest")
        try:
            made[part.name] = _table(part, chosen if trained and chosen else _CARRIED, "trained" if trained else "kept")
        except InputError as error:
            raise InputError(f"{part.name!r}: {error}") from None
    return made


def _matches(part: Part, pattern: str) -> bool:
    name = part.name
    return part.kind != "buffer" and (name == pattern or name.startswith(f"{pattern}.") or fnmatchcase(name, pattern))


def _table(part: Part, optimizer: Optimizer, role: str) -> TableSpec:
    shared: dict[str, Any] = {"optimizer": optimizer, "reduce": "mean", "role": role}
    module, shape = part.owners[0][0], tuple(part.tensor.shape)
    if isinstance(module, Keyed) and part.kind == "keyed":
        if module.source is not None:
            raise InputError("it has rows already: make the tables from a new model, and give start_from=RUN")
        return Sparse(shape[1], init=module.init, admit=module.admit, max_bytes=module.max_bytes, **shared)
    values = part.tensor.detach().float().numpy()
    return (
        Sparse(shape[1], shape[0], init=values, **shared)
        if part.kind == "fixed"
        else Dense(shape, init=values, **shared)
    )
