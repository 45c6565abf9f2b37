"""Records in raw memory, with one definition for Python and for kernels."""

import ctypes
from typing import Any, ClassVar, Self, cast


class _StructType(type):
    def __instancecheck__(cls, value: object) -> bool:
        """What `at` and `new` give is of a ctypes class, which stands in for this one."""
        return type(value) is getattr(cls, "_view", None)


class Struct(metaclass=_StructType):
    """Subclasses list `int` (64-bit) and `float` (64-bit) fields. `at` and `nth` also work inside kernels.

    `align=64` rounds the size up to a cache line, for records that different processes write.
    """

    SIZE: ClassVar[int]
    FIELDS: ClassVar[dict[str, type]]
    _view: ClassVar[Any]

    def __init_subclass__(cls, align: int = 8) -> None:
        cls.FIELDS = dict(cls.__annotations__)
        cls.SIZE = -(-8 * len(cls.FIELDS) // align) * align
        fields = [(name, ctypes.c_int64 if kind is int else ctypes.c_double) for name, kind in cls.FIELDS.items()]
        cls._view = type(cls.__name__, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})

    @classmethod
    def at(cls, address: int) -> Self:
        return cast(Self, cls._view.from_address(address))

    @classmethod
    def nth(cls, address: int, index: int) -> Self:
        return cls.at(address + index * cls.SIZE)

    @classmethod
    def new(cls, **values: float) -> Self:
        """A record in this process's own memory, zero where no value is given."""
        return cast(Self, cls._view(**values))


def address_of(record: Struct) -> int:
    return ctypes.addressof(cast(Any, record))
