"""Forward and backward of ResNets under autocast, with SupCon for each block, beside hooks."""

from functools import partial
from itertools import product

import torch
import torch.nn.functional as F

import sidegrad as sg
from benchmarks.common import hooks, measuring
from benchmarks.gpu import gpu_rows
from benchmarks.steps import resnet

MODELS = {"ResNet-18": resnet.resnet18, "ResNet-50": resnet.resnet50}
METHODS = list(product(("layer", "upstream", "isolated"), ("sidegrad", "hooks")))


def build(model, reach, method, mode, args):
    batch, side = (4, 8) if args.small else (256, 32)
    with args.device:
        model, x = MODELS[model](), torch.randn(batch, 3, side, side)
        y = torch.arange(batch) % min(10, batch // 2)
    if args.small:
        del model[3:-3]
        model[-1] = torch.nn.Linear(model[2].second[0].out_channels, 10, device=args.device)
    model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    blocks = [module for module in model if isinstance(module, resnet.Block)]
    layers = tuple(blocks if reach == "isolated" else (block.second[0] for block in blocks))
    net = sg.attach(model, {layers: sg.objectives.SupCon()}, reach=reach)
    net.initialize(x, local_target=y)
    net = hooks.Hooked(net, reach) if method == "hooks" else net
    call = gpu_rows.compiled(net, args) if mode == "compiled" else net

    def step():
        net.zero_grad()
        with torch.autocast(args.device.type, torch.bfloat16, cache_enabled=False):
            output, local = call(x, y) if method == "hooks" else (call(x, local_target=y), 0)
            loss = F.cross_entropy(output, y) + local
        loss.backward()

    return gpu_rows.replayed(step, args) if mode == "CUDA graph" else step


def main():
    args = measuring.flags(__doc__, rounds=10)

    def row(model, reach, method, mode):
        name = f'{model}, "{reach}", {method}, {mode}'
        return gpu_rows.Row(name, partial(build, model, reach, method, mode), mode == "compiled")

    jobs = []
    for model in MODELS:
        jobs += [[row(model, *each, mode) for each in METHODS] for mode in ("eager", "CUDA graph")]
        jobs += [[row(model, *each, "compiled")] for each in METHODS]
    raise SystemExit(gpu_rows.table("A batch of 256 images of 32 x 32", jobs, args))


if __name__ == "__main__":
    main()
