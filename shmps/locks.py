"""Locks and bells for kernels: words in shared memory that spin briefly, then sleep in the operating system.

None of them survives the death of a holder, and none needs to: the launcher then stops the job and makes them anew.
"""

from shmps.kernels.primitives import (
    atomic_add,
    atomic_load,
    atomic_swap,
    call,
    compare_and_swap,
    helper,
    spin_hint,
)
from shmps.linux import FUTEX_CALL, FUTEX_WAIT, FUTEX_WAKE

EVERYONE = 2**31 - 1
_FREE, _HELD, _CONTESTED = 0, 1, 2


@helper
def acquire(lock: int, spins: int) -> None:
    for _ in range(spins + 1):
        if atomic_load(lock) == _FREE and compare_and_swap(lock, _FREE, _HELD):
            return
        spin_hint()
    while atomic_swap(lock, _CONTESTED) != _FREE:
        call("syscall", FUTEX_CALL, lock, FUTEX_WAIT, _CONTESTED, 0)


@helper
def release(lock: int) -> None:
    if atomic_swap(lock, _FREE) == _CONTESTED:
        call("syscall", FUTEX_CALL, lock, FUTEX_WAKE, 1, 0)


@helper
def spin_while(bell: int, value: int, spins: int) -> bool:
    """Gives whether the bell rang in time."""
    for _ in range(spins):
        if atomic_load(bell) != value:
            return True
        spin_hint()
    return False


@helper
def wait_while(bell: int, value: int, spins: int) -> None:
    """A bell is two words: its value, and how many sleep on it."""
    if spin_while(bell, value, spins):
        return
    atomic_add(bell + 8, 1)
    while atomic_load(bell) == value:
        call("syscall", FUTEX_CALL, bell, FUTEX_WAIT, value, 0)
    atomic_add(bell + 8, -1)


@helper
def ring(bell: int, amount: int, sleepers: int) -> None:
    """Adds to the value. All who spin see it, and at most so many sleepers are woken."""
    atomic_add(bell, amount)
    if sleepers > 0 and atomic_load(bell + 8) > 0:
        call("syscall", FUTEX_CALL, bell, FUTEX_WAKE, sleepers, 0)
