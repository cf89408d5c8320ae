"""Name each run by all that decides its result, and keep that result."""

import ast
import hashlib
import json
import math
import sysconfig
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

import torch

import sidegrad
from recipes.cifar import curves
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


def own_files(file):
    """That file, and all that it imports, in turn, from outside the installed packages."""
    files = [file.resolve()]
    installed = [
        Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")
    ]
    for path in files:
        for origin in filter(None, _imported_by(path)):
            is_own = origin.suffix == ".py" and not any(map(origin.is_relative_to, installed))
            if is_own and origin not in files:
                files.append(origin)
    return files


def _imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (file for alias in node.names for file in _files_of(alias.name, None))
        elif isinstance(node, ast.ImportFrom):
            folders = [str(path.parents[node.level - 1])] if node.level else None
            for alias in node.names:
                yield from _files_of(".".join(filter(None, (node.module, alias.name))), folders)


def _files_of(name, folders):
    """Those of a module and of the packages around it. Nothing is imported."""
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        yield spec.origin and Path(spec.origin).resolve()
        folders = list(spec.submodule_search_locations or ())


def folder_name(args, splits):
    options = "width", "epochs", "batch", "decay", "labels", "views"
    words = [args.set, args.model, *(f"{o}{getattr(args, o):g}" for o in options)]
    return "-".join([*words, *["bfloat16"] * args.bfloat16, args.device.type, fingerprint(splits)])


def result(args, splits, method, rate, seed):
    """Validation and test accuracy after the last epoch, memory and seconds. NaN if it diverged."""
    name = method
    if (file := own_file(method)) is not None:
        version = digest(map(Path.read_bytes, own_files(file)))
        name = f"{file.stem}-{method.rpartition(':')[2]}-{version}"
    name += f"-rate{rate:g}-seed{seed}"
    path = args.out / f"{name}.json"
    is_drawn = (args.out / f"{name}.curves.png").is_file()
    if not path.is_file() or (args.curves and not is_drawn):
        state = args.out / f"{name}{'.curves' * args.curves}.pt"
        run = Run(args, splits[0], method, seed, rate)
        measure = partial(curves.measured, validation=splits[1]) if args.curves else None
        costs = run.fit(name, state, args.deadline, measure)
        if args.curves:
            curves.save(run.curves, args.out / f"{name}.curves.png")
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
