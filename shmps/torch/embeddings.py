"""Embeddings with no vocabulary, and the forward passes that torch's own sparse ones get in a job."""

from typing import Any

import numpy as np
import torch
from torch import nn

from shmps.errors import InputError
from shmps.initializers import Gaussian
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.specs import Form, Sparse
from shmps.tables.storage import as_ids
from shmps.torch.lookups import SavedRows, Source

_INIT = Gaussian(0, 0.01)


def _ids(given: Any) -> Any:
    return as_ids(given.detach().numpy() if isinstance(given, torch.Tensor) else given)


def embed(source: Source, module: Any, input: Any) -> torch.Tensor:
    return source.rows(_ids(input), module.training, module.padding_idx)


def embed_bags(source: Source, module: Any, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
    ids = _ids(input)
    if ids.ndim != (2 if offsets is None else 1):
        raise InputError("a bag embedding takes a row of ids for each bag, or one row of ids with offsets")
    if offsets is None:
        edges = np.arange(len(ids) + 1) * ids.shape[1]
    else:
        edges = np.append(_ids(offsets), np.full(int(not module.include_last_offset), ids.size))
    ids, mode = ids.ravel(), module.mode
    plain = mode != "max" and per_sample_weights is None and module.padding_idx is None
    if plain and (pooled := source.bags(ids, edges, mode, module.training)) is not None:
        return pooled
    rows, places, padding = source.rows(ids, module.training, module.padding_idx), torch.arange(len(ids)), None
    if module.padding_idx is not None and len(found := np.flatnonzero(ids == module.padding_idx)):
        places[found] = padding = int(found[0])
    shares = None if per_sample_weights is None else per_sample_weights.reshape(-1)
    return nn.functional.embedding_bag(
        places,
        rows,
        torch.from_numpy(edges),
        mode=mode,
        per_sample_weights=shares,
        include_last_offset=True,
        padding_idx=padding,
    )


class Keyed(nn.Module):
    """Its rows are in a job or a loaded run. `weight` is empty: it names the table, and can be frozen."""

    padding_idx = None

    def __init__(self, embedding_dim: int, *, init: Any = _INIT, admit: int = 0, max_bytes: int | None = None) -> None:
        super().__init__()
        self.embedding_dim = Sparse(embedding_dim, init=init, admit=admit, max_bytes=max_bytes).dim
        self.init, self.admit, self.max_bytes = init, admit, max_bytes
        self.weight = nn.Parameter(torch.empty(0, self.embedding_dim))
        self.source: Source | None = None

    def extra_repr(self) -> str:
        return str(self.embedding_dim)

    def _source(self) -> Source:
        if self.source is None:
            raise InputError("this embedding has no rows yet: call shmps.torch.attach in a job, or shmps.torch.load")
        return self.source

    def get_extra_state(self) -> dict[str, torch.Tensor]:
        """So that a loaded model's `state_dict` has its rows."""
        if self.source is None:
            return {}
        if not isinstance(self.source, SavedRows):
            raise InputError("a job's embedding has no state_dict: give the job out=RUN, and load a model from that")
        ids, rows = self.source.snapshot[self.source.name]
        return {"ids": torch.tensor(ids.view(np.int64)), "rows": torch.tensor(rows)}

    def set_extra_state(self, state: dict[str, torch.Tensor]) -> None:
        if state:
            tensors = {"ids": state["ids"].numpy().view(np.uint64), "weights": state["rows"].numpy()}
            form = Form("keyed", (0, self.embedding_dim))
            self.source = SavedRows(Snapshot.of({"rows": form}, {"rows": tensors}, {"step": 0, "about": None}), "rows")


class Embedding(Keyed):
    """As `nn.Embedding`, for any 64-bit id. In `eval()` mode an unknown id reads as zeros, and gets no row."""

    def forward(self, input: Any) -> torch.Tensor:
        return embed(self._source(), self, input)


class EmbeddingBag(Keyed):
    """As `nn.EmbeddingBag`, for any 64-bit id."""

    def __init__(self, embedding_dim: int, *, mode: str = "mean", include_last_offset: bool = False, **options: Any):
        super().__init__(embedding_dim, **options)
        if mode not in ("sum", "mean", "max"):
            raise InputError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        return embed_bags(self._source(), self, input, offsets, per_sample_weights)
