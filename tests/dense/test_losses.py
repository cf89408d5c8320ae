"""The losses for each pixel, against their formulas, in one to three spatial dimensions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests import oracles
from tests.steps import with_gradient

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]
SIZES = pytest.mark.parametrize("size", [(6,), (4, 6), (2, 4, 2)], ids=len)
MASKED = pytest.mark.parametrize("masked", [False, True])


def assert_same(ours, right, maps):
    torch.testing.assert_close(with_gradient(ours, maps), with_gradient(right, maps))


def mask_for(size, masked):
    """The last sample has no valid position."""
    valid = (torch.rand(3, *size) < 0.7) & (torch.arange(3) < 2).view(3, *[1] * len(size))
    return (valid, valid) if masked else (None, torch.ones_like(valid))


def pointwise(head, maps):
    return F.linear(maps.movedim(1, -1), head.weight, head.bias).movedim(-1, 1)


@SIZES
@MASKED
@pytest.mark.parametrize("form", ["integers", "bytes with a channel", "floats"])
def test_pixel_contrast(size, masked, form):
    maps, (mask, valid) = torch.randn(3, 4, *size), mask_for(size, masked)
    labels = torch.randint(4, (3, *(2 * n for n in size)))
    labels[labels == 3] = 255
    given = {"integers": labels, "floats": labels.double()}.get(form, labels[:, None].byte())
    objective = o.PixelContrast(0.2, channel_dim=1, ignore_index=255)

    def right(maps):
        small = labels[(..., *[slice(None, None, 2)] * len(size))]
        kept = valid & (small != 255)
        return oracles.contrast(
            pointwise(objective.head, maps).movedim(1, -1)[kept], small[kept], 0.2
        )

    assert_same(lambda maps: objective(maps, given, mask=mask), right, maps)


def test_pixel_contrast_with_a_head_that_halves_the_maps_and_past_its_limit():
    head, maps, labels = nn.Conv2d(4, 5, 2, 2), torch.randn(2, 4, 4, 4), torch.randint(2, (2, 4, 4))

    def right(maps):
        return oracles.contrast(
            head(maps).movedim(1, -1).flatten(0, 2), labels[:, ::2, ::2].flatten(), 0.1
        )

    assert_same(lambda maps: o.PixelContrast(head=head)(maps, labels), right, maps)
    with pytest.raises(ValueError, match=r"32 anchors.*sampled_anchors=8"):
        o.PixelContrast(max_anchors=16)(maps, labels)
    assert o.PixelContrast(max_anchors=16, sampled_anchors=8)(maps, labels) > 0
    with pytest.raises(ValueError, match=r"label map of shape \(2, 4, 4\).*SupCon"):
        o.PixelContrast()(maps, [0, 1])


@SIZES
@MASKED
@pytest.mark.parametrize("width", [4, 5])
def test_channel_wise(size, masked, width):
    maps, goal, (mask, valid) = (
        torch.randn(3, 4, *size),
        torch.randn(3, width, *size),
        mask_for(size, masked),
    )
    objective = o.ChannelWise(2.0, channel_dim=1)

    def right(maps):
        maps, terms = maps if width == 4 else pointwise(objective.head, maps), []
        for ours, theirs, kept in zip(maps, goal, valid, strict=True):
            logs = [(each[:, kept] / 2).log_softmax(1) for each in (ours, theirs)]
            terms += [4 * F.kl_div(*logs, log_target=True, reduction="batchmean")] * bool(
                kept.any()
            )
        return sum(terms) / len(terms)

    assert_same(lambda maps: objective(maps, goal, mask=mask), right, maps)


@SIZES
@MASKED
@pytest.mark.parametrize("width", [4, 5])
def test_masked_generation(size, masked, width, monkeypatch):
    maps, goal, (mask, valid) = (
        torch.randn(3, 4, *size),
        torch.randn(3, width, *size),
        mask_for(size, masked),
    )
    objective, conv, draws, rand = (
        o.MaskedGeneration(0.4, channel_dim=1),
        getattr(F, f"conv{len(size)}d"),
        [],
        torch.rand,
    )
    objective.prepare_local(maps, goal)
    monkeypatch.setattr(torch, "rand", lambda *a, **k: draws.append(rand(*a, **k)) or draws[-1])

    def right(maps):
        maps, kept = maps if width == 4 else pointwise(objective.connector, maps), valid[:, None]
        first, last = objective.first, objective.last
        hidden = conv(maps * (draws[0] >= 0.4) * kept, first.weight, first.bias, padding=1).relu()
        errors = (conv(hidden * kept, last.weight, last.bias, padding=1) - goal).square()
        return errors.movedim(1, -1)[valid].mean()

    assert_same(lambda maps: objective(maps, goal, mask=mask), right, maps)
    assert draws[0].shape == (3, 1, *size)


def test_masked_generation_draws_anew_and_resumes():
    maps, objective = torch.randn(2, 3, 6, 6), o.MaskedGeneration()
    first, twin, state = objective(maps, maps), o.MaskedGeneration(), torch.get_rng_state()
    twin.load_state_dict(copy.deepcopy(objective.state_dict()))
    assert first != objective(maps, maps) == twin.to(maps.device)(maps, maps)
    assert torch.equal(state, torch.get_rng_state())


@SIZES
@MASKED
@pytest.mark.parametrize(
    "form", ["integers", "floats", "probabilities", "one logit", "one logit, floats"]
)
def test_dice_and_class_weights(size, masked, form):
    classes, (mask, valid) = 2 if "one logit" in form else 3, mask_for(size, masked)
    maps = torch.randn(3, 1 if "one logit" in form else 3, *size)
    labels, weights = torch.randint(classes, (3, *size)), torch.tensor([0.5, 2.0, 1.0])[:classes]
    table, is_void = F.one_hot(labels, classes).movedim(-1, 1).double(), torch.rand(3, *size) < 0.2
    given = labels.masked_fill(is_void, 255)
    given = given[:, None].double() if "floats" in form else given
    given = table.masked_fill(is_void[:, None], 255) if form == "probabilities" else given
    options = {"channel_dim": 1, "ignore_index": 255, "dice": 0.7, "class_weights": weights}
    objective, kept = o.DenseCrossEntropy(head=nn.Identity(), **options), valid & ~is_void

    def right(maps):
        logits, dice = maps if classes == 3 else torch.cat([0 * maps, maps], 1), []
        for p, y, own in zip(logits.softmax(1), table, kept, strict=True):
            for c in range(classes)[-maps.shape[1] :] if own.any() else ():
                dice.append(1 - 2 * (p[c] * y[c])[own].sum() / (p[c] + y[c])[own].sum())
        is_soft = form in ("probabilities", "one logit, floats")
        goal = table.movedim(1, -1)[kept] if is_soft else labels[kept]
        return F.cross_entropy(logits.movedim(1, -1)[kept], goal, weights) + 0.7 * sum(dice) / len(
            dice
        )

    assert_same(lambda maps: objective(maps, given, mask=mask), right, maps)


@pytest.mark.parametrize("form", ["labels", "probabilities", "multilabel"])
def test_class_weights_for_each_sample(form):
    logits, weights, labels = (
        torch.randn(5, 3),
        torch.tensor([0.5, 2.0, 1.0]),
        torch.tensor([0, 1, 2, -100, 1]),
    )
    goal = labels if form == "labels" else torch.rand(5, 3).softmax(1)
    options = {"class_weights": weights.tolist(), "multilabel": form == "multilabel"}
    objective = o.CrossEntropy(head=nn.Flatten(), **options)
    right = F.binary_cross_entropy_with_logits if form == "multilabel" else F.cross_entropy
    assert_same(
        lambda logits: objective(logits, goal), lambda logits: right(logits, goal, weights), logits
    )
    assert form != "labels" or objective.count_local(labels) == 5.5
    assert not objective.state_dict()


def test_class_weights_and_ids_that_do_not_fit(device):
    with pytest.raises(ValueError, match="none below zero"):
        o.CrossEntropy(2, class_weights=[1, -1])
    with pytest.raises(ValueError, match="for 2 classes, found 3"):
        o.DenseCrossEntropy(1, class_weights=[1, 1, 1])(torch.ones(1, 2, 2, 2), torch.ones(1, 2, 2))
    with torch.device("cpu"), pytest.raises(ValueError, match="whole numbers"):
        o.DenseCrossEntropy(3)(torch.ones(1, 2, 2, 2), torch.full((1, 2, 2), 0.5))


@pytest.mark.parametrize("kind", [o.DenseCrossEntropy, o.CrossEntropy])
def test_void_labels_as_floats(kind):
    shape = (4, 1, 1) if kind is o.DenseCrossEntropy else (4,)
    logits, labels = torch.randn(4, 1, *shape[1:]), torch.tensor([0, 1, 255, 1]).view(shape)
    objective = kind(head=nn.Identity(), ignore_index=255)
    assert_same(*(lambda x, y=y: objective(x, y) for y in (labels.double(), labels)), logits)
    assert objective.count_local(labels.double()) == 3


def test_logits_at_two_sizes_get_no_head():
    small = torch.randn(1, 3, 2, 2)
    assert o.SoftTargets()(F.interpolate(small, scale_factor=2), small).abs() < 1e-15


@pytest.mark.parametrize(
    ("channels", "features"), [(455, 4095), (512, 2048), (1024, 4096), (2048, 2048)]
)
def test_default_heads_of_wide_layers(channels, features):
    maps, objective, soft = torch.randn(2, channels, 4, 4), o.CrossEntropy(5), o.SoftTargets()
    logits, head = objective.predict(maps), objective.head
    pooled = F.adaptive_avg_pool2d(maps.cpu(), round((features / channels) ** 0.5)).to(maps.device)
    torch.testing.assert_close(logits, F.linear(pooled.flatten(1), head.weight, head.bias))
    soft(maps, logits.detach())
    assert (soft.head.weight[0].numel(), soft.predict(maps).shape) == (features, (2, 5))


@pytest.mark.parametrize("is_sized", [False, True])
def test_a_stored_head_keeps_its_size(is_sized):
    net, x = (
        sg.attach(nn.Sequential(nn.Conv2d(1, 512, 1)), {"0": o.CrossEntropy(2)}),
        torch.randn(2, 1, 6, 6),
    )
    if is_sized:
        net.initialize(x, local_target=[0, 1])
    weight, bias, held = torch.randn(2, 9 * 512), torch.randn(2), list(map(id, net.parameters()))
    stored = {"objectives./0.head.weight": weight, "objectives./0.head.bias": bias}
    net.load_state_dict(net.state_dict() | stored)
    expected = F.linear(F.avg_pool2d(net.model(x), 2).flatten(1), weight, bias)
    torch.testing.assert_close(net.predict(x)["0"], expected)
    net(x, local_target=[0, 1]).sum().backward()
    torch.testing.assert_close(net.losses["0"], F.cross_entropy(expected, torch.arange(2)))
    assert list(map(id, net.parameters())) == held


def test_a_probe_with_a_head_of_one_s_own():
    head, x = nn.Sequential(nn.Flatten(), nn.Linear(8, 2)), torch.randn(2, 1, 2, 2)
    net = sg.attach(nn.Conv2d(1, 2, 1), o.Probe(head=head))
    net(x, local_target=[0, 1], return_local_loss=True)[1].backward()
    expected = torch.autograd.grad(
        F.cross_entropy(head(net.model(x)), torch.arange(2)), head[1].weight
    )
    torch.testing.assert_close((head[1].weight.grad, net.model.weight.grad), (*expected, None))
    torch.testing.assert_close(net.predict(x)[""], head(net.model(x)))
