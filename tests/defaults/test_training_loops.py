"""Without `local_scale`, an optimizer step may use one injected backward."""

import copy
import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import sidegrad as sg
from sidegrad import objectives as o
from tests import standin
from tests.compiling import Counting
from tests.steps import half_square, loss_of, one, toy, toy_grads

pytestmark = pytest.mark.device
ACCUMULATED = r"(layer|linear).*several backward passes.*local_scale=1 / batches.*return_local_loss"


def compiled(function):
    return torch.compile(function, backend=Counting(), fullgraph=True)


@pytest.fixture(params=["layer", "isolated", "compiled", "functional", "compiled functional"])
def step(request):
    """A call with an injected objective, and the parameters that it trains."""
    model = toy()
    if "functional" in request.param:

        def call(**options):
            return sg.functional.linear(
                2 * one(), model[1].weight, objective=half_square, **options
            )

        return compiled(call) if "compiled" in request.param else call, [model[1].weight]
    reach = "isolated" if request.param == "isolated" else "layer"
    net = sg.attach(model, {"0" if reach == "isolated" else "1": half_square}, reach=reach)
    return partial(compiled(net) if request.param == "compiled" else net, one()), [
        *net.parameters()
    ]


def values(parameters):
    return [p.item() for p in parameters]


def accumulate(call, parameters, how="backward", **options):
    if how == "grad":
        found = [torch.autograd.grad(call(**options).sum() / 4, parameters) for _ in range(4)]
        for parameter, *grads in zip(parameters, *found, strict=True):
            parameter.grad = sum(grads)
        return
    for _ in range(4):
        (call(**options) / 4).mean().backward()
        if how == "clamped":
            with torch.no_grad():
                parameters[0].clamp_(-9, 9)


@pytest.mark.parametrize("how", ["backward", "grad"])
def test_accumulation_is_refused_before_the_step_and_the_advice_is_right(step, how):
    call, parameters = step
    optimizer, before = torch.optim.SGD(parameters, 1.0), values(parameters)
    expected = torch.autograd.grad(call(local_scale=1.0).sum(), parameters)
    accumulate(call, parameters, how)
    with pytest.raises(RuntimeError, match=ACCUMULATED):
        optimizer.step()
    assert values(parameters) == before
    optimizer.zero_grad()
    accumulate(call, parameters, how, local_scale=1 / 4)
    optimizer.step()
    assert values(parameters) == [b - g.item() for b, g in zip(before, expected, strict=True)]


def test_a_clamp_between_the_batches_is_no_step(step):
    call, parameters = step

    def train():
        accumulate(call, parameters, "clamped")
        torch.optim.SGD(parameters).step()

    with pytest.raises(RuntimeError, match=ACCUMULATED):
        train()


@pytest.mark.parametrize("through", ["itself", "data"])
@pytest.mark.parametrize("how", ["backward", "grad"])
def test_accumulation_before_a_step_by_hand_is_refused_in_the_next_call(step, how, through):
    call, parameters = step
    accumulate(call, parameters, how)
    with torch.no_grad():
        for parameter in parameters:
            (parameter.data if through == "data" else parameter).sub_(1e-3 * parameter.grad)
            parameter.grad = None
    with pytest.raises(RuntimeError, match=ACCUMULATED):
        call().sum().backward()


def test_two_backwards_through_one_graph():
    net = sg.attach(toy(), {"1": half_square})
    output = net(one())
    output.backward(retain_graph=True), output.backward()
    with pytest.raises(RuntimeError, match=ACCUMULATED):
        torch.optim.SGD(net.parameters()).step()


def test_one_call_without_a_number_spoils_the_sum():
    net = sg.attach(toy(), {"1": half_square})
    for scale in (None, 0.5, 0.5):
        net(one(), local_scale=scale).backward()
    with pytest.raises(RuntimeError, match=ACCUMULATED):
        torch.optim.SGD(net.parameters()).step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_sam_and_a_discarded_backward(step, set_to_none):
    call, parameters = step
    optimizer, before = torch.optim.SGD(parameters, 1e-3), values(parameters)
    for scale in (None, None, 0.5):
        (0.5 * call().sum()).backward()
        with torch.no_grad():
            parameters[0].add_(0.01)
        optimizer.zero_grad(set_to_none)
        for _ in range(1 if scale is None else 2):
            (0.5 * call(local_scale=scale).sum()).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    assert values(parameters)[-1] < before[-1]


def test_a_parameter_that_only_the_loss_uses_is_no_sign_of_accumulation():
    model = toy()
    model.gain = nn.Parameter(torch.ones(()))
    net = sg.attach(model, {"1": half_square})
    for _ in range(2):
        net.zero_grad()
        (net(one()) * model.gain).backward()
    torch.optim.SGD(net.parameters(), 1.0).step()
    assert model[1].weight == 3 - 14


