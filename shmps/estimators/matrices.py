"""SciPy's sparse matrices, which mean what libsvm text means: column j is the index j."""

from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from shmps.data.threads import map_in_order
from shmps.errors import InputError
from shmps.linux import usable_cpus

_FEATURES_AT_ONCE = 1 << 17


def as_matrix(data: Any) -> Any:
    try:
        matrix = data.tocsr() if sparse.issparse(data) else sparse.csr_array(np.asarray(data, np.float64))
    except (ValueError, TypeError) as error:
        raise InputError(f"the model was trained on sparse numbers, and X holds something else: {error}") from None
    if matrix.ndim != 2:
        raise InputError(f"X must have rows and columns, but its shape is {matrix.shape}")
    if np.isinf(matrix.data).any():
        raise InputError("X holds an infinite value")
    return matrix


def spans(matrix: Any) -> list[tuple[int, int]]:
    """Runs of rows, each worth a batch."""
    work = matrix.indptr[:-1] + np.arange(matrix.shape[0])
    starts = np.flatnonzero(np.diff(work // _FEATURES_AT_ONCE, prepend=-1)).tolist()
    return list(zip(starts, [*starts[1:], matrix.shape[0]], strict=False))


def write_libsvm(matrix: Any, labels: Any, weights: NDArray[np.float64] | None, target: IO[bytes]) -> None:
    def spell(span: tuple[int, int]) -> Any:
        start, stop = span
        bounds = matrix.indptr[start : stop + 1]
        indices, values = (array[bounds[0] : bounds[-1]] for array in (matrix.indices, matrix.data))
        if (values == 1).all():
            words, between = _spell(indices), ":1 "
        else:
            words, between = _join(_spell(indices), _spell(values.astype(np.float64)), ":"), " "
        rows = pc.binary_join(pa.ListArray.from_arrays((bounds - bounds[0]).astype(np.int32), words), between)
        ending = pc.if_else(np.diff(bounds) > 0, between + "\n", "\n")
        head = _spell(labels[start:stop])
        if weights is not None:
            head = _join(head, _spell(weights[start:stop]), " cost:")
        lines = _join(head, " ", rows, ending, "")
        return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]

    for text in map_in_order(spell, spans(matrix), usable_cpus()):
        target.write(text)


def _spell(numbers: Any) -> Any:
    return pc.cast(numbers, pa.string())


def _join(*parts_and_separator: Any) -> Any:
    return pc.binary_join_element_wise(*parts_and_separator)
