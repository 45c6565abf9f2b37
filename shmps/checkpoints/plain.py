"""Plain Python values and NumPy arrays as one safetensors file, which unlike a pickle cannot run code.

The tensor `json` holds the value. Every JSON object in it has one key, which says what it stands for.
"""

import importlib
import json
import sys
from collections import OrderedDict
from typing import Any

import numpy as np
import safetensors.numpy

from shmps.errors import InputError

_COLLECTIONS = {"tuple": tuple, "set": set}


def dumps(value: Any) -> bytes:
    arrays: dict[str, Any] = {}
    text = json.dumps(_encode(value, arrays))
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(text.encode(), np.uint8)})


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
        arrays[name := str(len(arrays))] = np.asarray(value, order="C")
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) is list:
        return [_encode(item, arrays) for item in value]
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16:
        return {"tensor": _encode(value.detach().numpy(), arrays)}
    if type(value) in (dict, OrderedDict):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise InputError(f"it holds {found}; use numbers, text, bytes, lists, tuples, sets, dicts and numeric arrays")


def loads(stored: bytes) -> Any:
    arrays = safetensors.numpy.load(stored)
    readers: dict[str, Any] = _COLLECTIONS | {
        "array": lambda name: arrays[name].copy(),
        "scalar": lambda name: arrays[name][()],
        "tensor": lambda array: importlib.import_module("torch").from_numpy(array),
        "bytes": bytes.fromhex,
        "dict": dict,
    }
    return json.loads(arrays["json"].tobytes(), object_pairs_hook=lambda pairs: readers[pairs[0][0]](pairs[0][1]))
