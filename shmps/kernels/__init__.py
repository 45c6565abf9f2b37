"""Kernels: numba functions that are compiled once, in a process of their own, and run without importing numba.

    @kernel
    def scale(x: F32, count: int, by: float) -> None: ...

A kernel's annotations are its signature. It may call helpers and primitives, and read module-level constants.
It may not allocate or raise: the caller passes outputs and scratch, and errors come back as codes.
numba cannot type `:=`.
"""

from shmps.kernels.arrays import F32, F64, I32, I64, U8, U16, U32, U64, F32x2, F64x2, I64x2, U64x2
from shmps.kernels.loader import Kernel, build, kernel
from shmps.kernels.primitives import (
    address,
    helper,
    load_u64,
    match_bytes,
    mul_high,
    pointer,
    popcount,
    prefetch,
    trailing_zeros,
)
from shmps.structs import Struct

__all__ = [
    "F32",
    "F64",
    "I32",
    "I64",
    "U8",
    "U16",
    "U32",
    "U64",
    "F32x2",
    "F64x2",
    "I64x2",
    "Kernel",
    "Struct",
    "U64x2",
    "address",
    "build",
    "helper",
    "kernel",
    "load_u64",
    "match_bytes",
    "mul_high",
    "pointer",
    "popcount",
    "prefetch",
    "trailing_zeros",
]
