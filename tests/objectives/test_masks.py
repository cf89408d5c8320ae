"""Padding and ignored labels change no loss and no gradient."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.steps import Wired, loss_of

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.device]


def labels(positions):
    return torch.tensor([0, 1, 0, 1])


def features(positions):
    return torch.randn(4, 5, *positions)


def images(positions):
    return torch.rand(4, 2, *(2 * n for n in positions))


WITH_LABELS = {
    "SupCon": o.SupCon,
    "class maps": partial(o.FeatureMapContrast, positives="class"),
    "CrossEntropy": partial(o.CrossEntropy, 2),
    "Probe": partial(o.Probe, 2),
    "sim": partial(o.PredSim, 2, "sim"),
    "ForwardForward": o.ForwardForward,
    "ChannelCompetition": partial(o.ChannelCompetition, 2),
}
CASES = {name: (make, labels) for name, make in WITH_LABELS.items()} | {
    "maps": (o.FeatureMapContrast, labels),
    "Decorrelation": (partial(o.Decorrelation, 0.5), labels),
    "Reconstruction": (o.Reconstruction, images),
    "InfoPro": (o.InfoPro, lambda positions: (images(positions), labels(positions))),
    "dense": (partial(o.DenseCrossEntropy, 3), lambda p: torch.randint(3, (4, *p))),
    "larger labels": (partial(o.DenseCrossEntropy, 3), lambda p: (3 * images(p)[:, 0]).long()),
    "Hint": (o.Hint, features),
    "cosine": (partial(o.Hint, "cosine"), features),
    "Hint to a vector": (o.Hint, lambda _: torch.randn(4, 5)),
    "AttentionTransfer": (o.AttentionTransfer, features),
    "Relational": (o.Relational, features),
    "SoftTargets": (o.SoftTargets, features),
    "SoftTargets of samples": (o.SoftTargets, lambda _: torch.randn(4, 5)),
}


def padded(tensor, positions, left, value):
    """Two more samples, and three more positions along each axis."""
    if isinstance(tensor, tuple):
        return tuple(padded(part, positions, left, value) for part in tensor)
    sides = []
    if tensor.ndim > len(positions) and tensor.shape[-1] in (positions[-1], 2 * positions[-1]):
        more = 3 * tensor.shape[-1] // positions[-1]
        sides = ([more, 0] if left else [0, more]) * len(positions)
    sides += [0, 0] * (tensor.ndim - 1 - len(sides) // 2) + [0, 2]
    return F.pad(tensor, sides, value=value if tensor.is_floating_point() else 1)


def result(objective, output, target, **mask):
    output = output.detach().requires_grad_()
    loss = objective(output, target, **mask)
    leaves = [output, *(p for p in objective.parameters() if p.requires_grad)]
    return loss, *torch.autograd.grad(loss, leaves, materialize_grads=True)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("positions", [(7,), (4, 7)])
@pytest.mark.parametrize("name", CASES)
def test_padding_changes_nothing(name, positions, left):
    make, target_for = CASES[name]
    objective, target = make(channel_dim=1), target_for(positions)
    output = torch.randn(4, 6, *positions)
    loss, grad, *heads = result(objective, output, target)
    pad = partial(padded, positions=positions, left=left)
    mask = pad(torch.ones(4, *positions), value=0)
    found = result(objective, pad(output, value=torch.nan), pad(target, value=0.5), mask=mask)
    torch.testing.assert_close(found, (loss, pad(grad, value=0), *heads))

    nothing = result(objective, pad(output, value=torch.nan), pad(target, value=0.5), mask=0 * mask)
    assert not any(part.any() for part in nothing)


@pytest.mark.parametrize("name", ["pred", "unsupervised", "patches", "NTXent", "narrow"])
def test_what_the_padding_holds_changes_nothing(name):
    objective = {
        "pred": o.PredSim(2, channel_dim=1),
        "unsupervised": o.PredSim(mode="unsupervised", channel_dim=1),
        "patches": o.PatchInfoNCE(2, 3, channel_dim=1),
        "NTXent": o.NTXent(channel_dim=1),
        "narrow": o.PredSim(2, "sim", channel_dim=1),
    }[name]
    output = torch.randn(4, 2 if name == "narrow" else 6, 8)
    mask = torch.arange(8) < torch.tensor([[8], [5], [6], [4]])
    objective.prepare_local(output, labels(()))
    for parameter in objective.parameters():
        nn.init.normal_(parameter)
    results = []
    for value in (torch.nan, 3.0):
        filled = output.where(mask[:, None], value)
        extra = {"layer_input": filled.sin()} if name == "unsupervised" else {}
        results.append(result(copy.deepcopy(objective), filled, labels(()), mask=mask, **extra))
    torch.testing.assert_close(*results)
    assert results[0][1].any()
    assert not results[0][1].where(~mask[:, None], 0).any()


def test_sequences_of_different_lengths_are_pooled_as_each_alone():
    objective, output = o.CrossEntropy(3, channel_dim=-1), torch.randn(4, 8, 5)
    lengths = torch.tensor([8, 5, 1, 2])
    alone = [objective.predict(row[None, :n]) for row, n in zip(output, lengths, strict=True)]
    found = objective.predict(output, torch.arange(8) < lengths[:, None])
    torch.testing.assert_close(found, torch.cat(alone))


@pytest.mark.parametrize("name", [*WITH_LABELS, "DRTP", "predsim"])
def test_ignore_index(name):
    make = WITH_LABELS.get(name) or partial(o.DRTP if name == "DRTP" else o.PredSim, 2)
    objective, output = make(ignore_index=-1), torch.randn(6, 4, 3, 3)
    loss, grad, *heads = result(objective, output[:4], labels(()))
    found = result(objective, output, torch.tensor([0, 1, 0, 1, -1, -1]))
    torch.testing.assert_close(found, (loss, torch.cat([grad, 0 * grad[:2]]), *heads))


def test_attach_passes_the_mask_only_where_it_is_given(way):
    seen = {}

    def noting(name):
        return lambda y, _, mask="absent": seen.update({name: mask}) or y.sum()

    model = Wired(lambda self, x, keep: self.b(self.a(x)), a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    masks = {"a": sg.targets.Argument("keep")}
    net = sg.attach(model, {name: noting(name) for name in "ab"}, mask=masks)
    loss_of(net, way, torch.ones(1, 2), keep=[1]).backward()
    assert seen == {"a": [1], "b": "absent"}


def test_masks_that_cannot_serve():
    output, mask = torch.ones(4, 6, 5), torch.ones(4, 6)
    with pytest.raises(ValueError, match=r"mask of shape \(4, 5\).*channel_dim"):
        o.SupCon(channel_dim=1)(output, labels(()), mask=mask)
    with pytest.raises(TypeError, match="the head has no parameter `mask`"):
        o.SupCon(head=nn.Flatten())(output, labels(()), mask=mask)
    with pytest.raises(TypeError, match="objective has no parameter `mask`"):
        sg.attach(nn.Linear(2, 2), o.WeightedSum((1, o.SupCon()), (1, nn.MSELoss())), mask=0)