def test_a_gradient_that_is_only_looked_at():
    net = sg.attach(toy(), {"1": half_square})
    output = net(one())
    torch.autograd.grad(output, net.model[1].weight, retain_graph=True)
    output.backward()
    torch.optim.SGD(net.parameters(), 1.0).step()
    assert net.model[1].weight == 3 - 14


@pytest.mark.parametrize("batches", [1, 2])
def test_closures(batches):
    net = sg.attach(toy(), {"1": half_square})
    optimizer = torch.optim.LBFGS(net.parameters(), 1e-3, max_iter=3)

    def closure():
        optimizer.zero_grad()
        for _ in range(batches):
            (loss := net(one()).square().sum() / batches).backward()
        return loss

    if batches > 1:
        with pytest.raises(RuntimeError, match=ACCUMULATED):
            optimizer.step(closure)
    else:
        optimizer.step(closure), optimizer.step(closure=closure)
    assert (net.model[0].weight == 2) == (batches > 1)


def test_a_head_s_own_steps_do_not_hide_the_model_s_accumulation():
    net = sg.attach(nn.Linear(2, 2), o.CrossEntropy(2))
    heads = torch.optim.SGD(net.objectives.parameters())
    for _ in range(2):
        net(torch.ones(2, 2), local_target=[0, 1]).mean().backward()
        heads.step(), heads.zero_grad()
    with pytest.raises(RuntimeError, match=r"the model itself.*several backward passes"):
        torch.optim.SGD(net.model.parameters()).step()


def test_accumulation_of_a_compiled_net_in_another_thread():
    net, errors = sg.attach(toy(), {"1": half_square}), []
    x, call = one(), compiled(net)

    def train():
        accumulate(partial(call, x), [])
        with pytest.raises(RuntimeError, match=ACCUMULATED) as caught:
            torch.optim.SGD(net.parameters()).step()
        errors.append(caught)

    (thread := threading.Thread(target=train)).start()
    thread.join()
    assert len(errors) == 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_needs_local_scale_and_with_accumulation_a_tuple(step, fused, device):
    call, parameters = step
    before, optimizer = values(parameters), torch.optim.SGD(parameters, 1.0, fused=fused)
    expected = torch.autograd.grad(call(local_scale=1.0).sum(), parameters)

    def train(batches, scale):
        scaler = torch.amp.GradScaler(device.type, 64)
        optimizer.zero_grad()
        for _ in range(batches):
            scaler.scale(call(local_scale=scale(scaler)) / batches).mean().backward()
        scaler.step(optimizer)

    for batches, scale, message in (
        (1, lambda _: None, r"GradScaler has unscaled.*local_scale=scaler.*return_local_loss"),
        (4, lambda scaler: scaler, r"local_scale=\(scaler, 1 / batches\)"),
    ):
        with pytest.raises(RuntimeError, match=message):
            train(batches, scale)
        assert values(parameters) == before
    train(4, lambda scaler: (scaler, 1 / 4))
    assert values(parameters) == [b - g.item() for b, g in zip(before, expected, strict=True)]


def test_another_model_s_scaler_does_not_matter(device):
    other, scaler = toy(), torch.amp.GradScaler(device.type)
    net = sg.attach(toy(), {"1": half_square})
    (0.5 * net(one())).backward()
    scaler.scale(other(one())).backward()
    scaler.step(torch.optim.SGD(other.parameters()))
    torch.amp.GradScaler(device.type, enabled=False).step(torch.optim.SGD(net.parameters(), 1.0))
    assert net.model[1].weight == 3 - 13


