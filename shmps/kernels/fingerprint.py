"""Digests of everything that shapes a kernel's object code."""

import opcode
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from shmps.cache.versions import sources_digest, version_digest
from shmps.structs import Struct

_LOAD_GLOBAL = opcode.opmap["LOAD_GLOBAL"]  # the module dis would take ten times as long


def names_used(function: FunctionType, constants: dict[str, Any]) -> dict[str, Any]:
    """The globals that a function reads, with `constants` in place of those of the same name."""
    scope, code = function.__globals__, function.__code__
    operations = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    names = (code.co_names[argument >> 1] for operation, argument in operations if operation == _LOAD_GLOBAL)
    assert len(code.co_names) <= 128, "more names than one byte of an instruction can tell apart"
    return {name: constants.get(name, scope[name]) for name in names if name in scope}


def _describe(value: Any, constants: dict[str, Any], seen: dict[Any, Any]) -> Any:
    if isinstance(value, FunctionType):
        if value not in seen:
            used = [(name, _describe(item, constants, seen)) for name, item in names_used(value, constants).items()]
            parts = (_describe(value.__code__, constants, seen), value.__defaults__, used)
            seen[value] = xxh3_128_hexdigest(repr(parts).encode())
        return seen[value]
    if isinstance(value, CodeType):
        inner = [_describe(item, constants, seen) for item in value.co_consts]
        return value.co_name, value.co_code, value.co_names, inner
    if isinstance(value, type) and issubclass(value, Struct):
        return value.FIELDS, value.SIZE
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, frozenset):
        return sorted(value)
    return value.__name__ if isinstance(value, ModuleType) else value


def source_digest(function: FunctionType, constants: dict[str, Any]) -> str:
    """Covers the function, its signature, and every helper, record and constant that it reaches."""
    return xxh3_128_hexdigest(repr((_describe(function, constants, {}), function.__annotations__)).encode())


@cache
def toolchain() -> dict[str, str]:
    """What every kernel depends on."""
    import llvmlite.binding as llvm

    return {
        "compiler": sources_digest(Path(__file__).parent),
        "python": sys.version,
        "numpy": np.__version__,
        "numba": version_digest("numba", "_version.py"),
        "llvmlite": sys.modules["llvmlite"].__version__,
        "cpu": f"{llvm.get_host_cpu_name()} {xxh3_128_hexdigest(llvm.get_host_cpu_features().flatten().encode())}",
    }
