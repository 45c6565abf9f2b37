"""Between ordinary modules and snapshots, a federated client's weights, or an evolution strategy's vector."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from torch import nn

from shmps.checkpoints import reading
from shmps.errors import InputError
from shmps.snapshots.snapshot import Snapshot
from shmps.torch.buffers import write
from shmps.torch.embeddings import Keyed
from shmps.torch.lookups import SavedRows
from shmps.torch.parts import ATTACHED, Part, check_against, is_constant, parts_of

Module = TypeVar("Module", bound=nn.Module)


def weights(model: nn.Module) -> dict[str, Any]:
    """Copies of the parameters and buffers, as `shmps.federate` takes them and as a client returns them."""
    return {part.name: part.tensor.detach().numpy().copy() for part in _plain_parts(model) if not is_constant(part)}


def vector(model: nn.Module) -> Any:
    """The parameters that are not frozen as one array, such as `shmps.evolve` takes."""
    return np.concatenate([part.tensor.detach().numpy().ravel() for part in _evolved(_plain_parts(model))])


def _plain_parts(model: nn.Module) -> list[Part]:
    for part in (parts := parts_of(model)):
        if part.kind == "keyed":
            raise InputError(f"{part.name!r} has no fixed size, so it cannot be federated or evolved")
    return parts


def _evolved(parts: list[Part]) -> list[Part]:
    return [part for part in parts if part.kind != "buffer" and part.tensor.requires_grad]


def load(model: Module, snapshot: Any, strict: bool = True) -> Module:
    """Copies weights into the model, and gives it back. Unless `strict`, tensors that it lacks are passed over.

    They may be a snapshot, a job's result, a run folder, what `weights` gives, or what `vector` gives.
    """
    source = (
        reading.load(snapshot) if isinstance(snapshot, str | os.PathLike) else getattr(snapshot, "snapshot", snapshot)
    )
    parts = parts_of(model)
    if any(part.tensor in ATTACHED for part in parts):
        raise InputError("this model is attached to a job: load into a new one")
    if (
        isinstance(source, Snapshot)
        and isinstance(source.about, dict)
        and source.about.keys() & {"evolve", "ask and tell"}
    ):
        source = source["theta"]
    if not isinstance(source, Mapping):
        _load_vector(_evolved(parts), np.asarray(source))
        return model
    shapes = _shapes_in(source, parts)
    found = check_against(parts, shapes, "the weights")
    if strict and (extra := shapes.keys() - {part.name for part in found}) and (extra := extra - _aliases(model)):
        raise InputError(f"the weights have {min(extra)!r}, which is not in the model; strict=False passes it over")
    for part in found:
        for module, _ in part.owners:
            if part.kind == "keyed" and isinstance(module, Keyed) and isinstance(source, Snapshot):
                module.source = SavedRows(source, part.name)
        if part.kind != "keyed":
            write(part.tensor, np.asarray(source[part.name]))
    return model


def _aliases(model: nn.Module) -> set[str]:
    """A `state_dict` has each name of a tied tensor."""
    return {
        name for named in (model.named_parameters, model.named_buffers) for name, _ in named(remove_duplicate=False)
    }


def _shapes_in(source: Mapping[str, Any], parts: list[Part]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """An array fits a fixed table as well as a dense one."""
    fixed = {part.name for part in parts if part.kind == "fixed"}
    forms = {name: table.form for name, table in source._image.tables.items()} if isinstance(source, Snapshot) else {}
    return {
        name: forms[name][:2]
        if name in forms and forms[name].kind == "keyed"
        else ("fixed" if name in fixed else "dense", tuple(np.shape(source[name])))
        for name in source
    }


def _load_vector(parts: list[Part], theta: Any) -> None:
    if theta.shape != (size := sum(part.tensor.numel() for part in parts),):
        raise InputError(f"the model has {size:,} parameters to load, and was given an array of shape {theta.shape}")
    at = 0
    for part in parts:
        write(part.tensor, theta[at : (at := at + part.tensor.numel())].reshape(part.tensor.shape))
