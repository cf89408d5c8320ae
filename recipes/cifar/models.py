"""Nets for images of 32 x 32. Each is a Sequential of blocks, and then a classifier."""

from functools import partial
from itertools import pairwise

from torch import nn


def conv_norm(before, after, kernel=3, stride=1):
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


class Residual(nn.Module):
    """It halves the maps where it doubles the width."""

    def __init__(self, before, after):
        super().__init__()
        self.first, self.second = (
            conv_norm(before, after, 3, after // before),
            conv_norm(after, after),
        )
        self.shortcut = nn.Identity() if before == after else conv_norm(before, after, 1, 2)

    def forward(self, maps):
        return (self.second(self.first(maps).relu_()) + self.shortcut(maps)).relu_()


def scaled(width, scale):
    """A multiple of 8, which suits every device's convs."""
    return 8 * max(1, round(width * scale / 8))


def resnet(first, stages, blocks, classes, scale):
    first = scaled(first, scale)
    widths = [first, *(first * 2**stage for stage in range(stages) for _ in range(blocks))]
    stem = conv_norm(3, first).append(nn.ReLU(inplace=True))
    last = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))
    model = nn.Sequential(stem, *(Residual(*pair) for pair in pairwise(widths)), last)
    model.stages = [str(blocks * (stage + 1)) for stage in range(stages)]
    return model


def vgg8b(classes, scale):
    """The net of Nøkland and Eidnes 2019. Its hidden linear layer is part of the classifier."""
    *widths, hidden = (scaled(n, scale) for n in (128, 256, 256, 512, 512, 512, 1024))
    blocks = [conv_norm(*pair).append(nn.ReLU(inplace=True)) for pair in pairwise([3, *widths])]
    for i in (2, 4, 5):
        blocks[i].insert(0, nn.MaxPool2d(2))
    last = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4 * widths[-1], hidden))
    last.extend([nn.BatchNorm1d(hidden), nn.ReLU(inplace=True), nn.Linear(hidden, classes)])
    model = nn.Sequential(*blocks, last)
    model.stages = list("1345")
    return model


class Skip(nn.Sequential):
    def forward(self, maps):
        return (super().forward(maps) + maps).relu_()


def small(depth, classes, scale, *, skips=False):
    """Six blocks of `depth` convs each, on maps of 16, 8 and 4 pixels. It trains fast on a CPU.

    With `skips`, a skip connection goes around each pair of convs after a block's first.
    """
    widths, blocks = [3, *(scaled(n, scale) for n in (16, 16, 32, 32, 64, 64))], []
    for i, (before, width) in enumerate(pairwise(widths)):
        block = conv_norm(before, width, stride=2 - i % 2).append(nn.ReLU(inplace=True))
        for _ in range(depth // 2):
            pair = *conv_norm(width, width), nn.ReLU(inplace=True), *conv_norm(width, width)
            block.extend([Skip(*pair)] if skips else [*pair, nn.ReLU(inplace=True)])
        blocks.append(block)
    last = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))
    model = nn.Sequential(*blocks, last)
    model.stages = list("135")
    return model


MODELS = {
    "plain6": partial(small, 1),
    "plain30": partial(small, 5),
    "residual30": partial(small, 5, skips=True),
    "resnet14": partial(resnet, 16, 3, 2),
    "resnet32": partial(resnet, 16, 3, 5),
    "resnet110": partial(resnet, 16, 3, 18),
    "resnet18": partial(resnet, 64, 4, 2),
    "vgg8b": vgg8b,
}
