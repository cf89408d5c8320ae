"""The contrastive loss beside the dense formula, and a ResNet-18 step beside a summed loss."""

import copy
from functools import partial

import contrastive
import measuring
import resnet
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

import sidegrad as sg
from sidegrad.functional import contrast_kernel, feature_map_contrast_loss

SHAPES = (100, 128, 4, 4), (8, 128, 16, 16)


def flex(maps):
    """The lean formula, with the log-sum-exp that FlexAttention returns beside its output."""

    def without_itself(score, batch, head, row, column):
        return score.where(row != column, -torch.inf)

    z = F.normalize(maps.flatten(2), dim=2)
    rows, scale = z.flatten(0, 1)[None, None], 1 / contrastive.TEMPERATURE
    values = rows.new_zeros(*rows.shape[:3], 16)  # the narrowest that it takes
    _, extra = flex_attention(
        rows, rows, values, without_itself, scale=scale, return_aux=AuxRequest(lse=True)
    )
    return extra.lse.mean() - contrastive.pull_of(z)


def time_the_loss(shape, args):
    maps = torch.randn(shape, device=args.device, requires_grad=True)
    functions = {
        f"sidegrad, {contrast_kernel(maps)}": feature_map_contrast_loss,
        "sidegrad, tiled": partial(feature_map_contrast_loss, kernel="tiled"),
        "dense, lean": contrastive.dense_lean,
        "pytorch-metric-learning": contrastive.metric_learning,
        "dense, lean, compiled": torch.compile(contrastive.dense_lean, dynamic=False),
        "FlexAttention, compiled": torch.compile(flex, dynamic=False),
    }
    ours = partial(contrastive.loss_and_gradient, feature_map_contrast_loss, maps)
    measuring.print_head([f"Loss and gradient on {shape}", "Time (ms)", "Ratio to sidegrad"])
    for name, function in functions.items():
        run = partial(contrastive.loss_and_gradient, function, maps)
        if "compiled" in name and args.device.type not in ("cpu", "cuda"):
            measuring.print_row([name, "skipped: no compiler for this device", "-"])
            continue
        if "Flex" in name and args.device.type != "cuda":
            measuring.print_row([name, "skipped: it has no backward on this device", "-"])
            continue
        try:
            loss, _ = run()
        except ModuleNotFoundError as error:
            measuring.print_row([name, f"skipped: {error.name} is not installed", "-"])
            continue
        torch.testing.assert_close(loss, ours()[0], rtol=1e-3, atol=0)
        report(name, run, ours, args)


def time_the_step(args):
    batch, side = (4, 8) if args.small else (128, 32)
    with args.device:
        model, x = resnet.resnet18(), torch.randn(batch, 3, side, side)
        y = torch.arange(batch) % 2 if args.small else torch.randint(10, (batch,))
    nets = {
        reach: sg.attach(copy.deepcopy(model), {nn.Conv2d: sg.objectives.SupCon()}, reach=reach)
        for reach in ("upstream", "layer")
    }
    nets["upstream"].initialize(x, local_target=y)
    heads, losses = copy.deepcopy(nets["upstream"].objectives), []
    for name, head in heads.items():
        hook = partial(lambda head, _, __, output: losses.append(head(output, y)), head)
        model.get_submodule(name).register_forward_hook(hook)

    def summed():
        model.zero_grad(), heads.zero_grad(), losses.clear()
        (F.cross_entropy(model(x), y) + sum(losses)).backward()

    def attached(net):
        net.zero_grad()
        F.cross_entropy(net(x, local_target=y), y).backward()

    summed(), attached(nets["upstream"])
    measuring.assert_same_gradients(nets["upstream"].model, model, tolerance=0.02)  # cuDNN's TF32
    title = f"ResNet-18, SupCon on every conv, batch {batch}"
    measuring.print_head([title, "Time (ms)", "Ratio to the summed loss"])
    for reach, net in nets.items():
        report(f'sidegrad, "{reach}"', partial(attached, net), summed, args)


def report(name, run, baseline, args):
    times = measuring.milliseconds({name: run, "": baseline}, args.device, args.rounds, warm_up=1)
    measuring.print_row([name, *measuring.time_columns(times, "", digits=2)[name]])


def main():
    args = measuring.flags(__doc__, rounds=20)
    args.rounds = 2 if args.small or args.device.type == "cpu" else args.rounds
    shapes = [(8, 16, 4, 4)] if args.small else SHAPES
    first, *others = (partial(time_the_loss, shape) for shape in shapes)
    for part in (first, time_the_step, *others):
        part(args)
        print()
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
