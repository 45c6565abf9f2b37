"""The ids of columns that are made from others. Saved models depend on every bit of this."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shmps.data.dates import DAY
from shmps.data.features import mix
from shmps.data.schema import Column

_PART_TAG = np.uint64(0xFD << 56)

Keys = NDArray[np.uint64]


def date_part(kind: str, seconds: NDArray[np.float64], salt: int) -> Keys:
    known = ~np.isnan(seconds)
    days, rest = np.divmod(np.where(known, seconds, 0).astype(np.int64), DAY)
    if kind == "month":
        number = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12
    else:
        number = rest // 3600 if kind == "hour" else (days + 3) % 7 if kind == "weekday" else days
    return _mix((number.view(np.uint64) ^ _PART_TAG) * known ^ np.uint64(salt))


def cross(members: Sequence[tuple[Column, int]], keys: Keys, values: NDArray[np.float32]) -> Keys:
    """Of columns, each with its first slot. A sum, so that their order does not matter."""
    return _mix(np.sum([_mix(_stand_in(column, slot, keys, values)) for column, slot in members], axis=0))


def _stand_in(column: Column, slot: int, keys: Keys, values: NDArray[np.float32]) -> Keys:
    """A number's code if it has one, else its bin or the nearer point of its curve."""
    if column.kind == "curve" and not column.codes:
        return np.where(values[:, slot + 1] > 0.5, keys[:, slot + 1], keys[:, slot])
    return keys[:, slot + column.width - 1].copy()


def _mix(codes: Keys) -> Keys:
    return mix(codes)  # type: ignore[arg-type, return-value]
