"""Ways to deal the rows of a data set to simulated clients. Each gives every client at least one row."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.errors import InputError
from shmps.tables.handles import as_number


def _check(rows: Any, clients: Any) -> None:
    if not all(isinstance(each, int | np.integer) for each in (rows, clients)) or not 1 <= clients <= rows:
        raise InputError(
            f"rows and clients must be whole numbers, with a row for each client: not {rows!r:.40} and {clients!r}"
        )


def iid_partition(rows: int, clients: int, seed: int = 0) -> list[NDArray[np.int64]]:
    """Each client's row numbers: equal shares, at random."""
    _check(rows, clients)
    return np.array_split(np.random.default_rng(seed).permutation(rows), clients)


def dirichlet_partition(labels: Any, clients: int, alpha: float, seed: int = 0) -> list[NDArray[np.int64]]:
    """Each class is dealt in shares drawn from Dirichlet(alpha): the smaller alpha, the fewer classes a client has."""
    if np.ndim(labels) != 1:
        raise InputError(f"labels must have one class for each row, not shape {np.shape(labels)}")
    _check(len(labels), clients)
    if not 0 < as_number(alpha) < math.inf:
        raise InputError(f"alpha must be a number above 0, not {alpha!r}")
    rng, (_, classes, sizes) = np.random.default_rng(seed), np.unique(labels, return_inverse=True, return_counts=True)
    shuffled = rng.permutation(len(classes))
    owners = np.empty(len(classes), np.int64)
    dealt = [
        np.repeat(np.arange(clients), rng.multinomial(size, rng.dirichlet(np.full(clients, alpha)))) for size in sizes
    ]
    owners[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.concatenate(dealt)
    spare = np.delete(shuffled, np.unique(owners[shuffled], return_index=True)[1])  # all but one row of each client
    empty = np.flatnonzero(np.bincount(owners, minlength=clients) == 0)
    owners[spare[len(spare) - len(empty) :]] = empty
    return np.split(shuffled[np.argsort(owners[shuffled], kind="stable")], np.cumsum(np.bincount(owners))[:-1])