@pytest.mark.parametrize("wrap", [lambda net: net, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("how", ["frozen", "eval", "train", "inputs", "grad"])
def test_a_gradient_that_would_leave_through_an_input(how, wrap, reach):
    net = sg.attach(toy(), {"1": half_square}, reach=reach)
    call = wrap(net.requires_grad_(how != "frozen").train(how != "eval"))

    def gradient(**options):
        x = one().requires_grad_()
        loss = 0.5 * call(x, **options).sum()
        if how == "grad":
            return torch.autograd.grad(loss, x)[0]
        loss.backward(inputs=[x] if how == "inputs" else None)
        return x.grad

    if reach == "upstream":
        with pytest.raises(RuntimeError, match=r'layer "1".*local_scale=0.*return_local_loss'):
            gradient()
    else:
        assert gradient() == gradient() == 3
    assert gradient(local_scale=0) == 3
    assert gradient(local_scale=1.0) == (3 + 36 if reach == "upstream" else 3)


def test_an_attack_does_not_count_as_a_backward():
    net = sg.attach(toy(), {"1": half_square})
    for _ in range(3):
        (0.5 * net(x := one().requires_grad_())).backward(inputs=[x])
    net(one()).backward()
    torch.optim.SGD(net.parameters(), 1.0).step()
    assert net.model[1].weight == 3 - 14


def with_head():
    return sg.attach(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {"0": o.CrossEntropy(2)})


def backward(net, way="injected"):
    loss_of(net, way, torch.ones(2, 2), local_target=torch.arange(2)).backward()


@pytest.mark.parametrize("wrap", [lambda net: net, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("by", ["fused", "hand"])
@pytest.mark.parametrize("heads", ["left out", "held", "own", "seldom stepped", "frozen"])
def test_heads_that_no_optimizer_steps(heads, by, wrap, way):
    net = with_head()
    net.objectives.requires_grad_(heads != "frozen")
    call, steps, trained = wrap(net), [], list((net if heads == "held" else net.model).parameters())
    optimizer, own = (
        torch.optim.SGD(trained, fused=True),
        torch.optim.SGD(net.objectives.parameters()),
    )
    if heads == "seldom stepped":
        own.step()

    def train():
        for _ in range(5):
            backward(call, way)
            for parameter in trained if by == "hand" else ():
                parameter.detach().sub_(1e-3 * parameter.grad)
            steps.append(optimizer.step() if by == "fused" else None)
            if heads == "own":
                own.step()
            net.zero_grad()

    if heads == "left out":
        with pytest.raises(RuntimeError, match=r'head of layer "0".*net\.parameters\(\)'):
            train()
    else:
        train()
    assert len(steps) == (2 if heads == "left out" else 5)


def test_a_fused_step_of_a_head_between_forward_and_backward():
    backward(net := with_head())
    output = net(torch.ones(2, 2), local_target=torch.arange(2))
    torch.optim.AdamW(net.objectives.parameters(), fused=True).step()
    with pytest.raises(RuntimeError, match=r'layer "0".*changed in place'):
        output.sum().backward()


def test_a_new_optimizer_for_each_block_and_loading_with_none():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net = sg.attach(model, {"?": o.CrossEntropy(2)}, reach="isolated")
    net.initialize(torch.ones(2, 2), local_target=[0, 1])
    start = copy.deepcopy(net.state_dict())
    for _ in range(4):
        net.load_state_dict(start)
        backward(net), backward(net)
    for name in "01":
        net.train_only(name)
        optimizer = torch.optim.SGD(net.block_parameters()[name])
        for _ in range(4):
            optimizer.zero_grad(), backward(net), optimizer.step()
    assert not any(torch.equal(p, start[name]) for name, p in net.named_parameters())


@pytest.mark.parametrize("batches", [1, 2])
def test_a_plain_loop_never_waits_for_the_device(batches, device):
    if device.type != standin.NAME:
        pytest.skip("needs the stand-in, which counts")
    net, x, y = with_head(), torch.ones(2, 2), torch.arange(2)
    optimizer = torch.optim.SGD(net.parameters(), fused=True)
    for _ in range(4):
        before = standin.stalls()
        for _ in range(batches):
            (
                0.5 * net(x, local_target=y, local_scale=0.5 if batches > 1 else None)
            ).sum().backward()
        optimizer.step(), optimizer.zero_grad(set_to_none=False)
    assert standin.stalls()[0] == before[0]


def test_the_hook_holds_no_net_and_goes_with_the_last(monkeypatch):
    gc.collect()
    for name, empty in (("_listeners", {}), ("_handles", [])):  # other tests' nets may live on
        monkeypatch.setattr(f"sidegrad._torch.optimizers.{name}", empty)
    before, first, second = len(_global_optimizer_pre_hooks), with_head(), with_head()
    backward(first)
    assert len(_global_optimizer_pre_hooks) == before + 1
    reference = weakref.ref(first.model)
    del first
    one().requires_grad_().sum().backward()  # autograd's device thread may hold the last pass
    gc.collect()
    assert (reference(), len(_global_optimizer_pre_hooks)) == (None, before + 1)
    second.remove()
    assert len(_global_optimizer_pre_hooks) == before


def test_an_optimizer_whose_step_is_compiled():
    net = sg.attach(toy(), {"1": half_square})
    optimizer = torch.optim.SGD(net.parameters(), 1e-9)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    net(one()).backward(), step(), optimizer.zero_grad()
    accumulate(partial(net, one()), [])
    with pytest.raises(RuntimeError, match=ACCUMULATED):
        step()
    assert toy_grads(net) == (3, 2 + 4 * 12)
