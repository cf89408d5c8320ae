"""What the Fashion-MNIST recipes share: flags, and a seeded loop that can be resumed."""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from tqdm import tqdm

from recipes.fashion import image_data

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def parse(description, *, epochs, methods=(), images=None, rate=None):
    """Return the flags, the training split and the split to report on."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", type=Path, default=DEBIAN_FOLDER, help="the IDX files; default: %(default)s")
    add("--epochs", type=int, default=epochs, help="the schedule scales; default: %(default)s")
    add("--images", type=int, default=images, help="train on the first so many")
    add("--rate", type=float, default=rate, help="the learning rate")
    add("--seed", type=int, default=0)
    add("--device", type=torch.device, default="cpu")
    add("--validate", action="store_true", help="report on the last sixth of the training set")
    add("--out", type=Path, default=Path("out/runs"), help="where runs are kept and resumed from")
    if methods:
        add("--methods", nargs="+", choices=list(methods), default=list(methods))
    args = parser.parse_args()
    if args.epochs < 1 or (args.images is not None and args.images < 2):
        parser.error("--epochs must be at least 1, and --images at least 2.")
    if args.rate is not None and not 0 < args.rate < math.inf:
        parser.error("--rate must be above zero.")
    try:
        train_set, test_set = image_data.fashion_mnist(args.data)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.validate:
        kept = len(train_set.labels) * 5 // 6
        train_set, test_set = [t[:kept] for t in train_set], [t[kept:] for t in train_set]
    train_set = [t[: args.images].to(args.device) for t in train_set]
    args.split = "validation" if args.validate else "test"
    torch.set_flush_denormal(True)  # decayed weights would slow a CPU down
    return args, train_set, [t.to(args.device) for t in test_set]


def steps(args, data, batch):
    """The number of steps in a run. Each epoch leaves out its last, incomplete batch."""
    return args.epochs * max(len(data[0]) // batch, 1)


def fit(name, args, net, optimizer, schedule, data, batch, loss):
    """Descend `loss(images, labels)`. The run is saved after each epoch, and resumes from there."""
    data_id = f"{len(data[0])}-{data[0].double().abs().mean():.6f}"
    path = args.out / f"{name}-e{args.epochs}-r{args.rate}-s{args.seed}-d{data_id}.pt"
    parts, done = {"net": net, "optimizer": optimizer, "schedule": schedule}, 0
    if path.is_file():
        saved = torch.load(path, map_location="cpu")
        done = saved["epochs"]
        for key, part in parts.items():
            part.load_state_dict(saved[key])
    total = steps(args, data, batch)
    each = total // args.epochs
    with tqdm(total=total, initial=done * each, desc=name, unit="step", mininterval=2) as progress:
        for epoch in range(done, args.epochs):
            torch.manual_seed(1000 * args.seed + epoch + 1)
            net.train()
            for chosen in torch.randperm(len(data[0])).to(args.device).split(batch)[:each]:
                optimizer.zero_grad()
                loss(*(t[chosen] for t in data)).backward()
                optimizer.step()
                schedule.step()
                progress.update()
            state = {key: part.state_dict() for key, part in parts.items()}
            torch.save(state | {"epochs": epoch + 1}, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)


def classify(net):
    """The usual loss: cross-entropy, with the labels as the local target too."""
    return lambda images, labels: F.cross_entropy(net(images, local_target=labels), labels)


def staircase(optimizer, total, shares, factor):
    """Multiply the rate by `factor` after each of these shares of `total` steps."""
    milestones = [round(share * total) for share in shares]
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones, factor)


def jittered(images, pixels, flips=True):
    """A random crop after padding by `pixels`, and a horizontal flip of half of the images."""
    count, _, height, width = images.shape
    background = images.amin((1, 2, 3), keepdim=True)
    padded = F.pad(images - background, [pixels] * 4) + background
    down, right = torch.randint(2 * pixels + 1, (2, count, 1, 1))
    columns = torch.arange(width)
    columns = columns.where(torch.rand(count, 1, 1) < (0.5 if flips else 1), columns.flip(0))
    rows = torch.arange(height)[:, None]
    return padded[torch.arange(count)[:, None, None], 0, rows + down, columns + right][:, None]
