"""A step of ResNet-18 on 32 x 32 images, with SupCon on every conv and on every residual module."""

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

BATCH = 64
METHODS = ("sidegrad", "a second forward", "a retained backward per layer", "no local loss")


def conv_norm(before, after, kernel, stride=1):
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.first, self.second = conv_norm(before, after, 3, stride), conv_norm(after, after, 3)
        self.skip = nn.Identity() if stride == 1 else conv_norm(before, after, 1, stride)

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.skip(x)).relu_()


def resnet18():
    """The usual form for small images: a stem of one 3 x 3 conv, and no pooling after it."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Block, widths, widths[1:])
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    return nn.Sequential(conv_norm(3, 64, 3), nn.ReLU(inplace=True), *blocks, *head)


class Bottleneck(Block):
    def __init__(self, before, after):
        nn.Module.__init__(self)
        stride, width = 2 if after == 2 * before else 1, after // 4
        narrow = conv_norm(before, width, 1), nn.ReLU(inplace=True)
        self.first = nn.Sequential(*narrow, conv_norm(width, width, 3, stride))
        self.second = conv_norm(width, after, 1)
        self.skip = nn.Identity() if before == after else conv_norm(before, after, 1, stride)


def resnet50():
    widths = [64, *[256] * 3, *[512] * 4, *[1024] * 6, *[2048] * 3]
    blocks = map(Bottleneck, widths, widths[1:])
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 10))
    return nn.Sequential(conv_norm(3, 64, 3), nn.ReLU(inplace=True), *blocks, *head)


def build(device, kind, method):
    """The step. By hand, each local loss goes backward at once, which frees its workspace."""
    torch.manual_seed(0)
    with device:
        model, x, y = resnet18(), torch.randn(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))
    net = sg.attach(model, {kind: sg.objectives.SupCon()})
    net(x, local_target=y)

    def hook_for(objective):
        def hook(layer, inputs, output):
            if method == "a second forward":
                objective(layer.forward(inputs[0].detach()), y).backward()
            else:
                trained = [*layer.parameters(), *objective.parameters()]
                objective(output, y).backward(inputs=trained, retain_graph=True)

        return hook

    if method != "sidegrad":
        net.remove()
    if method in METHODS[1:3]:
        for name, objective in net.objectives.items():
            model.get_submodule(name).register_forward_hook(hook_for(objective))

    def step(clear=True):
        F.cross_entropy(net(x, local_target=y) if method == "sidegrad" else model(x), y).backward()
        if clear:
            net.zero_grad()
        return net

    return step


def main():
    args, rows = measuring.flags(__doc__, rounds=9), []
    measuring.keep_freed_memory()
    for where, kind in (("every conv", nn.Conv2d), ("every residual module", Block)):
        steps = {method: build(args.device, kind, method) for method in METHODS}
        ours = steps["sidegrad"](clear=False)
        for method in METHODS[1:3]:
            measuring.assert_same_gradients(ours, steps[method](clear=False))
        times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=1)
        for method, columns in measuring.time_columns(times, "sidegrad", digits=0).items():
            rise, _ = measuring.step_megabytes(build, args.device, kind, method)
            rows.append([where, method, *columns, f"{rise:,.0f}"])
    measuring.print_table(["SupCon on", "Method", "Time (ms)", "Ratio", "Extra memory (MB)"], rows)
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
