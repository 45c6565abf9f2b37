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
            ids = batch.ids[batch.index].reshape(batch.rows, -1)
            values = batch.values.reshape(ids.shape) if len(batch.values) else np.ones(ids.shape)
            labels = batch.labels.tolist() or [None] * batch.rows
            for label, row_ids, row_values in zip(labels, ids.tolist(), values.tolist(), strict=True):
                rows.append((label, sorted(zip(row_ids, row_values, strict=True))))
        return rows

    return features
