import copy

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad.feedback import Direct
from tests.steps import Wired, half_square, loss_of, one, task, toy, wavy

pytestmark = pytest.mark.usefixtures("float64")


def convnet():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(inplace=True)),
        nn.Sequential(nn.ConvTranspose2d(3, 2, 2), nn.Tanh(), nn.Flatten()),
        nn.Sequential(nn.Linear(18, 4)),
    )


@pytest.mark.parametrize("names", [("0", "1"), ("1.0", "2.0")], ids=["outputs", "inputs"])
@pytest.mark.parametrize("local", [False, True])
def test_each_activation_gets_the_projected_error(names, local, way):
    model, x = convnet(), torch.randn(5, 2, 3, 3)
    twin = copy.deepcopy(model)
    net = sg.attach(
        model, {"1.0": wavy} if local else None, feedback=dict.fromkeys(names, Direct())
    )
    loss_of(net, way, x, task=lambda y: task(y.mul_(2))).backward()

    first = twin[0](x)
    second = twin[1](first.detach())
    logits = twin[2](second.detach())
    (e,) = torch.autograd.grad(task(2 * logits), logits)
    signals = [e @ net.feedback[name].backward_weight for name in names]
    torch.autograd.backward([first.flatten(1), second, logits], [*signals, e])
    if local:
        wavy(twin[1][0](first.detach())).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


def test_one_projection_per_token():
    net = sg.attach(nn.Linear(3, 2), feedback=Direct(batch_dims=2))
    for tokens in (4, 6):
        x, e = torch.randn(5, tokens, 3, requires_grad=True), torch.randn(5, tokens, 2)
        net(x).backward(e)
        torch.testing.assert_close(x.grad, e @ net.feedback[""].backward_weight)


def test_the_matrix_loads_before_it_has_a_size():
    net, other = (sg.attach(convnet(), feedback={nn.Linear: Direct(seed=s)}) for s in (0, 1))
    x = torch.randn(5, 2, 3, 3)
    net(x).sum().backward()
    other.load_state_dict(net.state_dict())
    other(x).sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (net, other)))


def test_a_first_layer_gets_its_matrix_when_its_input_needs_one():
    net, x = sg.attach(nn.Linear(3, 2), feedback=Direct()), torch.ones(1, 3)
    net(x).sum().backward()
    net(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad[0], net.feedback[""].backward_weight.sum(0))


def test_errors_name_the_layer_and_the_fix():
    net = sg.attach(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)), feedback={"1": Direct()})
    net(torch.ones(2, 4, 3))
    with pytest.raises(ValueError, match=r'(?s)batch_dims.*layer "1"'):
        net(torch.ones(2, 5, 3))
    for wiring, error, message in [
        (lambda self, x: self.f(x).sum(), ValueError, r'(?s)logits of a batch.*layer "f.1"'),
        (lambda self, x: (self.f(x), self.f(x)), TypeError, r'layer "f.1".*found 2'),
    ]:
        with pytest.raises(error, match=message):
            sg.attach(Wired(wiring, f=toy()), feedback={"f.1": Direct()})(one())
    net = sg.attach(toy(), {"1": half_square}, reach="isolated", feedback={"1": Direct()})
    with pytest.raises(RuntimeError, match=r'layer "1" gets Direct feedback.*DRTP'):
        net(one())
