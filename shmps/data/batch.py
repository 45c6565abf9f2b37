"""What a model is given: rows of features, with the rows' ids merged."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Batch(NamedTuple):
    """Rows in compressed sparse row form, as flat C-contiguous arrays.

    Row r has the features offsets[r] to offsets[r + 1]. Feature f has the id ids[index[f]], the value values[f], and
    comes from field fields[f]. There is no bias feature. The arrays are reused for the next batch: copy what you keep.
    """

    ids: NDArray[np.uint64]  # (distinct,) only an id that several fields share may come twice
    offsets: NDArray[np.uint32]  # (rows + 1,) from 0
    index: NDArray[np.uint32]  # type: ignore[assignment]  # (features,)
    values: NDArray[np.float32]  # (features,), or empty when every value is 1
    fields: NDArray[np.uint16]  # (features,) positions in Schema.columns
    labels: NDArray[np.float64]  # (rows,) the class's position or the unscaled number; empty if not asked for
    weights: NDArray[np.float32] = np.empty(0, np.float32)  # (rows,), or empty when every weight is 1

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1
