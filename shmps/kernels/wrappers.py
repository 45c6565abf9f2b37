"""The two doors into a compiled kernel: `from_python`, a CPython fast-call function, and `from_c`.

numba's own doors need numba loaded. These need only CPython, and the layout of an array that NumPy 2's ABI fixes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from shmps.kernels.lowering import BYTE, INT, WORD, call_named

OBJECT = BYTE.as_pointer()
DOUBLE = ir.DoubleType()


def wrap(compiled: Any, name: str) -> Any:
    """An LLVM module with the doors to numba's `compiled` result."""
    module = compiled.target_context.create_module("doors")
    _from_python(module, compiled, name)
    if all(kind == types.int64 for kind in compiled.signature.args):
        signature = ir.FunctionType(WORD, [WORD] * len(compiled.signature.args))
        builder = ir.IRBuilder(ir.Function(module, signature, "from_c").append_basic_block())
        result = _run(builder, compiled, builder.function.args)[1]
        builder.ret(result if compiled.signature.return_type == types.int64 else WORD(0))
    return module


def _run(builder: Any, compiled: Any, values: Any) -> Any:
    context, signature = compiled.target_context, compiled.signature
    function = context.declare_function(builder.module, compiled.fndesc)
    return context.call_conv.call_function(builder, function, signature.return_type, signature.args, values)


def _from_python(module: Any, compiled: Any, name: str) -> None:
    function = ir.Function(module, ir.FunctionType(OBJECT, [OBJECT, OBJECT.as_pointer(), WORD]), "from_python")
    builder = ir.IRBuilder(function.append_basic_block())
    context, kinds = compiled.target_context, compiled.signature.args
    ndarray, arguments, count = function.args

    def require(holds: Any, message: str) -> None:
        with builder.if_then(builder.not_(holds), likely=False):
            python = context.get_python_api(builder)
            # numba binds this symbol to the class itself. Without numba it is C's variable, which points to the class.
            kind = _read(builder, python.get_c_object("PyExc_TypeError"), 0, OBJECT)
            python.err_set_string(kind, f"{name}: {message}")
            builder.ret(OBJECT(None))

    require(builder.icmp_signed("==", count, WORD(len(kinds))), f"takes {len(kinds)} arguments")
    values = []
    for index, kind in enumerate(kinds):
        item = builder.load(builder.gep(arguments, [WORD(index)]))
        message = f"argument {index + 1} must be {kind}"
        if isinstance(kind, types.Array):
            require(
                cgutils.is_not_null(builder, call_named(builder, "PyObject_IsInstance", INT, item, ndarray)), message
            )
            require(_is_like(builder, item, kind), message)
            values.append(_unbox_array(context, builder, item, kind))
        elif kind == types.float64:
            values.append(call_named(builder, "PyFloat_AsDouble", DOUBLE, item))
        else:
            word = call_named(builder, "PyLong_AsUnsignedLongLongMask", WORD, item)
            values.append(cgutils.is_not_null(builder, word) if kind == types.boolean else word)
    require(cgutils.is_null(builder, call_named(builder, "PyErr_Occurred", OBJECT)), "a number was expected")

    thread = call_named(builder, "PyEval_SaveThread", OBJECT)
    status, result = _run(builder, compiled, values)
    call_named(builder, "PyEval_RestoreThread", ir.VoidType(), thread)
    require(status.is_ok, "raised an exception")
    builder.ret(_box(context.get_python_api(builder), result, compiled.signature.return_type))


def _read(builder: Any, start: Any, offset: int, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(start, [WORD(offset)]), kind.as_pointer()))


def _is_like(builder: Any, array: Any, kind: Any) -> Any:
    dtype, descriptor = np.dtype(str(kind.dtype)), _read(builder, array, 56, OBJECT)
    checks = [
        builder.icmp_signed("==", _read(builder, array, 24, INT), INT(kind.ndim)),
        builder.trunc(_read(builder, array, 64, INT), ir.IntType(1)),  # the C_CONTIGUOUS flag
        builder.icmp_signed("==", _read(builder, descriptor, 24, BYTE), BYTE(ord(dtype.kind))),
        builder.icmp_signed("!=", _read(builder, descriptor, 26, BYTE), BYTE(ord(">"))),
        builder.icmp_signed("==", _read(builder, descriptor, 40, WORD), WORD(dtype.itemsize)),
    ]
    for check in checks[1:]:
        checks[0] = builder.and_(checks[0], check)
    return checks[0]


def _unbox_array(context: Any, builder: Any, item: Any, kind: Any) -> Any:
    array = context.make_array(kind)(context, builder)
    shape = [_read(builder, _read(builder, item, 32, OBJECT), 8 * axis, WORD) for axis in range(kind.ndim)]
    strides = [WORD(kind.dtype.bitwidth // 8)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    data = _read(builder, item, 16, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


def _box(python: Any, result: Any, kind: Any) -> Any:
    if kind == types.none:
        return python.make_none()
    boxes = {types.int64: python.long_from_longlong, types.float64: python.float_from_double}
    return boxes.get(kind, python.bool_from_bool)(result)
