"""A stack of couplings: sidegrad beside backprop, memcnn and revlib."""

import warnings

import torch
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.local_learning import depth

SHAPE = (32, 64, 32, 32)
METHODS = ("backprop", "sidegrad", "memcnn", "revlib")


class Ordinary(nn.Sequential):
    """Backprop at its best: the two halves stay apart until the end."""

    def forward(self, x):
        a, b = x.chunk(2, 1)
        for part in self:
            a, b = b, a + part(b)
        return torch.cat([a, b], 1)


def build(device, method, blocks):
    warnings.filterwarnings("ignore", module="memcnn|revlib")  # they warn on import too
    import memcnn
    import revlib

    torch.manual_seed(0)
    with device:
        stem = nn.Conv2d(3, SHAPE[1], 1)
        parts = [depth.conv_block(SHAPE[1] // 2) for _ in range(2 * blocks)]
        x = torch.randn(SHAPE[0], 3, *SHAPE[2:])
    pairs = list(zip(parts[::2], parts[1::2], strict=True))
    if method == "backprop":
        stack = Ordinary(*parts)
    elif method == "sidegrad":
        stack = sg.Reversible(*(sg.Coupling(f, g) for f, g in pairs))
    elif method == "memcnn":
        couplings = (memcnn.AdditiveCoupling(f, g) for f, g in pairs)
        stack = nn.Sequential(*map(memcnn.InvertibleModuleWrapper, couplings))
    else:
        stack = revlib.ReversibleSequential(*parts)
    model, in_order = nn.Sequential(stem, stack), nn.ModuleList([stem, *parts])

    def step():
        model.zero_grad(set_to_none=False)  # so the gradients are not counted as extra memory
        model(x).square().mean().backward()
        return in_order

    return step


def main():
    args = measuring.flags(__doc__, rounds=15)
    plain, *others = (build(args.device, method, 3)() for method in METHODS)
    for other in others:
        measuring.assert_same_gradients(other, plain, 1e-2)
    depth.compare(build, METHODS, (4, 16, 64), 16, args, "reversible.png")
    print(measuring.provenance(args.device, "memcnn", "revlib"))


if __name__ == "__main__":
    main()
