"""Hebbian rules and forward gradients, each against an independent form of its rule."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.steps import loss_of

pytestmark = pytest.mark.usefixtures("float64")


def update(patches, weight, rule):
    """The rule, one patch and one unit at a time."""
    total = torch.zeros_like(weight)
    for x in patches:
        u = weight @ x
        for k, w in enumerate(weight):
            y = u[k] if rule == "oja" else (u / 0.5).softmax(0)[k] * (1 if k == u.argmax() else -1)
            total[k] += y * (x - u[k] * w)
    return total / len(patches)


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("rule", ["oja", "soft"])
@pytest.mark.parametrize("kind", ["conv", "linear"])
def test_hebbian_gives_the_rules_update_and_nothing_else(kind, rule, reach, way):
    if kind == "conv":
        layer, x = nn.Conv2d(2, 3, 3, 2, 1, padding_mode="reflect"), torch.randn(2, 2, 5, 5)
    else:
        layer, x = nn.Linear(4, 3), torch.randn(2, 3, 4)
    model = nn.Sequential(nn.PReLU(), layer, nn.ReLU(inplace=True))
    net = sg.attach(model, {"1": o.Hebbian(rule, temperature=0.5)}, weight=2, reach=reach)
    output = net(x, return_local_loss=True)[1] if way == "returned" else 0 * net(x).sum()
    output.backward()
    patches = model[0](x).detach()
    if kind == "conv":
        patches = F.unfold(F.pad(patches, [1] * 4, "reflect"), 3, stride=2).mT
    expected = update(patches.flatten(0, 1), layer.weight.detach().flatten(1), rule)
    torch.testing.assert_close(layer.weight.grad.flatten(1), -2 * expected)
    assert not any(p.grad is not None and p.grad.any() for p in (layer.bias, model[0].weight))


@pytest.mark.parametrize(("normalize", "power"), [(True, 0), (False, 0.5), (True, 0.5)])
def test_softhebbs_rescaled_update(normalize, power, way):
    layer, x = nn.Conv2d(2, 3, 3), torch.randn(2, 2, 5, 5)
    net = sg.attach(
        layer, o.Hebbian("soft", temperature=0.5, normalize=normalize, norm_power=power)
    )
    (net(x, return_local_loss=True)[1] if way == "returned" else 0 * net(x).sum()).backward()
    weight = layer.weight.detach().flatten(1)
    expected = update(F.unfold(x, 3).mT.flatten(0, 1), weight, "soft")
    expected = expected / expected.abs().max() if normalize else expected
    expected = expected * (weight.square().sum(1, True).sqrt() - 1).abs() ** power
    torch.testing.assert_close(layer.weight.grad.flatten(1), -expected)
    layer.zero_grad()
    net(0 * x, return_local_loss=True)[1].backward()
    assert layer.weight.grad.abs().max() == 0


def test_hebbian_leaves_out_padding_and_compiles():
    layer, x = nn.Linear(4, 3), torch.randn(2, 3, 4)
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    both = o.WeightedSum((1, o.Hebbian()))
    net = sg.attach(nn.Sequential(layer), {"0": both}, mask=sg.targets.LocalTarget())
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    (0 * compiled(x, local_target=mask).sum()).backward()
    torch.testing.assert_close(layer.weight.grad, -update(x[mask], layer.weight.detach(), "oja"))


def test_ojas_rule_finds_the_first_principal_component():
    layer, x = nn.Linear(3, 1, bias=False), torch.randn(256, 3) * torch.tensor([0.3, 1.5, 0.3])
    net, optimizer = sg.attach(layer, o.Hebbian()), torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        net(x, return_local_loss=True)[1].backward()
        optimizer.step()
    first = torch.linalg.eigh(x.T @ x).eigenvectors[:, -1]
    torch.testing.assert_close(layer.weight[0].abs(), first.abs(), rtol=0, atol=1e-4)


def test_hebbian_refuses_another_module_and_a_share():
    x = torch.randn(2, 3)
    with pytest.raises(TypeError, match=r"(?s)found Sequential.*the model itself"):
        sg.attach(nn.Sequential(nn.Linear(3, 3)), o.Hebbian())(x)
    with pytest.raises(ValueError, match=r'layer "0" has a Share.*Pass weight=1'):
        sg.attach(nn.Sequential(nn.Linear(3, 3)), {"0": o.Hebbian()}, weight=sg.Share(1))(x)


def test_only_a_free_keyword_layer_gets_the_module(way):
    seen, layer = [], nn.Linear(3, 3)

    def noting(output, target, layer):
        seen.append(layer)
        return output.sum()

    for objective in (noting, partial(noting, layer="mine"), lambda layer, _: layer.sum()):
        net = sg.attach(layer, objective)
        loss_of(net, way, torch.randn(2, 3)).backward()
        net.remove()
    assert seen == [layer, "mine"]


@pytest.mark.parametrize("directions", [1, 3])
def test_forward_gradients_are_those_of_forward_mode(directions, way):
    model, x, y = nn.Sequential(nn.Conv2d(1, 2, 3)), torch.randn(4, 1, 5, 5), torch.arange(4) % 3
    head = nn.Sequential(nn.Flatten(), nn.Tanh(), nn.Linear(18, 3))
    plain, twin = copy.deepcopy((model, head))
    net = sg.attach(model, {"0": o.ForwardGradient(o.CrossEntropy(head=head), directions)})
    torch.manual_seed(1)
    if way == "returned":
        net(x, local_target=y, return_local_loss=True)[1].backward()
    else:
        (0 * net(x, local_target=y).sum()).backward()

    def each_loss(maps):
        return F.cross_entropy(twin(maps), y, reduction="none") / len(y)

    torch.manual_seed(1)
    maps, drawn = plain(x), torch.randn(directions, 4, 2, 3, 3)
    slopes = torch.stack([torch.func.jvp(each_loss, (maps.detach(),), (v,))[1] for v in drawn])
    maps.backward((slopes.detach().view(-1, 4, 1, 1, 1) * drawn).mean(0))
    each_loss(maps.detach()).sum().backward()
    expected = [p.grad for p in (*plain.parameters(), *twin.parameters())]
    torch.testing.assert_close([p.grad for p in net.parameters()], expected)
    assert net.predict(x)["0"].shape == (4, 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_many_directions_approach_the_gradient_with_a_default_head(compiled):
    model, x, y = nn.Sequential(nn.Linear(3, 2)), torch.randn(4, 2, 3), torch.arange(4) % 3
    grads = []
    for objective in (o.CrossEntropy(3), o.ForwardGradient(o.CrossEntropy(3), 20_000)):
        net = sg.attach(copy.deepcopy(model), {"0": objective})
        call = torch.compile(net, fullgraph=True, backend="aot_eager") if compiled else net
        (0 * call(x, local_target=y).sum()).backward()
        grads.append(net.model[0].weight.grad)
    assert 0 < (grads[1] - grads[0]).norm() < 0.1 * grads[0].norm()
