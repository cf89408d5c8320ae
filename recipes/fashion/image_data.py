"""The demo's data: scikit-learn's digits, or Fashion-MNIST from its four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Split(NamedTuple):
    images: torch.Tensor  # (samples, 1, height, width), standardised by the training set
    labels: torch.Tensor


def digits() -> tuple[Split, Split]:
    data = load_digits()
    train_x, test_x, train_y, test_y = train_test_split(
        data.images, data.target, test_size=0.25, random_state=0, stratify=data.target
    )
    return _standardised((train_x, train_y), (test_x, test_y))


def fashion_mnist(folder: Path) -> tuple[Split, Split]:
    parts = []
    for part in ("train", "t10k"):
        images = _read_idx(folder / f"{part}-images-idx3-ubyte", rank=3)
        labels = _read_idx(folder / f"{part}-labels-idx1-ubyte", rank=1)
        if len(images) != len(labels):
            raise ValueError(f"{folder} has {len(images)} {part} images but {len(labels)} labels.")
        parts.append((images, labels))
    return _standardised(*parts)


def _read_idx(path: Path, rank: int) -> np.ndarray:
    names = path.name, path.name.replace("-idx", ".idx")
    forms = [path.with_name(name + suffix) for name in names for suffix in ("", ".gz")]
    if not (found := [form for form in forms if form.is_file()]):
        raise ValueError(
            f"Found neither {path} nor {path.name}.gz. Give the folder that holds Fashion-MNIST's "
            "four IDX files."
        )
    path = found[0]
    damaged = ValueError(f"{path} is not a whole IDX file of {rank}-D bytes. Download it again.")
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{1 + rank}I", data)
    except (OSError, EOFError, zlib.error, struct.error):
        raise damaged from None
    values = np.frombuffer(data, np.uint8, offset=4 * (1 + rank))
    if magic != 0x800 + rank or len(values) != math.prod(shape):
        raise damaged
    return values.reshape(shape)


def _standardised(train, test) -> tuple[Split, Split]:
    mean, deviation = float(train[0].mean()), float(train[0].std())
    return tuple(
        Split(
            (torch.tensor(images, dtype=torch.float32)[:, None] - mean) / deviation,
            torch.tensor(labels, dtype=torch.int64),
        )
        for images, labels in (train, test)
    )
