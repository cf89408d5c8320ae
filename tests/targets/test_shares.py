import copy

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests.steps import Probe, Wired, half_square, lin, loss_of, one, task, toy, toy_grads, wavy

pytestmark = pytest.mark.device


def share_of(g, u, fraction, conflict):
    """The formula, on whole tensors."""
    if (g * u).sum() < 0 and conflict != "keep":
        u = u - g * (g * u).sum() / (g * g).sum() if conflict == "project" else 0 * u
    return fraction * g.norm() * u / u.norm() if u.any() else u


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("conflict", ["keep", "project", "drop"])
@pytest.mark.parametrize("kind", ["conv", "module"])
def test_two_layers_against_the_formula(kind, conflict, sign, reach, way):
    def part():
        conv = nn.Conv2d(2, 2, 3, padding=1)
        return conv if kind == "conv" else nn.Sequential(conv, nn.BatchNorm2d(2))

    model = nn.Sequential(part(), nn.SiLU(inplace=True), part(), nn.Tanh())
    model = model.to(memory_format=torch.channels_last)
    heads, x = {"0": Probe(18), "2": Probe(18)}, torch.randn(4, 2, 3, 3, requires_grad=True)
    plain, plain_heads = copy.deepcopy((model, heads))
    net = sg.attach(model, heads, weight=sg.Share(0.4, conflict=conflict), reach=reach)
    options = {"local_scale": 0.5} if way == "injected" else {}
    loss = loss_of(net, way, x, task=lambda y: sign * task(y), **options) / 2
    found = torch.autograd.grad(loss, [x, *net.parameters()])

    first = plain[0](x)
    second = plain[2](nn.functional.silu(first))
    own = [p for head in plain_heads.values() for p in head.parameters()]
    tensors, total = [x, *plain.parameters(), *own], sign * task(second.tanh()) / 2
    extra = [torch.zeros_like(t) for t in tensors]
    for name, output in (("2", second), ("0", first)):
        leaf = output.detach().requires_grad_()
        (g,) = torch.autograd.grad(total, output, retain_graph=True)
        (u,) = torch.autograd.grad(plain_heads[name](leaf, None), leaf)
        local = (output * share_of(g, u, 0.4, conflict)).sum()
        total = total + plain_heads[name](output.detach(), None) / 2
        if reach == "upstream":
            total = total + local
        else:
            mine = set(plain[int(name)].parameters())
            grads = torch.autograd.grad(local, tensors, retain_graph=True, materialize_grads=True)
            extra = [e + d * (t in mine) for e, d, t in zip(extra, grads, tensors, strict=True)]
        scale = 1 if way == "injected" else 0.5
        cosine = (g * u).sum() / g.norm() / u.norm()
        torch.testing.assert_close(tuple(net.balance[name]), (g.norm(), scale * u.norm(), cosine))
    right = [a + b for a, b in zip(torch.autograd.grad(total, tensors), extra, strict=True)]
    torch.testing.assert_close(list(found), right)


@pytest.mark.parametrize(
    ("objective", "loss", "expected"),
    [
        (lambda y, _: 1e-12 * y.sum(), torch.sum, (3, 3)),
        (lambda y, _: 0 * y.sum(), torch.sum, (3, 2)),
        (half_square, lambda y: 0 * y.sum(), (0, 0)),
    ],
)
def test_any_scale_and_norms_of_zero(objective, loss, expected, way):
    net = sg.attach(toy(), {"1": objective}, weight=sg.Share(0.5))
    loss_of(net, way, one(), task=loss).backward()
    assert toy_grads(net) == pytest.approx(expected)
    assert all(value.isfinite() and not value.requires_grad for value in net.balance["1"])


def test_a_share_of_no_task_gradient_is_refused(way):
    model = Wired(lambda self, x: self.b(self.a(x).detach()), a=lin(2), b=lin(3))
    with pytest.raises(RuntimeError, match=r'layer "a" has a Share.*one backward'):
        loss_of(sg.attach(model, {"a": Probe(1)}, weight=sg.Share(1)), way, one()).backward()


