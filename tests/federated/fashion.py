import gzip

import numpy as np


def write_fashion(folder, count):
    """Files in Fashion-MNIST's format, with a noisy pattern for each class."""
    rng = np.random.default_rng(0)
    patterns, labels = rng.integers(128, size=(10, 784)), rng.integers(10, size=count, dtype=np.uint8)
    images = (patterns[labels] + rng.integers(128, size=(count, 784))).astype(np.uint8)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes(), 1))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    return folder
