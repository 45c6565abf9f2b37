import numpy as np
import pytest

from shmps.tables.rows import same_ids

IDS = np.arange(4)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((IDS,), "takes 2 arguments"),
        (([0, 1], 0), "argument 1"),
        ((IDS.astype("i4"), 0), "argument 1"),
        ((IDS.astype("f8"), 0), "argument 1"),
        ((IDS.astype(">i8"), 0), "argument 1"),
        ((IDS.reshape(2, 2), 0), "argument 1"),
        ((IDS[::2], 0), "argument 1"),
        ((IDS, "0"), "a number"),
    ],
)
def test_a_kernel_refuses_wrong_arguments_without_crashing(arguments, named):
    with pytest.raises(TypeError, match=named):
        same_ids(*arguments)
    assert same_ids(IDS, IDS.ctypes.data)
