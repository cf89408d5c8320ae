"""The returned loss is exact at every order and under torch.func. Injection refuses."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap

import sidegrad as sg
from tests.steps import Wired, half_square, loss_of, one, task, toy, wavy

pytestmark = pytest.mark.usefixtures("float64")

CELLS = {
    "linear": lambda: nn.Linear(4, 4),
    "conv": lambda: nn.Conv1d(2, 2, 3, padding=1),
    "block": lambda: nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.Tanh(), nn.Linear(4, 4)),
    # Both parameters get the very same gradient tensor.
    "twins": lambda: Wired(
        lambda self, x: (self.a + self.b).sin() * x,
        a=nn.Parameter(torch.randn(2, 4)),
        b=nn.Parameter(torch.randn(2, 4)),
    ),
}


@pytest.fixture(params=CELLS)
def losses(request, reach):
    """The total loss as a function of (parameters, x): by sidegrad, and by hand."""

    def attached(self, x):
        return self.cell(self.cell(self.stem(x)).tanh())

    def by_hand(self, x):
        first = self.stem(x)
        second = self.cell(first).tanh()
        local = [wavy(self.cell(t.detach() if reach == "layer" else t)) for t in (first, second)]
        return task(self.cell(second)) + 0.7 * sum(local)

    model = Wired(attached, stem=nn.Linear(4, 4), cell=CELLS[request.param]())
    twin = copy.deepcopy(model)
    twin.wiring = by_hand
    net = sg.attach(model, {"cell": wavy}, weight=0.7, reach=reach)

    def found(parameters, x):
        named = {f"model.{name}": p for name, p in parameters.items()}
        output, local = functional_call(net, named, x, {"return_local_loss": True})
        return task(output) + local

    return dict(model.named_parameters()), found, lambda p, x: functional_call(twin, p, x)


@pytest.mark.parametrize("order", [2, 3])
def test_gradient_penalties(losses, order):
    parameters, *functions = losses
    x = torch.randn(3, 2, 4, requires_grad=True)
    results = []
    for function in functions:
        loss = function(parameters, x)
        for _ in range(order - 1):
            grads = torch.autograd.grad(loss, [x, *parameters.values()], create_graph=True)
            loss = loss + sum(g.square().sum() for g in grads)
        results.append(torch.autograd.grad(loss, [x, *parameters.values()]))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def norm_of_grad(f):
    return lambda p, x: sum(g.square().sum() for g in grad(f)(p, x).values())


TRANSFORMS = {
    "grad": lambda f: grad(f, argnums=(0, 1)),
    "jacrev": lambda f: jacrev(f, argnums=(0, 1)),
    "per-sample": lambda f: vmap(grad(f), in_dims=(None, 0)),
    "grad of vmap": lambda f: grad(lambda p, x: vmap(f, in_dims=(None, 0))(p, x).sum()),
    "grad of grad": lambda f: grad(norm_of_grad(f), argnums=(0, 1)),
    "grad of input grad": lambda f: grad(lambda p, x: grad(f, argnums=1)(p, x).square().sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(losses, transform):
    parameters, *functions = losses
    x = torch.randn(3, 2, 4)
    results = [TRANSFORMS[transform](function)(parameters, x) for function in functions]
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def test_forward_mode_works_on_layers_and_is_refused_on_blocks():
    def derivative(name):
        net = sg.attach(toy(), {name: half_square})
        return torch.func.jacfwd(lambda x: loss_of(net, "returned", x))(one())

    assert derivative("1") == 6
    with pytest.raises(NotImplementedError, match=r"the model itself: .*forward-mode.*reverse"):
        derivative("")


@pytest.mark.parametrize("name", ["1", ""])
def test_injection_names_the_other_way(name, reach):
    net = sg.attach(toy(), {name: half_square}, reach=reach)
    with pytest.raises(RuntimeError, match=r"create_graph.*return_local_loss=True"):
        torch.autograd.grad(net(one()), list(net.parameters()), create_graph=True)
    with pytest.raises(RuntimeError, match=r"torch\.func.*return_local_loss=True"):
        grad(lambda x: net(x).sum())(one())


def test_model_that_differentiates_itself(way):
    def force(self, x):
        energy = self.f(x).sin().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    model, x = Wired(force, f=nn.Linear(3, 3)), torch.randn(2, 3, requires_grad=True)
    expected = torch.autograd.grad(task(model(x)) + wavy(model.f(x)), model.f.weight)
    loss_of(sg.attach(model, {"f": wavy}), way, x, task=task).backward()
    torch.testing.assert_close(model.f.weight.grad, expected[0])


def test_substituted_parameters_that_derive_from_each_other():
    first = (2 * one()).requires_grad_()
    parameters = {"model.0.weight": first, "model.1.weight": 1.5 * first}
    _, local = functional_call(
        sg.attach(toy(), half_square), parameters, one(), {"return_local_loss": True}
    )
    local.backward()
    assert first.grad == 18 + 1.5 * 12
