import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, half_square, loss_of, one, toy, toy_grads


class Change(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        sg.Message.send(ctx, ctx.change(sg.Message.receive(ctx)))
        return grad, None


def less(x, amount=1):
    return Change.apply(x, lambda payload: payload - amount)


@pytest.fixture
def x():
    return one().requires_grad_()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_three_layers_turn_5_into_2_and_leave_the_gradient(x, checkpointed):
    def layers(x):
        return less(less(less(x).sin()).mul_(2).view(1))

    y = checkpoint(layers, x, use_reentrant=False) if checkpointed else layers(x)
    message = sg.Message(y, 5)
    y.backward()
    assert message.read() == message.read(x) == 2
    assert x.grad == 2 * x.cos()


def test_through_a_compiled_function(x):
    torch.compiler.reset()
    y = torch.compile(lambda x: less(less(x.sin()).cos()), backend="aot_eager")(x)
    message = sg.Message(y, 5)
    y.backward()
    assert message.read(x) == 3


def test_any_tree_in_backward_order(x):
    def stamp(x, name):
        return Change.apply(x, lambda p: {"seen": [*p["seen"], name], "t": p["t"] * 2})

    middle = stamp(x, "first")
    y = stamp(middle, "second")
    message = sg.Message({"logits": [y]}, {"seen": [], "t": torch.ones(3)})
    y.backward()
    assert message.read(middle)["seen"] == ["second"]
    assert message.read(x)["seen"] == ["second", "first"]
    assert message.read(x)["t"].tolist() == [4] * 3


def test_two_forwards_in_one_backward_do_not_mix(x):
    outputs = [less(less(x)), less(less(x))]
    messages = [sg.Message(y, seed) for y, seed in zip(outputs, (5, 50), strict=True)]
    sum(outputs).backward()
    assert [message.read(x) for message in messages] == [3, 48]


def test_each_backward_starts_from_the_seed_even_if_the_input_needs_no_grad(x):
    y = less(less(x * one()))
    message = sg.Message(y, 5)
    for _ in range(2):
        torch.autograd.grad(y, x, retain_graph=True)
        assert message.read() == 3


def test_branches_need_a_rule_only_where_different_layers_meet(x):
    def diamond(merge):
        stem = less(x)
        y = less(less(stem, 10) + less(stem, 100))
        message = sg.Message(y, 1001, merge=merge)
        y.backward()
        return message.read()

    assert (diamond(sum), diamond(min)) == (1889, 899)
    with pytest.raises(RuntimeError, match=r"ChangeBackward and ChangeBackward meet at.*merge=sum"):
        diamond(None)
    stem = less(x)
    y = less(stem.sin() + stem)
    message = sg.Message(y, 5)
    y.backward()
    assert message.read() == 3


def test_a_layer_may_use_the_payload_for_its_gradient(x):
    class Replace(sg.TreeFunction):
        @staticmethod
        def forward(ctx, tree):
            return tree["x"] * 2

        @staticmethod
        def backward(ctx, grad):
            return {"x": sg.Message.receive(ctx, default=grad)}

    y = less(Replace.apply({"x": x}))
    sg.Message(y, 8 * one())  # the handle need not be kept
    y.backward()
    assert x.grad == 7
    Replace.apply({"x": x}).backward()
    assert x.grad == 8


@pytest.mark.parametrize("name", ["f.1", "f"])
def test_beside_local_objectives(x, name, way, reach):
    model = Wired(lambda self, x: less(self.f(less(x))), f=toy())
    model.f.insert(1, Wired(lambda _, x: less(x)))
    net = sg.attach(model, {name.replace("1", "2"): half_square}, reach=reach)
    messages = []

    def task(y):
        messages.append(sg.Message(y, 5))
        return y.sum()

    loss_of(net, way, x, task=task).backward()
    assert messages[0].read() == 2
    assert toy_grads(model)[1] == 14


def test_through_a_reversible_stack():
    step = Wired(lambda _, x: less(x))
    stack = sg.Reversible(sg.Coupling(step, nn.Tanh()), sg.Coupling(nn.Tanh(), step))
    y = stack(torch.ones(1, 2, requires_grad=True))
    message = sg.Message(y, 5, merge=min)
    y.sum().backward()
    assert message.read() == 3


def test_the_graph_is_freed_with_the_message(x):
    y = less(x.exp())
    message, storage = sg.Message(y, 5), weakref.ref(y.untyped_storage())
    y = y.sin()
    gc.disable()
    try:
        del message, y
        assert storage() is None
    finally:
        gc.enable()


def test_errors(x):
    with pytest.raises(RuntimeError, match="ChangeBackward expects a message"):
        less(x).backward()
    with pytest.raises(ValueError, match="with grad enabled"):
        sg.Message(one(), 5)
    y = less(x)
    message = sg.Message(y, 5)
    with pytest.raises(RuntimeError, match="carries a message already"):
        sg.Message(y * 2, 5)
    with pytest.raises(RuntimeError, match="after backward"):
        message.read()
    with pytest.raises(RuntimeError, match="only inside a Function's backward"):
        sg.Message.receive(y.grad_fn)
    y.backward()
    with pytest.raises(ValueError, match="computed from"):
        message.read(one().requires_grad_())
