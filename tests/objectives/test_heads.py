import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import heads
from sidegrad import objectives as o
from tests.steps import assert_matches_oracle, batch_norm, conv_block

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.device]


def test_the_conv_head_is_the_layers_that_it_names():
    head, maps = heads.Conv(3, [5], convs=2, channels=6, cells=2), torch.randn(4, 2, 5, 5)
    found, x = head(maps), maps
    for conv, norm in zip(head.convs, head.norms, strict=True):
        x = batch_norm(F.conv2d(x, conv.weight, padding=1), norm.weight, norm.bias).relu()
    first, last = head.layers
    x = batch_norm(
        F.linear(F.adaptive_avg_pool2d(x, 2).flatten(1), first.weight), None, first.bias
    ).relu()
    torch.testing.assert_close(found, F.linear(x, last.weight, last.bias))
    torch.testing.assert_close(head.eval()(maps[:1]), head(maps)[:1])


@pytest.mark.parametrize("kind", [heads.MLP, heads.Conv])
def test_padding_changes_nothing(kind):
    head, tokens = kind(3, channel_dim=-1), torch.randn(2, 7, 4)
    mask = (torch.arange(7) < 5).expand(2, 7)
    torch.testing.assert_close(head(tokens, mask), head(tokens[:, :5]))


@pytest.mark.parametrize("kind", [heads.MLP, heads.Conv])
@pytest.mark.parametrize(
    "name", ["SupCon", "CrossEntropy", "SoftTargets", "InfoPro", "Hint", "dense", "decoder"]
)
def test_any_objective_that_takes_a_head(kind, name, way):
    labels, images, pooling, pointwise = (
        torch.tensor([0, 1, 0, 1]),
        torch.rand(4, 3, 4, 4),
        kind(3, 4),
        kind(3, 4, cells=None),
    )
    objective, target = {
        "SupCon": (o.SupCon(head=pooling), labels),
        "CrossEntropy": (o.CrossEntropy(head=pooling), labels),
        "SoftTargets": (o.SoftTargets(head=pooling), torch.randn(4, 3)),
        "InfoPro": (o.InfoPro(head=pooling), (images, labels)),
        "Hint": (o.Hint(head=pointwise), images),
        "dense": (o.DenseCrossEntropy(head=pointwise), torch.randint(3, (4, 4, 4))),
        "decoder": (o.Reconstruction(pointwise, loss="mse"), images),
    }[name]
    model = nn.Sequential(conv_block()[:2], conv_block()[:2])
    options = {"target": target, "reach": "isolated"}
    assert_matches_oracle(
        model, {"0": objective, "1": copy.deepcopy(objective)}, images, way, **options
    )


def test_heads_from_later_layers(way):
    widths = [3, 4, 4, 4, 6, 6, 8]
    convs = (nn.Conv2d(a, b, 3, 1 + (b > a), 1) for a, b in pairwise(widths))
    model, x = (
        nn.Sequential(*(nn.Sequential(conv, nn.Tanh()) for conv in convs)),
        torch.randn(4, 3, 8, 8),
    )
    state = torch.get_rng_state()
    built = heads.from_later_layers(model, list("012345"), 2, x, depth=2)
    assert torch.equal(state, torch.get_rng_state())
    copies = {
        n: [m for m in head.modules() if isinstance(m, nn.Conv2d)] for n, head in built.items()
    }
    shapes = {n: [(c.in_channels, c.out_channels) for c in each] for n, each in copies.items()}
    assert shapes == {
        "0": [(4, 4), (6, 8)],
        "1": [(4, 6), (6, 8)],
        "2": [(6, 6), (6, 8)],
        "3": [(6, 8)],
        "4": [(6, 8)],
    }
    assert not torch.equal(copies["4"][0].weight, model[5][0].weight)
    objectives = {name: o.CrossEntropy(head=head) for name, head in built.items()}
    assert_matches_oracle(model, objectives, x, way, target=[0, 1, 1, 0], reach="isolated")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (["0", "7"], "matches no module"),
        (["1", "0"], "in the order"),
        (["1", "2"], "found .*a tuple"),
    ],
)
def test_layers_that_cannot_serve(layers, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.RNN(2, 2))
    with pytest.raises(ValueError, match=message):
        sg.heads.from_later_layers(model, layers, 3, torch.ones(4, 2))
