"""Finds a kernel's object code, in this process, in the cache or by compiling it, and links it in."""

import ctypes
import importlib
import pickle
import threading
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from types import FunctionType
from typing import Any, Generic, ParamSpec, TypeVar, cast

import numpy as np

from shmps.cache import folder
from shmps.cache.entries import Entry, turn
from shmps.kernels.fingerprint import source_digest, toolchain

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

CODE = "code"
_FASTCALL = 0x80
_lock = threading.RLock()
_variants: dict[str, "Kernel[Any, Any]"] = {}
object_code: dict[str, bytes] = {}
"""By kernel name. A launcher copies this to its children, so that they need neither the cache nor the compiler."""


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class Kernel(Generic[Parameters, Returned]):
    """A compiled function. It releases the GIL while it runs."""

    def __init__(self, source: Callable[Parameters, Returned], constants: dict[str, Any]) -> None:
        self.source, self.constants = cast(FunctionType, source), constants
        shown = ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in constants.items())
        self.name = f"{source.__module__}.{source.__name__}({shown})"

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.source.__module__, self.source.__name__, self.constants)

    def specialize(self, **constants: Any) -> "Kernel[Parameters, Returned]":
        """The same kernel with other values for some global constants or helpers, in itself and in its helpers."""
        variant = Kernel(self.source, constants)
        return _variants.setdefault(variant.name, variant) if constants else self

    @cached_property
    def digest(self) -> str:
        return source_digest(self.source, self.constants)

    def cache_entry(self) -> Entry:
        return Entry("kernel", {"source": self.digest, **toolchain()})

    def store(self, entry: Entry) -> None:
        """Once built, unless the entry has the code already."""
        if entry.read(CODE) is None:
            entry.write(CODE, object_code[self.name])

    @cached_property
    def function(self) -> Callable[Parameters, Returned]:
        """The built-in function itself, for callers that count nanoseconds."""
        definition = _MethodDefinition(self.source.__name__.encode(), self._link("from_python"), _FASTCALL, None)
        _linked.append(definition)
        create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        function = create(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(definition), np.ndarray, None)
        return cast(Callable[Parameters, Returned], function)

    @cached_property
    def entry(self) -> int:
        """The address by which another kernel can `call` this one, if it takes only integers."""
        return self._link("from_c")

    def _link(self, symbol: str) -> int:
        import llvmlite.binding as llvm

        with _lock:
            build([self])
            builder = llvm.JITLibraryBuilder().add_object_img(object_code[self.name]).add_current_process()
            _linked.append(builder.export_symbol(symbol).link(_linker(), f"kernel{len(_linked)}"))
            return int(_linked[-1][symbol])


_linked: list[Any] = []  # code and definitions stay for the life of the process


@cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def _find(module: str, name: str, constants: dict[str, Any]) -> Any:
    return getattr(importlib.import_module(module), name).specialize(**constants)


def kernel(source: Callable[Parameters, Returned]) -> Kernel[Parameters, Returned]:
    """Makes a module-level function a kernel."""
    return Kernel(source, {})


def _restore(kernels: Iterable[Kernel[Any, Any]]) -> list[Kernel[Any, Any]]:
    """Takes what the cache has, and gives the kernels that are still missing."""
    for wanted in kernels:
        if wanted.name not in object_code:
            with wanted.cache_entry() as entry:
                if code := entry.read(CODE):
                    object_code[wanted.name] = bytes(code)
    return [wanted for wanted in kernels if wanted.name not in object_code]


def build(kernels: Iterable[Kernel[Any, Any]], say: Callable[[str], None] = lambda _: None) -> None:
    """Makes the kernels ready to run, compiling in parallel those that the cache lacks."""
    with _lock:
        if not (missing := _restore(list(dict.fromkeys(kernels)))):
            return
        from shmps.kernels.pool import compile_all

        say(f"compiling {len(missing)} kernels for this CPU" + "; later launches reuse them" * folder.may_change())
        with turn():
            missing = _restore(missing)
            for index, code in compile_all([pickle.dumps(wanted) for wanted in missing]):
                object_code[missing[index].name] = code
                with missing[index].cache_entry() as entry:
                    missing[index].store(entry)
