"""A tuple as `pick`, and the other objectives that wrap one, lose no part of the protocol."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests import standin
from tests.compiling import Counting
from tests.steps import Wired, loss_of, task

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]


def pyramid():
    def levels(self, x):
        return {"fine": (fine := self.a(x)), "coarse": self.b(fine)}

    neck = Wired(levels, a=nn.Conv2d(1, 2, 1), b=nn.Conv2d(2, 2, 2, 2))
    return Wired(lambda self, x: sum(map(task, self.neck(x).values())), neck=neck)


def test_padding_is_left_out_of_each_picked_tensor():
    two = Wired(
        lambda self, x: (x * self.w, 2 * x * self.w, x[:, 0] * self.w),
        w=nn.Parameter(torch.ones(())),
    )
    model = Wired(lambda self, x, key_padding_mask: self.f(x)[0], f=two)
    net = sg.attach(model, {"f": o.Hint(head=nn.Identity(), channel_dim=-1)}, pick=(0, 1, 2))
    x, mask = torch.tensor([[[0.0], [8.0]]]), torch.tensor([[1, 0]])
    net(x, key_padding_mask=1 - mask, local_target=(0 * x, 0 * x, 0 * x[:, 0])).sum().backward()
    assert (net.losses["f"], two.w.grad) == (0, 8)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_share_is_of_all_picked_tensors_together(layout, compiled, way, device):
    if compiled and layout == torch.channels_last and device.type == standin.NAME:
        pytest.skip("torch traces the stand-in's convs as contiguous, which they are not")
    model, x, mask = (
        pyramid().to(memory_format=layout),
        torch.randn(2, 1, 4, 4),
        torch.rand(2, 4, 4) < 0.7,
    )
    goals, plain = (torch.randn(2, 2, 4, 4), torch.randn(2, 2, 2, 2)), copy.deepcopy(model)
    options = {"pick": ("fine", "coarse"), "target": 0, "mask": 1, "weight": sg.Share(0.5)}
    net = sg.attach(model, {"neck": o.Hint(head=nn.Identity())}, **options)
    call = torch.compile(net, backend=Counting(), fullgraph=True) if compiled else net
    loss_of(call, way, x, local_target=(goals, mask)).backward()

    outputs = list(plain.neck(x).values())
    maps = [each.detach().requires_grad_() for each in outputs]
    pairs = zip(maps, goals, (mask, mask[:, ::2, ::2]), strict=True)
    local = sum((y - goal).movedim(1, -1)[valid].square().mean() for y, goal, valid in pairs)
    g, u = torch.autograd.grad(sum(map(task, maps)), maps), torch.autograd.grad(local, maps)
    factor = 0.5 * nn.utils.get_total_norm(g) / nn.utils.get_total_norm(u)
    torch.autograd.backward(outputs, [a + factor * b for a, b in zip(g, u, strict=True)])
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


WRAPPERS = {
    "alone": (lambda objective: objective, False),
    "summed": (lambda objective: o.WeightedSum((1, objective)), False),
    "forward gradient": (o.ForwardGradient, False),
    "picked": (lambda objective: objective, True),
    "summed and picked": (lambda objective: o.WeightedSum((1, objective)), True),
}


def flat(value):
    return (
        [leaf for part in value for leaf in flat(part)]
        if isinstance(value, tuple | list)
        else [value]
    )


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_optional_part_through_every_wrapper(wrapper):
    wrap, is_picked = WRAPPERS[wrapper]
    keys = ("fine", "coarse") if is_picked else ("fine",)
    x, labels, mask = torch.randn(4, 1, 4, 4), torch.tensor([0, 1, 0, 2]), torch.rand(4, 4, 4) < 0.7
    mask[3] = False

    def attached(objective, **options):
        torch.manual_seed(0)
        pick = keys if is_picked else "fine"
        return sg.attach(pyramid(), {"neck": wrap(objective)}, pick=pick, **options)

    def by_hand(make, net, call):
        return [call(make(), net.model.neck(x)[key]) for key in keys]

    def classifier():
        return o.CrossEntropy(3, label_smoothing=0.1)

    net, given = attached(classifier(), target=0, mask=1), {"local_target": (labels, mask)}
    loss = net(x, return_local_loss=True, **given)[1]
    torch.testing.assert_close(
        loss, sum(by_hand(classifier, net, lambda f, y: f(y, labels, mask=mask)))
    )
    expected = by_hand(classifier, net, lambda f, y: f.predict(y, mask))
    torch.testing.assert_close(flat(net.predict(x, **given)["neck"]), expected)
    assert flat(net.count_local(x, **given)["neck"]) == [3] * len(keys)
    with pytest.raises(ValueError, match="Expected 4 integer labels"):  # prepare_local
        net(x, local_target=(labels[:3], mask))

    def head_gradient(**options):
        net.zero_grad()
        output = net(x, **given, **options)
        for part in net.objectives.modules():  # scheduled
            part.label_smoothing = 0.9 - getattr(part, "label_smoothing", 0)
        output.backward()
        for part in net.objectives.modules():
            part.label_smoothing = 0.9 - part.label_smoothing
        return [p.grad for p in net.objectives.parameters()]

    def halves(counts):
        return list(map(halves, counts)) if isinstance(counts, list) else torch.tensor(0.5)

    right = torch.autograd.grad(loss, list(net.objectives.parameters()))
    torch.testing.assert_close(head_gradient(), right)
    portions = {"neck": halves(net.count_local(x, **given)["neck"])}
    torch.testing.assert_close(head_gradient(local_portions=portions), [g / 2 for g in right])

    report = sg.audit(attached(o.SupCon()), x, local_target=labels)
    assert report.objectives["neck"].lonely_anchors == 2 * len(keys)
    net = attached(o.Probe(3), reach="upstream")  # sends_nothing
    net(x, local_target=labels, return_local_loss=True)[1].backward()
    assert [p.grad for p in net.model.parameters()] == [None] * 4
    for make in (o.NTXent, o.SupCon):  # joins_runs
        net = attached(make())
        loss = net(sg.Views(x, -x), local_target=labels, return_local_loss=True)[1]
        views = [net.model.neck(each) for each in (x, -x)]
        torch.testing.assert_close(
            loss, sum(make()((views[0][k], views[1][k]), labels) for k in keys)
        )
    net = attached(o.PredSim(mode="unsupervised"))  # layer_input
    expected = by_hand(
        lambda: o.PredSim(mode="unsupervised"), net, lambda f, y: f(y, layer_input=x)
    )
    torch.testing.assert_close(net(x, return_local_loss=True)[1], sum(expected))


def test_a_function_in_a_sum_still_gets_the_tuple():
    total = o.WeightedSum(
        (1, lambda levels, _: levels[0].sum() * levels[1].sum()), (1, o.Decorrelation())
    )
    net, x = sg.attach(pyramid(), {"neck": total}, pick=("fine", "coarse")), torch.randn(2, 1, 4, 4)
    a, b = net.model.neck(x).values()
    expected = a.sum() * b.sum() + o.Decorrelation()(a) + o.Decorrelation()(b)
    torch.testing.assert_close(net(x, return_local_loss=True)[1], expected)


class Standardised(nn.Conv2d):
    def applied(self):
        return F.layer_norm(self.weight, self.weight.shape[1:])

    def forward(self, x):
        return F.conv2d(F.pad(x, (1, 0, 1, 0)), self.applied(), bias=self.bias, stride=self.stride)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rule", ["feedback", "hebbian"])
def test_rules_on_a_conv_with_its_own_forward(rule, compiled):
    layer, stock, x = Standardised(2, 3, 2, 2), nn.Conv2d(2, 3, 2, 2), torch.randn(2, 2, 5, 5)
    stock.load_state_dict({"weight": layer.applied(), "bias": layer.bias})
    matrix, found = torch.randn_like(layer.weight), []
    for module, pad in ((layer, torch.clone), (stock, lambda x: F.pad(x, (1, 0, 1, 0)))):
        options = (
            {"feedback": sg.feedback.Fixed(matrix)}
            if rule == "feedback"
            else {"objectives": o.Hebbian("soft")}
        )
        net, leaf = sg.attach(module, **options), x.clone().requires_grad_()
        call = torch.compile(net, backend=Counting(), fullgraph=True) if compiled else net
        task(call(pad(leaf))).backward()
        found.append((leaf.grad, module.bias.grad))
    torch.testing.assert_close(*found)
    (expected,) = torch.autograd.grad(layer.applied(), layer.weight, stock.weight.grad)
    torch.testing.assert_close(layer.weight.grad, expected)


def test_a_forward_that_applies_its_weight_in_another_way_is_refused():
    class Product(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    for options in ({"feedback": sg.feedback.Random()}, {"objectives": o.Hebbian()}):
        with pytest.raises(TypeError, match=r"(?s)in one call of F.linear.*the model itself"):
            sg.attach(Product(2, 2), **options)(torch.ones(2, 2))
    with pytest.raises(ValueError, match="whole output"):
        sg.attach(nn.Linear(2, 2), o.Hebbian(), pick=torch.relu)
