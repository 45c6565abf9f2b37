import numpy as np
import pytest

import shmps


def test_a_checkpoint_taken_just_before_an_error_reaches_the_disk(tmp_path):
    def train(worker):
        worker.push("w", np.ones(3))
        worker.step()
        worker.checkpoint()
        worker.push("w", np.ones(3))
        worker.step()
        raise KeyError("a planted fault")

    with pytest.raises(KeyError, match="a planted fault"):
        shmps.launch(train, {"w": shmps.Dense(3)}, workers=2, out=tmp_path / "run")
    assert shmps.load(tmp_path / "run")["w"].tolist() == [2, 2, 2]
