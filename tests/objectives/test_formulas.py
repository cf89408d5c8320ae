"""Each built-in is its formula, also on inputs of very different magnitudes."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests import oracles
from tests.steps import with_gradient

pytestmark = pytest.mark.device
SAME, FLAT = nn.Identity(), nn.Flatten()


def kl(x, y, dim, t):
    logs, wanted = (x / t).log_softmax(dim), (y / t).log_softmax(dim)
    return t * t * (wanted.exp() * (wanted - logs)).sum(dim).mean()


def binary_kl(x, y, t=4):
    return kl(*(torch.stack([v, 0 * v]) for v in (x, y)), 0, t)


def units(rows):
    lengths = rows.square().sum(1, keepdim=True)
    return rows / lengths.where(lengths > 0, 1).sqrt() * (lengths > 0)


def attention(x, y):
    return F.mse_loss(*(units(t.square().mean(1).flatten(1)) for t in (x, y)))


def decorrelation(x, _):
    rows = x.transpose(0, 1).flatten(1)
    rows = units(rows - rows.mean(1, keepdim=True))
    return (rows @ rows.T).triu(1).square().sum() * 2 / (len(rows) * (len(rows) - 1))


def dice(p, y):
    sizes = (p + y).sum((2, 3))
    return (1 - 2 * (p * y).sum((2, 3)) / sizes.where(y.sum((2, 3)) > 0, 1)).mean()


def classes(y):
    return y.argmax(1)


def labels(y):
    return torch.arange(len(y)) % 2


def hot(y):
    return (y > 0).to(y.dtype)


def dense(x, y):
    ones = F.one_hot(classes(y), x.shape[1]).movedim(-1, 1)
    return F.cross_entropy(x, classes(y)) + dice(x.softmax(1), ones)


def goodness(x, y):
    logits = x.square().sum((1, 2, 3)) - x[0].numel()
    return -F.logsigmoid(logits.where(labels(y) > 0, -logits)).mean()


def barlow(x, _):
    a, b = ((v - v.mean(0)) / (v.var(0, correction=0) + 1e-5).sqrt() for v in x.flatten(1).chunk(2))
    c = a.T @ b / len(a)
    return (1 - c.diagonal()).square().sum() + 0.005 * (c - c.diagonal().diag()).square().sum()


def vicreg(x, _):
    a, b = x.flatten(1).chunk(2)
    total = 25 * F.mse_loss(a, b)
    for c in (a.T.cov(), b.T.cov()):
        total = total + 12.5 * (1 - (c.diagonal() + 1e-4).sqrt()).relu().mean()
        total = total + (c - c.diagonal().diag()).square().sum() / len(c)
    return total


# The objective, what it takes of the drawn target, and its formula.
FORMULAS = {
    "mse": (o.Hint(head=SAME), None, F.mse_loss),
    "cosine": (o.Hint("cosine", SAME), None, lambda x, y: 1 - (units(x) * units(y)).sum(1).mean()),
    "soft": (o.SoftTargets(), None, lambda x, y: kl(x, y, 1, 4)),
    "binary": (o.SoftTargets(multilabel=True), None, binary_kl),
    "channel": (o.ChannelWise(0.5), None, lambda x, y: kl(x.flatten(2), y.flatten(2), 2, 0.5)),
    "attention": (o.AttentionTransfer(), None, attention),
    "decorrelation": (o.Decorrelation(), None, decorrelation),
    "dense": (o.DenseCrossEntropy(head=SAME, dice=1), classes, dense),
    "multilabel": (
        o.DenseCrossEntropy(head=SAME, dice=1, multilabel=True),
        hot,
        lambda x, y: F.binary_cross_entropy_with_logits(x, hot(y)) + dice(x.sigmoid(), hot(y)),
    ),
    "classifier": (
        o.CrossEntropy(head=FLAT),
        labels,
        lambda x, y: F.cross_entropy(x.flatten(1), labels(y)),
    ),
    "competition": (
        o.ChannelCompetition(2),
        labels,
        lambda x, y: F.cross_entropy(x.square().view(len(x), 2, -1).mean(2), labels(y)),
    ),
    "goodness": (o.ForwardForward(), labels, goodness),
    "supcon": (
        o.SupCon(head=FLAT),
        labels,
        lambda x, y: oracles.contrast(x.flatten(1), labels(y), 0.1),
    ),
    "maps": (
        o.FeatureMapContrast(),
        labels,
        lambda x, _: oracles.contrast(x.view(-1, 6), torch.arange(4 * len(x)) // 4, 0.1),
    ),
    "barlow": (o.BarlowTwins(FLAT), None, barlow),
    "vicreg": (o.VICReg(FLAT), None, vicreg),
}


def drawn(seed, least):
    """Maps with a magnitude for each channel, a target near them, and samples to mask."""
    r, _ = random.Random(seed), torch.manual_seed(seed)
    samples = r.choice([n for n in (1, 2, 6) if n >= least])
    scales = torch.tensor([10 ** r.choice([-6, -3, 0, 0, 0, 4, 9]) for _ in range(3)] + [1.0])
    x = torch.randn(samples, 4, 2, 3) * scales.view(4, 1, 1)
    x[:, 0] *= r.random() < 0.7  # or else it is dead
    y = x + r.choice([0.05, 1]) * torch.randn_like(x)
    if r.random() < 0.3:
        x[:, 1, 0, 0] = y[:, 1, 0, 0] = -1e9
    return x, y, r.choice([0, 0, 2]) if least == 1 else 0


@pytest.mark.parametrize("name", FORMULAS)
def test_mixed_magnitudes(name):
    objective, convert, formula = FORMULAS[name]
    for seed in range(25):
        x, y, more = drawn(seed, 6 if name in ("barlow", "vicreg") else 1)
        expected = with_gradient(lambda x, y=y: formula(x, y.double()), x.double())
        padded = [torch.cat([t, torch.full((more, *t.shape[1:]), 1e30)]) for t in (x, y)]
        mask = torch.arange(len(padded[0])) < len(x) if more else None
        # Squares of 1e9 leave a softmax nothing in float32, and their squares overflow.
        hard = name in ("competition", "vicreg", "barlow", "attention", "decorrelation")
        for dtype in [torch.float64] if hard else [torch.float64, torch.float32]:
            target = (convert or (lambda y: y))(padded[1].to(dtype))
            loss, grad = with_gradient(
                lambda x, t=target, m=mask: copy.deepcopy(objective)(x, t, mask=m),
                padded[0].to(dtype),
            )
            tolerance = 1e-7 if dtype == torch.float64 else 2e-3
            assert abs(loss - expected[0]) <= tolerance * (abs(expected[0]) + 1e-2), seed
            error = (grad[: len(x)] - expected[1]).norm()
            assert error <= tolerance * (expected[1].norm() + 1e-3), seed
            assert not grad[len(x) :].any()


@pytest.mark.parametrize("ruled_out", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("temperature", [0.5, 4])
@pytest.mark.parametrize("share", [False, True])
def test_a_class_that_both_rule_out(ruled_out, temperature, share):
    x, y = torch.randn(2, 3, 5, 4)
    full = [F.pad(t, (0, 0, 0, 1), value=ruled_out) for t in (x, y)]
    for build, factor in (
        (lambda: o.SoftTargets(temperature, channel_dim=1), 1),
        (lambda: o.Hint(head=SAME, channel_dim=1), 5 / 6),
        (lambda: o.ChannelWise(temperature, channel_dim=1), 5 / 6),
    ):
        (objective := build()).has_share = share
        loss, grad = with_gradient(lambda x, f=objective: f(x, full[1]), full[0])
        expected = with_gradient(lambda x, f=build: factor * f()(x, y), x)  # noqa: B023
        torch.testing.assert_close((loss, grad[:, :5]), expected)


CONSTANT = {
    "NTXent on one sample": (o.NTXent, (2, 3), None),
    "SupCon on two of one class": (o.SupCon, (2, 3), [1, 1]),
    "SupCon on two that count": (o.SupCon, (3, 3), [1, -100, 1]),
    "Decorrelation on two": (o.Decorrelation, (2, 3), None),
    "PredSim on one": (lambda: o.PredSim(3, "sim"), (1, 3), [1]),
    "all in the numerator": (
        lambda: o.FeatureMapContrast(positives_inside_log=True),
        (1, 3, 4),
        None,
    ),
}


@pytest.mark.parametrize("case", CONSTANT)
def test_a_share_of_a_constant_loss_is_zero(case):
    build, shape, target = CONSTANT[case]
    for _ in range(5):
        model, x = nn.Linear(3, 5) if len(shape) == 2 else nn.Conv1d(3, 5, 1), torch.randn(shape)
        expected = torch.autograd.grad(model(x).sin().sum(), model.weight)[0]
        sg.attach(model, build(), weight=sg.Share(1))(x, local_target=target).sin().sum().backward()
        torch.testing.assert_close(model.weight.grad, expected)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("weight", [1.0, sg.Share(1)])
@pytest.mark.parametrize(
    "build",
    [
        o.Hint,
        lambda: o.Hint("cosine"),
        o.SoftTargets,
        lambda: o.SoftTargets(multilabel=True),
        o.ChannelWise,
        o.AttentionTransfer,
        o.Relational,
    ],
)
def test_a_twin_teacher_gives_zero(build, weight, hooked, way):
    model, x = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh()), torch.randn(5, 2, 3, 3)
    if hooked:
        model[0].register_forward_hook(lambda _, __, y: F.normalize(y + 1))
    teacher = copy.deepcopy(model)
    net = sg.attach(model, {"0": build()}, target=sg.targets.Teacher(teacher), weight=weight)
    output = net(x, return_local_loss=way == "returned")
    (output.sum() if way == "injected" else output[0].sum() + output[1]).backward()
    teacher(x).sum().backward()
    assert net.losses["0"].abs() < 1e-10
    torch.testing.assert_close(model[0].weight.grad, teacher[0].weight.grad)


def test_independent_logits():
    x, y = torch.full((2, 3), -5.0), torch.full((2, 3), 5.0)
    assert o.SoftTargets(1, multilabel=True)(x, y).item() == pytest.approx(4.933, abs=1e-3)


@pytest.mark.parametrize("gap", [93, 96, 100])
def test_dice_of_an_absent_class_is_finite(gap):
    x = torch.tensor([0.0, 1, -gap]).view(1, 3, 1, 1).repeat(1, 1, 2, 2)
    objective = o.DenseCrossEntropy(head=SAME, dice=1)
    assert with_gradient(lambda x: objective(x, torch.ones(1, 2, 2).long()), x)[1].isfinite().all()


def test_floats_that_are_no_probabilities():
    nested = (torch.arange(4.0) > torch.arange(3.0)[:, None]).view(1, 3, 2, 2).float()
    for objective, logits, target in (
        (o.DenseCrossEntropy(head=SAME), nested, nested),
        (o.DenseCrossEntropy(head=SAME), nested[:, :1], 255 * nested[:, :1]),
        (o.DenseCrossEntropy(head=SAME, multilabel=True), nested, -nested),
        (o.CrossEntropy(head=FLAT), nested, nested.flatten(1)),
        (o.CrossEntropy(head=FLAT, multilabel=True), nested, 2 * nested.flatten(1)),
    ):
        with pytest.raises(ValueError, match=r"within \[0, 1\].*multilabel=True"):
            objective(logits, target)
    objective = o.DenseCrossEntropy(head=SAME, multilabel=True, dice=1)
    assert objective(40 * nested - 20, nested.bool()) < 1e-6


@pytest.mark.parametrize(("ours", "theirs"), [(18, 24), (24, 18), (10, 25), (65, 513), (7, 28)])
def test_a_size_that_no_stride_explains(ours, theirs):
    maps, target = torch.randn(1, 2, ours, ours), torch.zeros(1, theirs, theirs).long()
    for call in (
        lambda: o.DenseCrossEntropy(2)(maps, target),
        lambda: o.PixelContrast()(maps, target),
        lambda: o.Hint()(maps, maps, mask=target + 1),
    ):
        if theirs in (513, 28):
            assert call().isfinite()
        else:
            with pytest.raises(ValueError, match=r"No stride.*crop.*resize"):
                call()
