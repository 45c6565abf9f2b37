from itertools import pairwise

import numpy as np
import pytest

from shmps.data import KERNELS
from shmps.kernels import build


@pytest.fixture(scope="session", autouse=True)
def compiled():
    build(KERNELS)


@pytest.fixture
def write(tmp_path):
    def write(text, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def features():
    def features(dataset):
        """Each row as its label and its (id, value) pairs."""
        rows = []
        for batch in dataset.batches():
            ids = batch.ids[batch.index].tolist()
            values = (batch.values if len(batch.values) else np.ones(len(ids))).tolist()
            labels = batch.labels.tolist() or [None] * batch.rows
            for label, (start, stop) in zip(labels, pairwise(batch.offsets.tolist()), strict=True):
                rows.append((label, sorted(zip(ids[start:stop], values[start:stop], strict=True))))
        return rows

    return features
