from tests.recovery.soak import soak


def test_a_short_soak(tmp_path):
    assert soak(tmp_path, kills=5, seed=0, names=["sync"])["sync"] == 5
