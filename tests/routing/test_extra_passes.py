"""An extra backward pass must leave the user's pass, and other threads, as they were."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests import standin
from tests.steps import (
    Wired,
    half_square,
    lin,
    loss_of,
    one,
    toy_grads,
    wavy,
)

pytestmark = pytest.mark.device


class OverwritesSaved(torch.autograd.Function):
    """x^2, whose backward works in place, as a fused kernel does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].data.mul_(2 * grad)


class OverwritesAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = {"slopes": [2 * x]}
        return x * x

    @staticmethod
    def backward(ctx, grad):
        result = ctx.kept["slopes"].pop().mul_(grad)
        del ctx.kept
        return result


class OverwritesInTree(sg.TreeFunction):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward({"x": x})
        ctx.two = torch.full_like(x, 2)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0]["x"].data.mul_(ctx.two.mul_(grad))


FUSED = [OverwritesSaved, OverwritesAttribute, OverwritesInTree]


@pytest.mark.parametrize("function", FUSED)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_block_with_a_fused_kernel(function, checkpointed, way):
    def run(self, x):
        return checkpoint(self.block, x, use_reentrant=False) if checkpointed else self.block(x)

    block = Wired(lambda self, x: function.apply(self.f(x)), f=lin(2))
    net = sg.attach(Wired(run, block=block), {"block": half_square})
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == (20,)


@pytest.mark.parametrize("function", FUSED)
def test_a_fused_kernel_between_two_runs_of_a_block(function, way):
    block = Wired(lambda self, x: self.w.abs() * x, w=nn.Parameter(2 * one()))
    model = Wired(lambda self, x: self.block(function.apply(self.block(x))), block=block)
    loss_of(sg.attach(model, {"block": half_square}), way, one()).backward()
    assert toy_grads(model) == (12 + 2 + 32,)


@pytest.mark.parametrize("function", FUSED)
def test_a_fused_kernel_in_the_objective_of_a_float16_block(function):
    net = sg.attach(lin(2).half(), lambda y, _: function.apply(y).sum(), reach="isolated")
    net(one().half(), return_local_loss=True)[1].backward()
    assert toy_grads(net) == (4,)


def test_a_kernel_that_overwrites_its_incoming_gradient(way):
    class Triples(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, grad: grad.data.mul_(3))

    block = Wired(lambda self, x: Triples.apply(self.a(x)) + self.b(x), a=lin(1), b=lin(2))
    loss_of(sg.attach(block, half_square), way, one(), task=lambda y: (2 * y).sum()).backward()
    assert toy_grads(block) == (21, 7)


@pytest.mark.parametrize(
    "options",
    [
        {"objectives": {"2": wavy}},
        {"objectives": {"2": wavy}, "reach": "upstream"},
        {"objectives": {"1": wavy}, "reach": "isolated"},
        {"objectives": {"[13]": wavy}, "reach": "isolated"},
        {"feedback": {"1": sg.feedback.Direct()}},
    ],
)
def test_group_norm_in_channels_last(options, way, device):
    """torch's CPU kernel crashes there when no gradient is asked for the norm's input."""
    if device.type == standin.NAME:
        pytest.skip("the stand-in has no GroupNorm in channels_last")
    layers = (nn.Conv2d(2, 4, 1), nn.Tanh(), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    x, results = torch.randn(3, 2, 4, 4), []
    for layout in (torch.channels_last, torch.contiguous_format):
        model = nn.Sequential(*copy.deepcopy(layers)).to(torch.float64, memory_format=layout)
        net, x = sg.attach(model, **options), x.to(torch.float64, memory_format=layout)
        loss_of(net, way, x, task=wavy).backward()
        norm = sg.audit(net, x, task_loss=wavy).task.norm
        results.append(([p.grad for p in model.parameters()], norm))
    torch.testing.assert_close(*results)


def test_a_parameters_hook_works_while_another_thread_is_in_a_local_pass():
    inside, done = threading.Event(), threading.Event()

    def pause(_):
        if not inside.is_set():
            inside.set()
            assert done.wait(30)

    def run(self, x):
        y = self.w.abs() * x
        y.register_hook(pause)
        return y + 0

    with torch.device("cpu"):  # a device has one thread for all passes
        block, x = Wired(run, w=nn.Parameter(2 * one())), one()
    block.w.register_hook(lambda grad: 10 * grad)
    other = threading.Thread(target=sg.attach(block, half_square)(x).backward)
    other.start()
    assert inside.wait(30)
    (masked,) = torch.autograd.grad(3 * block.w, block.w)
    done.set()
    other.join()
    assert (masked, block.w.grad) == (30, 30)


def test_a_frozen_isolated_block_in_a_checkpoint(way):
    inner = nn.Sequential(lin(2), lin(3).requires_grad_(False))
    model = Wired(lambda s, x: s.b(checkpoint(s.a, x, use_reentrant=False)), a=inner, b=lin(1))
    loss_of(sg.attach(model, {"a.?": half_square}, reach="isolated"), way, one()).backward()
    assert toy_grads(model) == (2, None, 6)
