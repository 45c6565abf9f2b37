"""LLVM code for primitives.py and for `Struct`. Only the compiler's process imports this."""

import platform
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BIT, BYTE, INT, WORD, WIDE = (ir.IntType(bits) for bits in (1, 8, 32, 64, 128))


def call_named(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def to_pointer(builder: Any, address: Any, target: Any = BYTE) -> Any:
    return builder.inttoptr(address, target.as_pointer())


def on_words(returns: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """An intrinsic whose `emit(builder, *values)` gets every argument as a 64-bit integer."""
    if not all(isinstance(argument, types.Integer | types.Boolean) for argument in arguments):
        return None

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        result = emit(builder, *(context.cast(builder, value, kind, types.int64) for value, kind in pairs))
        return context.get_dummy_value() if returns is types.none else result

    return returns(*arguments), codegen


@intrinsic
def address(_: Any, array: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_array = isinstance(array, types.Array)
        return builder.ptrtoint(
            context.make_array(array)(context, builder, *values).data if is_array else values[0], WORD
        )

    return types.int64(array), codegen


@intrinsic(prefer_literal=True)
def field(_: Any, record: Any, name: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.add(builder.ptrtoint(values[0], WORD), WORD(record.offset(name.literal_value)))

    return types.int64(record, name), codegen


@intrinsic
def local(_: Any, record: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        copy = cgutils.alloca_once(builder, values[0].type.pointee)
        copy.align = 8
        cgutils.raw_memcpy(builder, copy, values[0], WORD(record.size), 1)
        return copy

    return record(record), codegen


def _cast_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(values[0], context.get_value_type(signature.return_type))


@intrinsic
def pointer(_: Any, start: Any, dtype: Any) -> Any:
    return types.CPointer(dtype.instance_type)(types.int64, dtype), _cast_address


@intrinsic
def load_u64(_: Any, start: Any) -> Any:
    return on_words(types.uint64, (start,), lambda b, at: b.load(to_pointer(b, at, WORD), align=1))


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, count: Any) -> None:
        cgutils.raw_memcpy(builder, to_pointer(builder, target), to_pointer(builder, source), count, 1)

    return on_words(types.none, (target, source, count), emit)


@intrinsic
def clear_bytes(_: Any, target: Any, count: Any) -> Any:
    return on_words(types.none, (target, count), lambda b, at, n: cgutils.memset(b, to_pointer(b, at), n, 0))


def _prefetching(locality: int, writing: int = 0) -> Any:
    def emit(builder: Any, start: Any) -> None:
        hints = INT(writing), INT(locality), INT(1)
        call_named(builder, "llvm.prefetch.p0", ir.VoidType(), to_pointer(builder, start), *hints)

    return intrinsic(lambda _, start: on_words(types.none, (start,), emit))


prefetch, prefetch_far, prefetch_to_write = _prefetching(3), _prefetching(2), _prefetching(3, writing=1)


def splat(builder: Any, value: Any, width: int) -> Any:
    empty = ir.VectorType(value.type, width)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, INT(0)), empty, ir.VectorType(INT, width)(None))


@intrinsic
def match_bytes(_: Any, start: Any, byte: Any) -> Any:
    def emit(builder: Any, start: Any, byte: Any) -> Any:
        block = builder.load(to_pointer(builder, start, ir.VectorType(BYTE, 64)), align=1)
        return builder.bitcast(builder.icmp_unsigned("==", block, splat(builder, builder.trunc(byte, BYTE), 64)), WORD)

    return on_words(types.uint64, (start, byte), emit)


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    return on_words(types.int64, (word,), lambda b, value: b.cttz(value, BIT(0)))


@intrinsic
def popcount(_: Any, word: Any) -> Any:
    return on_words(types.int64, (word,), lambda b, value: b.ctpop(value))


@intrinsic
def mul_high(_: Any, left: Any, right: Any) -> Any:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        product = builder.mul(builder.zext(left, WIDE), builder.zext(right, WIDE))
        return builder.trunc(builder.lshr(product, WIDE(64)), WORD)

    return on_words(types.unliteral(left), (left, right), emit)


@intrinsic
def shift_right(_: Any, word: Any, bits: Any) -> Any:
    return on_words(types.int64, (word, bits), lambda b, value, count: b.lshr(value, count))


@intrinsic
def atomic_load(_: Any, at: Any) -> Any:
    return on_words(types.int64, (at,), lambda b, at: b.load_atomic(to_pointer(b, at, WORD), "seq_cst", 8))


def _read_modify_write(operation: str) -> Any:
    def emit(builder: Any, at: Any, value: Any) -> Any:
        return builder.atomic_rmw(operation, to_pointer(builder, at, WORD), value, "seq_cst")

    return intrinsic(lambda _, at, value: on_words(types.int64, (at, value), emit))


atomic_swap, atomic_add = _read_modify_write("xchg"), _read_modify_write("add")


@intrinsic
def compare_and_swap(_: Any, at: Any, expected: Any, value: Any) -> Any:
    def emit(builder: Any, at: Any, expected: Any, value: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(to_pointer(builder, at, WORD), expected, value, "seq_cst"), 1)

    return on_words(types.boolean, (at, expected, value), emit)


def _instruction(on_x86: str, on_arm: str) -> Any:
    text, signature = on_x86 if platform.machine() == "x86_64" else on_arm, ir.FunctionType(ir.VoidType(), [])
    return intrinsic(lambda _: on_words(types.none, (), lambda b: b.asm(signature, text, "~{memory}", [], True)))


fence, spin_hint = _instruction("sfence", "dmb ish"), _instruction("pause", "yield")


@intrinsic(prefer_literal=True)
def call(_: Any, target: Any, *integers: Any) -> Any:
    packed = types.StarArgTuple.from_types([types.unliteral(kind) for kind in integers])

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, values[1], len(packed)), packed, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in pairs]
        if isinstance(target, types.StringLiteral):
            return call_named(builder, target.literal_value, WORD, *words)
        return builder.call(to_pointer(builder, values[0], ir.FunctionType(WORD, [WORD] * len(words))), words)

    return types.int64(target, packed), codegen


@cache
def struct_namespace(struct: Any) -> ModuleType:
    """What a `Struct` subclass's name stands for inside a kernel."""
    fields = [(name, types.int64 if kind is int else types.float64) for name, kind in struct.FIELDS.items()]
    record = types.Record.make_c_struct(fields)

    def nth(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.add(values[0], builder.mul(values[1], WORD(struct.SIZE)))
        return _cast_address(context, builder, signature, [start])

    namespace = ModuleType(struct.__name__)
    vars(namespace).update(
        SIZE=struct.SIZE,
        at=intrinsic(lambda _, start: (record(types.int64), _cast_address)),
        nth=intrinsic(lambda _, start, index: (record(types.int64, types.int64), nth)),
    )
    return namespace