def test_the_rounding_of_an_opposed_gradient_is_not_scaled_up():
    layer, g = nn.Linear(1, 300), torch.randn(300)
    net = sg.attach(
        layer, lambda y, _: -0.37 * (y * g).sum(), weight=sg.Share(1, conflict="project")
    )
    (net(one()) * g).sum().backward()
    torch.testing.assert_close(layer.bias.grad, g)


def test_a_share_is_assignable_and_zero_is_weight_zero():
    net = sg.attach(toy(), {"1": half_square})
    for weight, expected in ((sg.Share(2), (3, 6)), (sg.Share(0), (3, 2)), (1, (3, 14))):
        net.zero_grad()
        net.weights["1"] = weight
        net(one()).backward()
        assert toy_grads(net) == expected
        assert (list(net.balance), bool(net.losses)) == (
            ["1"] * (expected[1] == 6),
            expected[1] > 2,
        )


def test_each_run_has_its_own_share_and_the_last_is_shown(way):
    net = sg.attach(Wired(lambda self, x: self.f(self.f(x)), f=lin(2)), {"f": half_square})
    net.weights = sg.Share(0.5)
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == (1.5 * 2 + 1.5 * 2,)
    assert tuple(net.balance["f"]) == (1, 4, 1)


def test_inside_an_isolated_block_it_is_a_share_of_that_blocks_gradient(way):
    options = {"reach": {"1": "isolated"}, "weight": {"0": sg.Share(0.5)}}
    net = sg.attach(toy(), {"[01]": half_square}, **options)
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == (27, 12)
    with pytest.raises(ValueError, match='layer "1" is isolated'):
        net.weights = sg.Share(1)
    assert dict(net.weights) == {"0": sg.Share(0.5), "1": 1}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("pick", [lambda y: y[0].transpose(0, 1), lambda y: y[0][1:, 0]])
def test_a_pick_that_is_a_view(pick, way):
    layer, x = nn.RNN(2, 3), torch.randn(4, 5, 2)
    net = sg.attach(layer, wavy, pick=pick, weight=sg.Share(0.4))
    loss = loss_of(net, way, x, task=lambda y: task(y[0]))
    output = layer(x)
    (g,), picked = torch.autograd.grad(task(output[0]), output[0]), pick(output)
    h = share_of(pick([g]), *torch.autograd.grad(wavy(picked), picked), 0.4, "keep")
    right = task(output[0]) + (picked * h).sum()
    torch.testing.assert_close(*(torch.autograd.grad(t, layer.parameters()) for t in (loss, right)))


def test_what_a_share_refuses():
    net = sg.attach(toy(), {"1": half_square}, pick=lambda y: y.sin(), weight=sg.Share(1))
    with pytest.raises(TypeError, match='layer "1" has a Share, but its pick'):
        net(one())

    def skipping(self, x):
        x = self.a(x)
        return self.same(x).mul_(2) + x

    model = Wired(skipping, a=lin(2), same=nn.Identity())
    net = sg.attach(model, {"same": half_square}, weight=sg.Share(1), reach="upstream")
    with pytest.raises(RuntimeError, match=r'layer "same" has a Share.*changed in place'):
        net(one())
    for arguments in (
        {"fraction": -1},
        {"fraction": float("nan")},
        {"fraction": 1, "conflict": "x"},
    ):
        with pytest.raises(ValueError, match="must"):
            sg.Share(**arguments)


def test_the_audit_shows_the_share():
    net = sg.attach(toy(), {"1": half_square}, weight=sg.Share(0.5))
    report = sg.audit(net, one(), task_loss=torch.sum)
    assert (report.objectives["1"].norm, report.problems) == (1, [])
    assert "share 0.5" in repr(net)
