import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def folder(tmp_path):
    """A few images of noise, laid out as CIFAR-10."""
    rng = np.random.default_rng(0)
    for part, count in (("train", 2), ("test", 1)):
        for label in range(10):
            (place := tmp_path / "images" / part / f"class {label}").mkdir(parents=True)
            for i in range(count):
                pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(place / f"{i}.png")
    return tmp_path / "images"
