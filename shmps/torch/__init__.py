"""PyTorch modules on shmps's tables. It uses only torch's Python API."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("shmps.torch needs PyTorch: pip install 'shmps[torch]'") from error

from shmps.torch.attached import Attached, attach
from shmps.torch.embeddings import Embedding, EmbeddingBag
from shmps.torch.loading import load, vector, weights
from shmps.torch.parts import tables

__all__ = ["Attached", "Embedding", "EmbeddingBag", "attach", "load", "tables", "vector", "weights"]
