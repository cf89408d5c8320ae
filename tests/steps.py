"""Models, objectives and training steps that many tests share."""

import copy

import torch
from torch import nn

import sidegrad as sg
from tests import oracles


class Wired(nn.Module):
    """A model from named parts and a function `(self, *inputs) -> output`."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


class Probe(nn.Module):
    """An objective with parameters."""

    def __init__(self, features):
        super().__init__()
        self.head = nn.Linear(features, 2)

    def forward(self, output, target):
        return self.head(output.flatten(1)).sin().mean()


def half_square(output, target):
    return output.square().sum() / 2


def wavy(output, target=None):
    """A loss that tells every element and every sign apart."""
    ramp = torch.linspace(0.5, 1.5, output.numel(), dtype=output.dtype, device=output.device)
    return (output.flatten() * ramp + 0.3).sin().mean()


def task(output):
    return (2 * output).cos().mean()


def lin(weight):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


def toy():
    """Two bias-free layers of weights 2 and 3."""
    return nn.Sequential(lin(2), lin(3))


def toy_grads(model):
    return tuple(None if p.grad is None else p.grad.item() for p in model.parameters())


def one():
    return torch.ones(1, 1)


def conv_block(before=3, after=3):
    conv = nn.Conv2d(before, after, 3, padding=1)
    return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True), nn.Dropout(0.3))


def loss_of(net, way, *args, task=torch.sum, **kwargs):
    """The loss whose backward trains `net` in that way."""
    if way == "injected":
        if any(getattr(arg, "requires_grad", False) for arg in args):
            kwargs = {"local_scale": 1.0} | kwargs  # the input is to get the local gradient too
        return task(net(*args, **kwargs))
    output, local_loss = net(*args, return_local_loss=True, **kwargs)
    return task(output) + local_loss


def with_gradient(function, data):
    data = data.detach().requires_grad_()
    loss = function(data)
    return loss.detach(), torch.autograd.grad(loss, data)[0]


def grads_of(net, x):
    """Gradients under the oracle's names."""
    named = {"x": x} | dict(net.model.named_parameters())
    for name, objective in net.objectives.items():
        if isinstance(objective, nn.Module):
            named |= {f"{name}/{key}": p for key, p in objective.named_parameters()}
    return {name: t.grad.double() for name, t in named.items() if t.grad is not None}


def assert_matches_oracle(
    model, objectives, x, way, *, task=task, target=None, wrap=None, tolerance=1e-10, **options
):
    """Train one step and compare all gradients and logged losses. Returns the wrapper."""
    plain = copy.deepcopy(model)
    net = sg.attach(model, objectives, weight=0.7, **options)
    x = x.detach().requires_grad_()
    call = net if wrap is None else wrap(net)
    torch.manual_seed(1)
    loss_of(call, way, x.clone(), task=task, local_target=target).backward()
    grads, losses = oracles.gradients(
        plain, dict(net.objectives), x, task, target=target, weight=0.7, **options
    )
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    torch.testing.assert_close(grads_of(net, x), grads, **close)
    torch.testing.assert_close(net.losses, losses, **close)
    return net


def batch_norm(x, weight, bias):
    return nn.functional.batch_norm(x, None, None, weight, bias, training=True)
