"""CIFAR (Krizhevsky 2009), held and augmented on the device."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tqdm import tqdm

CLASSES = {"cifar10": 10, "cifar100": 100}
SIDE, SHIFT = 32, 4
MEAN, DEVIATION = 0.47, 0.25
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}


class Split(NamedTuple):
    images: torch.Tensor  # bytes, as (samples, 3, 32, 32)
    labels: torch.Tensor


def add_flags(parser, bfloat16=True):
    """Where the images are, and where and in which type they are trained on."""
    add, device = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("--data", type=Path, default=Path("data"), help="torchvision's, or with train/ and test/")
    add("--download", action="store_true", help="by torchvision")
    add("--device", choices=("cpu", "cuda"), default=device, help="where all of it runs")
    if bfloat16:
        add("--bfloat16", action="store_true", help="autocast; faster on a CPU that has this type")


def load(name, folder, download, device):
    """The training, validation and test splits. Validation is a fixed tenth of the training set."""
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none.")
    if (folder / "train").is_dir() or (folder / "test").is_dir():
        train, test = _from_folders(name, folder)
    else:
        train, test = _from_torchvision(name, folder, download)
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    kept = len(order) * 9 // 10
    parts = [t[order[:kept]] for t in train], [t[order[kept:]] for t in train], test
    return [Split(*(t.to(device) for t in part)) for part in parts]


def _from_folders(name, folder):
    classes = {
        part: sorted(p.name for p in (folder / part).glob("[!._]*") if p.is_dir())
        for part in ("train", "test")
    }
    for part, found in classes.items():
        if len(found) != CLASSES[name]:
            raise ValueError(
                f"Expected {CLASSES[name]} folders in {folder / part}, one for each class of "
                f"{name}; found {len(found)}."
            )
    if odd := set(classes["train"]) ^ set(classes["test"]):
        raise ValueError(f'The class "{min(odd)}" is in only one of {folder}/train and test.')
    return [_read(folder / part, found) for part, found in classes.items()]


def _read(folder, classes):
    files = []
    for label, name in enumerate(classes):
        if not (paths := _images_in(folder / name)):
            raise ValueError(f"{folder / name} has no image file.")
        files += [(path, label) for path in paths]
    images = [_image(path) for path, _ in tqdm(files, desc=str(folder), unit="image", delay=1)]
    return _split(np.stack(images), [label for _, label in files])


def _images_in(folder):
    """Those of subfolders too, but no hidden ones."""
    found = []
    for path in sorted(folder.glob("[!.]*")):
        found += _images_in(path) if path.is_dir() else [path] * (path.suffix.lower() in SUFFIXES)
    return found


def _image(path):
    try:
        with Image.open(path) as image:
            if image.size != (SIDE, SIDE):
                raise ValueError(f"Expected {SIDE} x {SIDE} pixels in {path}, found {image.size}.")
            if image.mode == "F":
                raise ValueError(f"{path} holds floats, of no known range. Save it with 8 bits.")
            if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
                return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
            return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise ValueError(f"{path} is not a whole image ({error}). Get it again.") from None


def _from_torchvision(name, folder, download):
    missing = f"{folder} has no train/<class> and test/<class> folders of images"
    try:
        from torchvision import datasets
    except ImportError:
        raise ValueError(
            f"{missing}, and torchvision is not installed. Give such a folder as --data, or "
            "install torchvision and pass --download."
        ) from None
    try:
        parts = [
            getattr(datasets, name.upper())(folder, t, download=download) for t in (True, False)
        ]
    except (RuntimeError, OSError) as error:
        fix = f"The download failed: {error}" if download else "Pass --download, or another --data."
        raise ValueError(f"{missing}, and no whole copy of {name} for torchvision. {fix}") from None
    return [_split(part.data, part.targets) for part in parts]


def _split(images, labels):
    return Split(torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor(labels))


def normalised(images):
    """From values between 0 and 1."""
    return ((images - MEAN) / DEVIATION).contiguous(memory_format=torch.channels_last)


def cropped_and_flipped(images, padding="reflect"):
    """A random crop after padding by 4 pixels, and a horizontal flip of half of the images."""
    count, line = len(images), torch.arange(SIDE, device=images.device)
    down, right = torch.randint(2 * SHIFT + 1, (2, count, 1, 1), device=images.device)
    columns = line.where(torch.rand(count, 1, 1, device=images.device) < 0.5, line.flip(0))
    samples = torch.arange(count, device=images.device)[:, None, None]
    padded = F.pad(images, [SHIFT] * 4, padding)
    return padded[samples, :, line[:, None] + down, columns + right].permute(0, 3, 1, 2)


def recoloured(images):
    """Change brightness, contrast and saturation by up to 40%, and make a fifth of them grey."""
    *gains, grey = torch.rand(4, len(images), 1, 1, 1, device=images.device)
    brightness, contrast, saturation = (0.6 + 0.8 * gain for gain in gains)
    images = images * brightness
    images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast)
    return torch.lerp(images.mean(1, keepdim=True), images, saturation * (grey > 0.2)).clamp(0, 1)
