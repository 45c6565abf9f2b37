"""The user's function and arguments, on their way to the workers. Large arrays are stored once, and not copied."""

import importlib
import io
import itertools
import marshal
import pickle
import sys
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from xxhash import xxh3_128

from shmps.errors import InputError
from shmps.memory import Arena, Span

LARGE_BYTES = 1 << 16
unpacking = False


class Packed(NamedTuple):
    pickles: Span
    buffers: list[Span]
    shared: list[bool]  # for each: whether it is an array among the arguments, and so read-only


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    tensors: dict[int, bool]  # torch's, which cannot be read-only, by address: whether it is data and no parameter

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle would drop the file's name, and tracebacks their source lines
            return marshal.loads, (marshal.dumps(value),)
        # NumPy hands over only a plain contiguous array's memory, and would copy any other into the pickle.
        if type(value) in (np.ndarray, np.memmap) and value.nbytes >= LARGE_BYTES:
            return np.asarray(value, order="A" if value.flags.forc else "C").__reduce_ex__(5)
        if (torch := sys.modules.get("torch")) and type(value) in (torch.Tensor, torch.nn.Parameter):
            with suppress(TypeError, RuntimeError):  # sparse, or of a type or on a device that NumPy lacks
                array = value.detach().numpy()
                if LARGE_BYTES <= array.nbytes <= value.untyped_storage().nbytes() and not vars(value):
                    self.tensors[(array := np.ascontiguousarray(array)).ctypes.data] = type(value) is torch.Tensor
                    return _tensor, (array, type(value) is not torch.Tensor, value.requires_grad)
        return super().reducer_override(value)


def _tensor(array: Any, is_parameter: bool, requires_grad: bool) -> Any:
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


class Payload:
    """Pickled before any process starts, so that what cannot be sent is refused at once."""

    def __init__(self, function: Any, args: Any) -> None:
        if not callable(function):
            raise InputError(f"the job's function must be callable, not {type(function).__name__}")
        if not isinstance(args, tuple | list):
            raise InputError(f"args must be a tuple, not {type(args).__name__}")
        self._stream, self._buffers = io.BytesIO(), list[memoryview]()
        pickler = _Pickler(self._stream, protocol=5, buffer_callback=self._take)
        pickler.tensors = {}
        try:
            pickler.dump(tuple(args))
            arguments = len(self._buffers)
            pickler.dump(function)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"the job's function or args cannot be sent to a worker: {error}") from error
        starts = [np.frombuffer(buffer, np.uint8).ctypes.data for buffer in self._buffers[:arguments]]
        self._shared = [start not in pickler.tensors for start in starts] + [False] * (len(self._buffers) - arguments)
        self._tensors = [pickler.tensors.get(start, False) for start in starts]

    def _take(self, buffer: pickle.PickleBuffer) -> bool:
        self._buffers.append(buffer.raw())
        return False

    @property
    def size(self) -> int:
        return self._stream.tell() + sum(map(len, self._buffers))

    def digests(self) -> dict[str, str]:
        """Of the arrays and large tensors among the arguments: the data that a resumed job must find unchanged."""
        found = {"data in args": self._digest(self._shared)}
        return found | ({"tensors in args": self._digest(self._tensors)} if any(self._tensors) else {})

    def _digest(self, chosen: list[bool]) -> str:
        digest = xxh3_128()
        for buffer in itertools.compress(self._buffers, chosen):
            digest.update(buffer)
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        """For another host."""
        return vars(self) | {"_buffers": [np.frombuffer(buffer, np.uint8) for buffer in self._buffers]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _buffers=[array.data for array in state["_buffers"]])

    def again(self, stack: object) -> "Payload":
        """What a host opens, if there is nothing to open."""
        return self

    def store(self, arena: Arena) -> Packed:
        return Packed(arena.add(self._stream.getbuffer()), list(map(arena.add, self._buffers)), self._shared)


def unpack(arena: Arena, fields: tuple[Any, ...], read_only: bool = False) -> tuple[Any, tuple[Any, ...]]:
    """Large arguments are read-only, or all. Tensors and the function's own arrays are copied if it writes."""
    global unpacking
    packed, (shared, own) = Packed(*fields), arena.views()
    buffers = [
        bytearray(shared[start : start + size])
        if size < LARGE_BYTES and not (read_only and is_shared)
        else (shared if is_shared else own)[start : start + size]
        for (start, size), is_shared in zip(packed.buffers, packed.shared, strict=True)
    ]
    unpickler = pickle.Unpickler(io.BytesIO(arena.read(*packed.pickles)), buffers=buffers)
    unpacking = True
    args, function = unpickler.load(), unpickler.load()
    unpacking = False
    _stand_in_for_main(function)
    return function, args


def _stand_in_for_main(function: Any) -> None:
    """The user's script is not run again here. Its functions must still be found by the worker's own children."""
    names = getattr(function, "__globals__", {})
    if names.get("__name__") == "__main__":
        vars(sys.modules["__main__"]).update({name: value for name, value in names.items() if name != "__builtins__"})


def pickle_value(value: Any, refusal: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{refusal}: {error}") from error
