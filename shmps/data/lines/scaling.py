"""Brings values to a size near 1, so that one learning rate suits features in any unit."""

import numpy as np
from numpy.typing import NDArray

from shmps.data.lines.directory import Directory, look_up
from shmps.data.lines.layout import Scales
from shmps.kernels import F32, F64, U32, U64, kernel

_LARGEST = 32.0  # after scaling, so that one wild value cannot undo a weight
_MOST_LISTED = 10_000
_COMMON_SHARE = 0.01  # of the rows. A rarer feature's size is a poor estimate, and often means something, as in TF-IDF


def infer_scales(keys: NDArray[np.uint64], values: NDArray[np.float64], rows: int) -> Scales:
    """From the features of a sample of `rows` rows."""
    valued = np.abs(values) != 1
    if not valued.any():
        return Scales()
    ids, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    sizes = np.abs(values).clip(1e-300, 1e300)
    unit = np.exp(np.bincount(groups, np.log(sizes)) / counts)  # so that squares cannot overflow
    with np.errstate(over="ignore"):
        relative = (values / unit[groups]).clip(-1e6, 1e6)
    means = np.bincount(groups, relative) / counts
    deviations = np.sqrt(np.bincount(groups, (relative - means[groups]) ** 2) / counts)
    # Like a year, such a feature would only repeat the bias. Where it is absent it counts as its mean.
    centred = (counts >= rows) & (np.abs(means) > 2.5 * deviations) & (deviations > 1e-12)
    size = (np.where(centred, deviations, np.hypot(means, deviations)) * unit).clip(1e-300, 1e300)

    others = np.bincount(groups, valued)
    typical = float(np.median(size[others > 0]))
    common = 1.0 if 0.25 <= typical <= 4 else 1 / typical
    frequent = (counts >= max(_COMMON_SHARE * rows, 3)) | (others < counts) & (common != 1)
    listed = np.flatnonzero((others > 0) & (frequent | (size > 4 / common) | (size < 1 / 16 / common)))
    listed = listed[np.argsort(-counts[listed], kind="stable")[:_MOST_LISTED]]
    centres = np.where(centred, means * unit, 0.0)[listed]
    return Scales(
        common,
        tuple(f"{key:x}" for key in ids[listed].tolist()),
        tuple(centres.tolist()),
        tuple((1 / size[listed]).tolist()),
    )


class Scaler:
    def __init__(self, scales: Scales) -> None:
        self._common = scales.common
        self._listed = Directory(np.array([int(key, 16) for key in scales.ids], np.uint64))
        self._centres = np.array(scales.centres, np.float64)[self._listed.order]
        self._factors = np.array(scales.factors, np.float64)[self._listed.order]

    def scale(self, keys: NDArray[np.uint64], values: NDArray[np.float64]) -> NDArray[np.float32]:
        scaled, listed = np.empty(len(keys), np.float32), self._listed
        scale_values(keys, values, listed.keys, listed.starts, self._centres, self._factors, self._common, scaled)
        return scaled


@kernel
def scale_values(
    keys: U64, values: F64, listed: U64, starts: U32, centres: F64, factors: F64, common: float, scaled: F32
) -> None:
    for feature in range(len(keys)):
        value, found = values[feature], look_up(keys[feature], listed, starts)
        if found < len(listed):
            value = (value - centres[found]) * factors[found]
        elif abs(value) != 1:
            value *= common
        scaled[feature] = min(max(value, -_LARGEST), _LARGEST)
