"""Name each run by all that decides its result, and keep that result."""

import hashlib
import json
import math
from pathlib import Path

import torch

import sidegrad
from recipes.cifar.methods import own_file
from recipes.cifar.training import Run, UnreadableError


def digest(parts):
    found = hashlib.sha256()
    for part in parts:
        found.update(part)
    return found.hexdigest()[:10]


def fingerprint(splits):
    """Other images or code give another one."""
    roots = Path(__file__).parents[1], Path(sidegrad.__file__).parent
    code = [path.read_bytes() for root in roots for path in sorted(root.rglob("*.py"))]
    return digest([*code, *(tensor.cpu().numpy().tobytes() for s in splits for tensor in s)])


def folder_name(args, splits):
    options = "width", "epochs", "batch", "decay", "labels", "views"
    words = [args.set, args.model, *(f"{o}{getattr(args, o):g}" for o in options)]
    return "-".join([*words, *["bfloat16"] * args.bfloat16, args.device.type, fingerprint(splits)])


def result(args, splits, method, rate, seed):
    """Validation and test accuracy after the last epoch, memory and seconds. NaN if it diverged."""
    name = method
    if (file := own_file(method)) is not None:
        name = f"{file.stem}-{method.rpartition(':')[2]}-{digest([file.read_bytes()])}"
    name += f"-rate{rate:g}-seed{seed}"
    path, state = args.out / f"{name}.json", args.out / f"{name}.pt"
    if not path.is_file():
        run = Run(args, splits[0], method, seed)
        costs = run.fit(name, rate, state, args.deadline)
        is_finite = all(tensor.isfinite().all() for tensor in run.net.model.state_dict().values())
        scores = [run.accuracy(split) if is_finite else math.nan for split in splits[1:]]
        torch.save(run.net.state_dict(), args.out / f"{name}.weights.pt")
        path.with_suffix(".part").write_text(json.dumps([*scores, *costs]))
        path.with_suffix(".part").replace(path)
        state.unlink(missing_ok=True)
    try:
        validation, test, memory, seconds = map(float, json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UnreadableError(path) from None
    return validation, test, memory, seconds
