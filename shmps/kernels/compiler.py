"""Turns kernels into object code. Runs as a process of its own, so that nothing else pays for importing numba."""

import gc
import inspect
import pickle
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any, cast

import llvmlite.binding as llvm
import numba

from shmps.kernels import lowering, primitives, vector_lowering, vectors
from shmps.kernels.fingerprint import names_used
from shmps.kernels.wrappers import wrap
from shmps.structs import Struct

_LOWERINGS = {primitives.__name__: lowering, vectors.__name__: vector_lowering}
_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean, None: numba.none}
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_dispatchers: dict[Any, Any] = {}


def _translate(value: Any, constants: dict[str, Any]) -> Any:
    """What a global name stands for inside a kernel."""
    if isinstance(value, type) and issubclass(value, Struct):
        return lowering.struct_namespace(cast(Any, value))
    if isinstance(value, FunctionType) and value.__module__ in _LOWERINGS:
        return getattr(_LOWERINGS[value.__module__], value.__name__)
    return _dispatcher(value, constants, inline=True) if hasattr(value, "is_helper") else value


def _dispatcher(function: FunctionType, constants: dict[str, Any], inline: bool) -> Any:
    scope = {name: _translate(value, constants) for name, value in names_used(function, constants).items()}
    # Kernels that give a helper the same meaning share one compilation of it.
    key = (function, *(id(value) for value in scope.values()))
    if key not in _dispatchers:
        scope["__name__"] = function.__module__
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
        _dispatchers[key] = numba.njit(forceinline=inline, **_OPTIONS)(copy)
    return _dispatchers[key]


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    dtype, axes = annotation.__metadata__
    return numba.types.Array(getattr(numba, dtype), axes, "C")


def compile_kernel(function: FunctionType, constants: dict[str, Any]) -> bytes:
    kinds = {name: _numba_type(hint) for name, hint in inspect.get_annotations(function, eval_str=True).items()}
    signature = kinds.pop("return")(*kinds.values())
    dispatcher = _dispatcher(function, constants, inline=False)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature.args]
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    module.link_in(llvm.parse_assembly(str(wrap(compiled, function.__name__))))
    module.get_function(compiled.fndesc.mangled_name).add_function_attribute("noinline")
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in ("from_python", "from_c"):
            symbol.linkage = "internal"
    return _optimize_and_emit(module)


def _optimize_and_emit(module: Any) -> bytes:
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, reloc="pic", codemodel="small"
    )
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.slp_vectorization = True
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def main() -> None:
    """Answers each pickled kernel with its object code or the text of its error, until the other end goes."""
    connection = Connection(int(sys.argv[1]))
    llvm.initialize_native_asmparser()
    gc.disable()  # it would only cost time, in a process that lives for seconds
    with suppress(EOFError, ConnectionError):
        while message := connection.recv_bytes():
            try:
                kernel = pickle.loads(message)
                answer: bytes | str = compile_kernel(kernel.source, kernel.constants)
            except Exception:
                answer = traceback.format_exc()
            connection.send(answer)


if __name__ == "__main__":
    main()
