"""The objectives with a tensor as their target, against their formulas written with loops."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sidegrad import objectives as o

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.device]

# One sample of the output and of the target, the output's channel axis, and the common grid.
FORMS = {
    "vectors": ((6,), (4,), None, ()),
    "maps": ((3, 4, 4), (5, 4, 4), None, (4, 4)),
    "maps of other sizes": ((3, 6, 2), (5, 3, 4), None, (3, 2)),
    "channels last": ((4, 4, 3), (2, 2, 5), -1, (2, 2)),
    "tokens": ((7, 3), (7, 5), -1, (7,)),
    "maps from tokens": ((3, 4, 4), (4, 5), None, (2, 2)),
    "tokens from maps": ((9, 3), (5, 3, 3), -1, (3, 3)),
    "maps from a vector": ((3, 4, 4), (5,), None, ()),
}


def first(sample, last):
    """As (channels, *positions), with tokens on a square if `last` says so."""
    return sample.movedim(-1, 0) if last else sample


def on_grid(sample, grid):
    """As (cells, channels)."""
    if not grid:
        return sample.reshape(len(sample), -1).mean(1)[None]
    if sample.ndim - 1 < len(grid):
        sample = sample.unflatten(1, [round(sample.shape[1] ** 0.5)] * 2)
    return getattr(F, f"adaptive_avg_pool{len(grid)}d")(sample, grid).flatten(1).T


def pairs(output, target, form):
    _, theirs, axis, _ = FORMS[form]
    last = len(theirs) == 2 or (axis == -1 and output.ndim == target.ndim)
    return [(first(s, axis == -1), first(t, last)) for s, t in zip(output, target, strict=True)]


def hint(cosine, output, target, form, head):
    terms = []
    for s, t in pairs(output, target, form):
        for a, b in zip(on_grid(s, FORMS[form][3]), on_grid(t, FORMS[form][3]), strict=True):
            r = head.weight @ a + head.bias
            terms.append(1 - r @ b / r.norm() / b.norm() if cosine else (r - b).square().mean())
    return torch.stack(terms).mean()


def attention(output, target, form, _):
    def a(sample):
        if sample.ndim == 1:
            energy = on_grid(sample[None], (4,)).square()
        else:
            energy = on_grid(sample, FORMS[form][3]).square().mean(1)
        return energy / energy.norm()

    return torch.stack([(a(s) - a(t)).square() for s, t in pairs(output, target, form)]).mean()


def relational(output, target, *_):
    def huber(a, b):
        return (a - b).square() / 2 if (a - b).abs() < 1 else (a - b).abs() - 0.5

    def distance(x, i, j):
        mean = sum((a - b).norm() for a, b in itertools.permutations(x, 2)) / (n * (n - 1))
        return (x[i] - x[j]).norm() / mean if i != j else x.new_zeros(())

    def angle(x, i, j, k):
        a, b = x[j] - x[i], x[k] - x[i]
        return a @ b / a.norm() / b.norm() if a.any() and b.any() else x.new_zeros(())

    s, t, n = output.flatten(1), target.flatten(1), len(output)
    terms = [
        sum(huber(f(s, *at), f(t, *at)) for at in itertools.product(range(n), repeat=k)) / n**k
        for f, k in ((distance, 2), (angle, 3))
    ]
    return terms[0] + 2 * terms[1]


def soft(output, target, form, head):
    terms, grid = [], FORMS[form][3]
    for s, t in pairs(output, target, form):
        rows = on_grid(s, grid) if grid or s.ndim == 1 else on_grid(s, (3, 3)).T.reshape(1, -1)
        for a, b in zip(rows, on_grid(t, grid), strict=True):
            p, q = (b / 3).softmax(0), ((head.weight @ a + head.bias) / 3).softmax(0)
            terms.append(9 * (p * (p / q).log()).sum())
    return torch.stack(terms).mean()


CASES = {
    "mse": (o.Hint, partial(hint, False)),
    "cosine": (partial(o.Hint, "cosine"), partial(hint, True)),
    "attention": (o.AttentionTransfer, attention),
    "relational": (o.Relational, relational),
    "soft": (partial(o.SoftTargets, 3.0), soft),
}


def assert_same(objective, reference, output, target, form=None):
    loss = objective(output, target)
    leaves = [output, *objective.parameters()]
    losses = loss, reference(output, target, form, getattr(objective, "head", None))
    torch.testing.assert_close(*((each, torch.autograd.grad(each, leaves)) for each in losses))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(name, form):
    (ours, theirs, axis, _), (make, reference) = FORMS[form], CASES[name]
    output, target = torch.randn(4, *ours, requires_grad=True), torch.randn(4, *theirs)
    if (name, form) == ("attention", "maps from a vector"):
        with pytest.raises(ValueError, match="do not fit the target's"):
            make()(output, target)
    else:
        assert_same(make(channel_dim=axis), reference, output, target, form)


def test_angles_in_chunks_and_with_equal_samples(monkeypatch):
    monkeypatch.setattr("sidegrad.objectives._relational._ANGLES_AT_ONCE", 50)
    target, largest = torch.randn(5, 2), [0]
    target[3] = target[1]

    def note(tensor):
        largest[0] = max(largest[0], tensor.numel())
        return tensor.detach()

    output = torch.randn(5, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        o.Relational()(output, target)
    assert largest == [25]
    assert_same(o.Relational(), relational, output, target)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("samples", [0, 1, 3])
def test_empty_single_and_all_zero_batches_are_finite(name, samples):
    output = torch.zeros(samples, 3, 2, 2, requires_grad=True)
    loss = CASES[name][0]()(output, torch.zeros(samples, 4, 2, 2))
    assert loss.isfinite()
    assert torch.autograd.grad(loss, output)[0].isfinite().all()
    assert samples or loss == 0


def test_heads_of_ones_own():
    output, target = torch.randn(4, 3, 4, 4), torch.randn(4, 5, 2, 2)
    head = nn.Conv2d(3, 5, 3, 2, 1)
    torch.testing.assert_close(o.Hint(head=head)(output, target), F.mse_loss(head(output), target))
    logits, ruled_out = torch.randn(4, 3), torch.tensor([0, 0, -torch.inf]).expand(4, 3)
    right = F.kl_div(logits.log_softmax(1), ruled_out.softmax(1), reduction="batchmean")
    torch.testing.assert_close(o.SoftTargets(1, nn.Identity())(logits, ruled_out), right)


@pytest.mark.parametrize(
    ("objective", "target", "message"),
    [
        (o.Hint(), None, "Teacher"),
        (o.Hint(), (4, 17, 5), "class token"),
        (o.Hint(head=nn.Identity()), (4, 5, 4, 4), "target's 5 channels, found 3"),
        (o.SoftTargets(head=nn.Flatten()), (4, 5), "logits like the target's"),
        (o.Relational(), (3, 5), "each of the 4 samples"),
    ],
)
def test_targets_that_do_not_fit(objective, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        objective(torch.ones(4, 3, 4, 4), target and torch.ones(target))
