"""Explicit float32 vectors of a constant width, for loops that LLVM would not vectorise well by itself.

Vectors take + - * / among themselves and with scalars. The arithmetic is plain IEEE, so a lane's result does not
depend on the width or on the CPU. These are declarations: vector_lowering.py holds the code of each.
"""

from typing import Any, TypeAlias

Vector: TypeAlias = Any


def zeros(width: int) -> Vector:
    """`width` must be a constant. Pass the result to helpers as `like`, to carry the width."""


def load(address: Any, like: Vector) -> Vector:
    """As many floats as `like` has, at any alignment."""


def store(address: Any, vector: Vector) -> None:
    """The inverse of `load`."""


def stream(address: Any, vector: Vector) -> None:
    """Stores a whole, aligned cache line without reading it first. End a run of these with `fence`."""


def sqrt(vector: Vector) -> Vector:
    """Lane by lane."""


def power(vector: Vector, exponent: Any) -> Vector:
    """Lane by lane."""


def fused(left: Any, right: Any, added: Vector) -> Vector:
    """left * right + added, rounded once where the CPU can."""


def at_least(vector: Vector, bound: Any) -> Vector:
    """The greater of each lane and `bound`."""


def at_most(vector: Vector, bound: Any) -> Vector:
    """The lesser of each lane and `bound`."""


def total(vector: Vector) -> Any:
    """The sum of the lanes, in a fixed order."""


def widest(largest: Vector, vector: Vector) -> Vector:
    """The greater magnitude in each lane, where NaN counts as the greatest. `largest` holds magnitudes."""


def peak(magnitudes: Vector) -> Any:
    """The greatest lane of a result of `widest`, NaN if it has one."""
