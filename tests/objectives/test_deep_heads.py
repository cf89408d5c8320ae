"""The pyramid, and AugLocal's own heads."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.steps import batch_norm


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("side", "widths"), [(32, [8, 16, 16]), (9, [8, 16]), (4, [])])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_pyramid_sizes_itself_and_is_the_plain_stack(side, widths, compiled):
    model, x = nn.Sequential(nn.Conv2d(1, 4, 1)), torch.randn(3, 1, side, side)
    plain, head, y = copy.deepcopy(model), sg.heads.Pyramid(5, widest=16), torch.arange(3)
    net = sg.attach(model, {"0": o.CrossEntropy(head=head)})
    call, head = torch.compile(net, fullgraph=True, backend="aot_eager"), net.objectives["0"].head
    (0 * (call if compiled else net)(x, local_target=y).sum()).backward()
    assert [len(conv.weight) for conv in head.convs if conv.weight.requires_grad] == widths
    maps = plain(x)
    for conv, norm, _ in zip(head.convs, head.norms, widths, strict=False):
        maps = batch_norm(F.conv2d(maps, conv.weight, None, 2, 1), norm.weight, norm.bias).relu()
    first, last = head.layers
    hidden = batch_norm(F.linear(maps.mean((2, 3)), first.weight), None, first.bias).relu()
    logits = F.linear(hidden, last.weight, last.bias)
    expected = torch.autograd.grad(F.cross_entropy(logits, y), plain[0].weight)[0]
    torch.testing.assert_close(model[0].weight.grad, expected)

    fresh = sg.attach(plain, {"0": o.CrossEntropy(head=sg.heads.Pyramid(5, widest=16))})
    fresh.load_state_dict(net.state_dict())
    larger = torch.randn(3, 1, 40, 40)
    torch.testing.assert_close(fresh.predict(larger)["0"], net.predict(larger)["0"])


def test_a_pyramid_refuses_padding():
    objective = o.CrossEntropy(head=sg.heads.Pyramid(5))
    with pytest.raises(TypeError, match="would read the padding"):
        objective(torch.randn(2, 4, 9, 9), [0, 1], mask=torch.ones(2, 9, 9).bool())


def resnet32_shapes():
    widths = [3] + [16] * 6 + [32] * 5 + [64] * 5
    steps = pairwise(widths)
    return nn.Sequential(*(nn.Conv2d(a, b, 1, 2 if b == 2 * a else 1) for a, b in steps))


def auglocal(depth):
    names, x = [str(i) for i in range(16)], torch.ones(2, 3, 32, 32)
    return sg.heads.from_later_layers(resnet32_shapes(), names, 10, x, depth=depth, form="auglocal")


def blocks_of(head):
    return [(block.first[0].out_channels, block.first[0].stride[0]) for block in head[:-1]]


def test_auglocals_own_form():
    heads = auglocal(None)
    assert list(heads) == [str(i) for i in range(12)]  # the last four train together
    assert blocks_of(heads["0"]) == [(16, 1), (32, 2), (64, 2)]
    assert [type(part) for part in heads["0"][1].shortcut] == [nn.Conv2d, nn.BatchNorm2d]
    assert heads["0"](torch.ones(2, 16, 32, 32)).shape == (2, 10)
    assert heads["0"][-1].layers[0].weight.shape == (10, 64)  # after the global mean
    assert blocks_of(auglocal(1)["0"]) == [(64, 2)]
    assert [len(head) - 1 for head in auglocal(5).values()] == [5] * 7 + [4] * 3


def test_auglocal_refuses_tokens_and_too_few_layers():
    model, options = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), {"form": "auglocal"}
    with pytest.raises(ValueError, match=r'layer "0" gives \(2, 5, 4\).*form="copies"'):
        sg.heads.from_later_layers(model, list("012"), 10, torch.ones(2, 5, 4), **options)
    with pytest.raises(ValueError, match="Pass a lower depth"):
        auglocal(15)
