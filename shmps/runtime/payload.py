"""The user's function and arguments, on their way to the workers. Large arrays are stored once, and not copied."""

import io
import marshal
import pickle
import sys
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
    argument_buffers: int  # the first so many; the rest came with the function


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle would drop the file's name, and tracebacks their source lines
            return marshal.loads, (marshal.dumps(value),)
        # NumPy hands over only a plain contiguous array's memory, and would copy any other into the pickle.
        if type(value) in (np.ndarray, np.memmap) and value.nbytes >= LARGE_BYTES:
            return np.asarray(value, order="A" if value.flags.forc else "C").__reduce_ex__(5)
        return super().reducer_override(value)


class Payload:
    """Pickled before any process starts, so that what cannot be sent is refused at once."""

    def __init__(self, function: Any, args: Any) -> None:
        if not callable(function):
            raise InputError(f"the job's function must be callable, not {type(function).__name__}")
        if not isinstance(args, tuple | list):
            raise InputError(f"args must be a tuple, not {type(args).__name__}")
        self._stream, self._buffers = io.BytesIO(), list[memoryview]()
        pickler = _Pickler(self._stream, protocol=5, buffer_callback=self._take)
        try:
            pickler.dump(tuple(args))
            self._argument_buffers = len(self._buffers)
            pickler.dump(function)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"the job's function or args cannot be sent to a worker: {error}") from error

    def _take(self, buffer: pickle.PickleBuffer) -> bool:
        self._buffers.append(buffer.raw())
        return False

    @property
    def size(self) -> int:
        return self._stream.tell() + sum(map(len, self._buffers))

    def digest(self) -> str:
        """Of the arrays among the arguments: the data that a resumed job must find unchanged."""
        digest = xxh3_128()
        for buffer in self._buffers[: self._argument_buffers]:
            digest.update(buffer)
        return digest.hexdigest()

    def store(self, arena: Arena) -> Packed:
        return Packed(arena.add(self._stream.getbuffer()), list(map(arena.add, self._buffers)), self._argument_buffers)


def unpack(arena: Arena, fields: tuple[Any, ...], read_only: bool = False) -> tuple[Any, tuple[Any, ...]]:
    """Large arguments are read-only, or all. The function's own arrays are copied only if it writes to them."""
    global unpacking
    packed, (shared, own) = Packed(*fields), arena.views()
    buffers = [
        bytearray(shared[start : start + size])
        if size < LARGE_BYTES and not (read_only and index < packed.argument_buffers)
        else (shared if index < packed.argument_buffers else own)[start : start + size]
        for index, (start, size) in enumerate(packed.buffers)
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
