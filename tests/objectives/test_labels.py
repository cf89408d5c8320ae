"""Labels and layouts as users have them, against torch's own losses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.steps import Wired, loss_of

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.device]


def assert_same(ours, right, *leaves):
    torch.testing.assert_close(*((x, torch.autograd.grad(x, leaves)) for x in (ours, right)))


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.tolist, lambda t: t.cpu().numpy()])
def test_probabilities_and_multi_hot_labels(form):
    logits, probs = torch.randn(5, 3, requires_grad=True), torch.rand(5, 3).softmax(1)
    ours = o.CrossEntropy(head=nn.Identity(), label_smoothing=0.1)(logits, form(probs))
    assert_same(ours, F.cross_entropy(logits, probs, label_smoothing=0.1), logits)
    hot, several = (probs > 0.3).long(), o.CrossEntropy(head=nn.Identity(), multilabel=True)
    right = F.binary_cross_entropy_with_logits(logits, hot.double(), reduction="none")
    assert_same(several(logits, form(hot)), right.mean(), logits)
    right = F.binary_cross_entropy_with_logits(logits[1:], hot[1:].double())
    hot[0] = -100
    assert_same(several(logits, form(hot)), right, logits)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: torch.ones(4, 5, 5).long(), "DenseCrossEntropy"),
        (lambda: torch.eye(4, 3).long(), "multilabel=True"),
        (lambda: torch.ones(4, 2), r"target of \(4, 3\)"),
    ],
)
def test_labels_of_another_kind_name_the_fix(target, message):
    with pytest.raises(ValueError, match=message):
        o.CrossEntropy(3).prepare_local(torch.ones(4, 2, 5, 5), target())


@pytest.mark.parametrize("kind", ["long", "bytes with a channel axis", "larger", "soft"])
def test_a_label_for_each_pixel(kind):
    objective = o.DenseCrossEntropy(3, ignore_index=255)
    maps, side = torch.randn(2, 4, 5, 5, requires_grad=True), 10 if kind == "larger" else 5
    labels = torch.randint(3, (2, side, side))
    labels[0, :2] = 255
    target = {
        "bytes with a channel axis": labels.byte()[:, None],
        "soft": torch.rand(2, 3, 5, 5).softmax(1),
    }.get(kind, labels)
    ours, head = objective(maps, target), objective.head
    logits = F.conv2d(maps, head.weight[..., None, None], head.bias)
    torch.testing.assert_close(objective.predict(maps), logits)
    logits = F.interpolate(logits, side, mode="bilinear")
    right = F.cross_entropy(logits, target) if kind == "soft" else None
    right = F.cross_entropy(logits, labels, ignore_index=255) if right is None else right
    assert_same(ours, right, maps, head.weight, head.bias)
    assert objective(maps, torch.full_like(labels, 255)) == 0


@pytest.mark.parametrize("at_once", [2**24, 22])
@pytest.mark.parametrize("shift", [0, 1, 2])
def test_the_next_token_in_chunks(shift, at_once, monkeypatch):
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", at_once)
    head = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 7))
    tokens, labels = torch.randn(3, 6, 4, requires_grad=True), torch.randint(7, (3, 6))
    mask = torch.ones(3, 6).long()
    labels[0, 3], mask[1, :2], mask[2, 4:] = -100, 0, 0
    objective, leaves = o.DenseCrossEntropy(head=head, shift=shift), [tokens, *head.parameters()]

    def right():
        goal = labels.where(mask == 1, -100)[:, shift:].where(mask[:, : 6 - shift] == 1, -100)
        assert objective.count_local(labels, mask) == (goal != -100).sum()
        return F.cross_entropy(head(tokens)[:, : 6 - shift].mT, goal)

    assert_same(3 * objective(tokens, labels, mask=mask), 3 * right(), *leaves)
    losses = objective(tokens, labels, mask=mask), right()
    firsts = (torch.autograd.grad(loss, tokens, create_graph=True)[0] for loss in losses)
    assert_same(*(first.square().sum() for first in firsts), *leaves)


def test_all_logits_are_never_held(monkeypatch):
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", 1000)
    sizes = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    objective = o.DenseCrossEntropy(head=nn.Sequential(nn.Tanh(), nn.Linear(2, 100)), shift=1)
    with Sizes():
        objective(torch.randn(4, 50, 2, requires_grad=True), torch.randint(100, (4, 50)))
    assert max(sizes) == 1000


def test_a_head_with_a_feedback_rule_keeps_it(way):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    objectives = {"0": o.DenseCrossEntropy(head=model[1])}
    net = sg.attach(model, objectives, feedback={"1": sg.feedback.Fixed(torch.zeros(3, 2))})
    loss_of(net, way, torch.randn(2, 4, 2), local_target=torch.ones(2, 4).long()).backward()
    assert not model[0].weight.grad.any()


@pytest.mark.parametrize(("layer", "channels"), [(nn.Linear(5, 7), 7), (nn.Conv1d(6, 2, 1), 2)])
def test_new_objectives_take_the_axis_from_their_layer(layer, channels):
    net = sg.attach(layer.to(torch.empty(0)), o.Probe(3))
    assert net.predict(torch.ones(4, 6, 5))[""].shape == (4, 3)
    assert net.objectives[""].head.weight.shape == (3, channels)


def test_views_on_their_own_axis_are_mentioned():
    with pytest.raises(ValueError, match=r"\(batch, views, features\).*flatten\(0, 1\)"):
        o.SupCon()(torch.ones(4, 2, 8), [0, 1, 0, 1])


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("pick", [("logits", "chosen", "levels"), lambda y: tuple(y.values())])
def test_several_tensors_of_an_output(pick, reach, way):
    def routing(self, x):
        logits = self.gate(x)
        return {"logits": logits, "chosen": logits.argmax(1), "levels": [self.other(x).sin()]}

    def objective(parts, _):
        logits, chosen, (level,) = parts
        return F.cross_entropy(logits.mul_(2), chosen) * level.sum()

    router = Wired(routing, gate=nn.Linear(3, 4), other=nn.Linear(3, 2))
    model = Wired(lambda self, x: 0 * self.router(x)["logits"].sum(), router=router)
    net, x = sg.attach(model, {"router": objective}, pick=pick, reach=reach), torch.randn(5, 3)
    right = objective(tuple(router(x).values()), None)
    grads = [torch.autograd.grad(y, router.parameters()) for y in (loss_of(net, way, x), right)]
    torch.testing.assert_close(*grads)
