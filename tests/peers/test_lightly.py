"""The losses over views, against lightly's."""

import copy
import runpy

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests import oracles
from tests.project import ROOT
from tests.steps import with_gradient

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("float64")]


@pytest.fixture
def losses():
    from lightly import loss

    return loss


@pytest.mark.parametrize("name", ["VICReg", "BarlowTwins"])
def test_two_views(name, losses):
    ours, theirs = getattr(sg.objectives, name)(nn.Flatten()), getattr(losses, f"{name}Loss")()
    views = 0.7 * torch.randn(2, 9, 5)
    found = with_gradient(lambda views: ours(tuple(views)), views)
    torch.testing.assert_close(found, with_gradient(lambda views: theirs(*views), views))


@pytest.mark.parametrize("sides", [(12, 8), (12, 12, 8, 8)])
def test_the_simclr_example(sides, losses):
    """lightly's NT-Xent takes two views. More are checked against the formula."""
    script = runpy.run_path(str(ROOT / "examples/simclr.py"))
    net, images = script["build"](), torch.rand(6, 1, 8, 8)
    plain = copy.deepcopy(nn.ModuleList([net.model, *(o.head for o in net.objectives.values())]))
    views = [script["crop"](images, side) for side in sides]
    net(sg.Views(*views), return_local_loss=True)[1].backward()

    total = 0
    for stage, head in zip(plain[0], plain[1:], strict=True):
        views = list(map(stage, views))
        rows = list(map(head, views))
        if len(sides) == 2:
            total += losses.NTXentLoss(script["TEMPERATURE"])(*rows)
        else:
            total += oracles.contrast(torch.cat(rows), [*range(6)] * 4, script["TEMPERATURE"])
    total.backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (net, plain)))
