"""What kernels can do beyond plain numba. These are declarations: lowering.py holds the code of each.

Addresses are signed 64-bit integers. Beware that numba turns int64 + uint64 into a float.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Record = TypeVar("Record")
Function = TypeVar("Function", bound=Callable[..., Any])


def helper(function: Function) -> Function:
    """Marks a function that kernels call. It is inlined, and takes its types from each caller."""
    vars(function)["is_helper"] = True
    return function


def address(array: Any) -> Any:
    """Where an array's first element, a pointer's target or a record lies."""


def field(record: Any, name: str) -> Any:
    """The address of one of a record's fields."""


def local(record: Record) -> Record:
    """A private copy, whose fields can stay in registers. Use it in the kernel itself, and pass it to helpers."""
    return record


def pointer(address: Any, dtype: Any) -> Any:
    """Unchecked, indexable memory: `pointer(start, np.int64)[3]`."""


def load_u64(address: Any) -> Any:
    """Eight bytes at any alignment."""


def copy_bytes(target: Any, source: Any, count: Any) -> None:
    """memcpy."""


def clear_bytes(target: Any, count: Any) -> None:
    """memset to zero."""


def prefetch(address: Any) -> None:
    """Starts loading a cache line. Any address is safe."""


def prefetch_far(address: Any) -> None:
    """Only into the second cache, which leaves the first one's few buffers to streaming stores."""


def prefetch_to_write(address: Any) -> None:
    """Also takes the line from the other cores that have read it, for which a store would wait."""


def match_bytes(address: Any, byte: Any) -> Any:
    """A uint64 whose bit i is set where byte i of the 64 at `address` equals `byte`."""


def trailing_zeros(word: Any) -> Any:
    """As int64; 64 for zero."""


def popcount(word: Any) -> Any:
    """As int64."""


def mul_high(left: Any, right: Any) -> Any:
    """The upper half of the unsigned 128-bit product, with the type of `left`."""


def shift_right(word: Any, bits: Any) -> Any:
    """Shifts zeros in, also for a signed word."""


def atomic_load(address: Any) -> Any:
    """Like every atomic here: 64 bits, sequentially consistent."""


def atomic_swap(address: Any, value: Any) -> Any:
    """Gives the earlier value."""


def atomic_add(address: Any, value: Any) -> Any:
    """Gives the earlier value."""


def compare_and_swap(address: Any, expected: Any, value: Any) -> Any:
    """Whether the word held `expected`, and so now holds `value`."""


def fence() -> None:
    """Orders streaming stores before whatever follows."""


def spin_hint() -> None:
    """Tells the core that this is a waiting loop."""


def call(target: Any, *integers: Any) -> Any:
    """Calls a C function of integers: by its name, or by an address such as `Kernel.entry`."""
