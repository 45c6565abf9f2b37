"""LLVM code for vectors.py. Only the compiler's process imports this."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from shmps.kernels.lowering import INT, call_named, splat, to_pointer

FLOAT = ir.FloatType()


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(FLOAT, kind.width)))


def _vector_among(arguments: Any) -> Any:
    return next((argument for argument in arguments if isinstance(argument, VectorType)), None)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code for `emit(builder, *vectors)`, with scalar arguments spread over the lanes."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        width = _vector_among(signature.args).width
        vectors = (
            value
            if isinstance(kind, VectorType)
            else splat(builder, context.cast(builder, value, kind, types.float32), width)
            for value, kind in zip(values, signature.args, strict=True)
        )
        return emit(builder, *vectors)

    return codegen


def _typed(emit: Callable[..., Any], *arguments: Any) -> Any:
    return _vector_among(arguments)(*arguments), _lanewise(emit)


def _register_operator(function: Any, instruction: str) -> None:
    def generic(_: Any, arguments: Any, keywords: Any) -> Any:
        vector = _vector_among(arguments)
        return vector and vector(*arguments)

    infer_global(function)(type("VectorOperator", (AbstractTemplate,), {"generic": generic}))
    codegen = _lanewise(lambda builder, left, right: getattr(builder, instruction)(left, right))
    for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *pair)(codegen)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _register_operator(getattr(operator, _name), _instruction)
    _register_operator(getattr(operator, "i" + _name), _instruction)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda b, *values: call_named(b, f"llvm.{name}.v{values[0].type.count}f32", values[0].type, *values)


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    # A width of zero occurs in branches that a constant rules out, and these must still type.
    kind = VectorType(max(width.literal_value, 1))
    return kind(width), lambda context, *_: context.get_value_type(kind)(None)


@intrinsic
def load(_: Any, start: Any, like: Any) -> Any:
    return like(types.int64, like), lambda _, b, __, values: b.load(to_pointer(b, values[0], values[1].type), align=4)


@intrinsic
def store(_: Any, start: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], to_pointer(builder, values[0], values[1].type), align=4)
        return context.get_dummy_value()

    return types.none(types.int64, vector), codegen


@intrinsic
def stream(_: Any, start: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = builder.store(values[1], to_pointer(builder, values[0], values[1].type), align=64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))
        return context.get_dummy_value()

    return types.none(types.int64, vector), codegen


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return _typed(_llvm("sqrt"), vector)


@intrinsic
def power(_: Any, vector: Any, exponent: Any) -> Any:
    return _typed(_llvm("pow"), vector, exponent)


@intrinsic
def fused(_: Any, left: Any, right: Any, added: Any) -> Any:
    return _typed(_llvm("fmuladd"), left, right, added)


@intrinsic
def at_least(_: Any, vector: Any, bound: Any) -> Any:
    return _typed(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x), vector, bound)


@intrinsic
def at_most(_: Any, vector: Any, bound: Any) -> Any:
    return _typed(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), y, x), vector, bound)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        # Halving, not llvm.vector.reduce.fadd: that is either serial or in an order of the CPU's choice.
        lanes = value.type.count
        while lanes > 1:
            half = (lanes + 1) // 2
            picks = ir.VectorType(INT, half)
            low, high = (
                builder.shuffle_vector(value, value.type(None), picks(list(range(at, at + half)))) for at in (0, half)
            )
            value, lanes = builder.fadd(low, high), half
        return builder.extract_element(value, INT(0))

    return types.float32(vector), _lanewise(emit)


def _bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(INT, value.type.count))


@intrinsic
def widest(_: Any, largest: Any, vector: Any) -> Any:
    def emit(builder: Any, largest: Any, value: Any) -> Any:
        # As integers, magnitudes keep their order and NaN sorts above infinity.
        old, new = _bits(builder, largest), _bits(builder, _llvm("fabs")(builder, value))
        return builder.bitcast(builder.select(builder.icmp_signed(">", new, old), new, old), value.type)

    return _typed(emit, largest, vector)


@intrinsic
def peak(_: Any, magnitudes: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        name = f"llvm.vector.reduce.smax.v{value.type.count}i32"
        return builder.bitcast(call_named(builder, name, INT, _bits(builder, value)), FLOAT)

    return types.float32(magnitudes), _lanewise(emit)
