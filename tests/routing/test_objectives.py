"""What any callable may do as an objective, and the errors for what it may not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import NTXentLoss
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import (
    Probe,
    Wired,
    assert_matches_oracle,
    half_square,
    loss_of,
    one,
    task,
    toy,
    toy_grads,
)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "objective",
    [
        nn.CrossEntropyLoss(),
        F.cross_entropy,
        NTXentLoss(),
        lambda y, _: y.relu_().square().sum().reshape(1),
    ],
)
def test_any_callable(objective, way, reach):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Tanh())
    x, labels = torch.randn(4, 3), torch.tensor([0, 1, 0, 1])

    def scalar(output, target):
        return objective(output, target).reshape(())

    expected = assert_matches_oracle(model, {"1": scalar}, x, way, target=labels, reach=reach)
    grads = [p.grad for p in expected.remove().parameters()]
    model.zero_grad()
    net = sg.attach(model, {"1": objective}, weight=0.7, reach=reach)
    loss_of(net, way, x, task=task, local_target=labels).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], grads)


def test_layer_input_is_detached_and_from_before_the_layer_ran(way, reach):
    class Reconstruct(nn.Module):
        def forward(self, output, target, *, layer_input):
            assert layer_input.item() == 2
            return (output - layer_input).square().sum() / 2

    model = toy()
    model[1] = Wired(lambda self, x: self.f(x.mul_(2)), f=model[1])
    loss_of(sg.attach(model, {"1": Reconstruct()}, reach=reach), way, one()).backward()
    assert toy_grads(model) == (6 if reach == "layer" else 66, 4 + 10 * 4)


def test_a_target_that_needs_grad_gets_it(way):
    target = torch.tensor(5.0, requires_grad=True)
    net = sg.attach(toy(), {"1": lambda y, t: (y * t["v"]).sum()}, weight=0.5)
    loss_of(net, way, one(), local_target={"v": 2 * target}).backward()
    assert (toy_grads(net), target.grad, net.losses) == ((3, 12), 6, {"1": 60})


def test_a_frozen_layer_is_refused_unless_its_weight_is_zero(way):
    model = toy()
    model[1].requires_grad_(False)
    net = sg.attach(model, {"1": half_square})
    with pytest.raises(RuntimeError, match='layer "1" has no parameter to train'):
        loss_of(net, way, one())
    net.weights = 0
    loss_of(net, way, one()).backward()
    assert toy_grads(model) == (3, None)


@pytest.mark.parametrize("around", ["layer", "wrapper"])
def test_a_lazy_objective_is_sized_inside_a_checkpoint(way, around):
    def recomputed(function, x):
        return checkpoint(function, x, use_reentrant=False)

    objective = Wired(lambda self, y, _: self.head(y).sum(), head=nn.LazyLinear(1))
    model = Wired(lambda s, x: recomputed(s.f, x) if around == "layer" else s.f(x), f=toy())
    net = sg.attach(model, {"f.1": objective})

    def step(x):
        return loss_of(net, way, x).square() / 2

    loss = recomputed(step, one()) if around == "wrapper" else step(one())
    loss.backward()
    total = (2 * loss).sqrt().item()
    h = objective.head.weight.item() * (total if way == "returned" else 1)
    assert toy_grads(model) == pytest.approx((3 * total, 2 * (total + h)))


@pytest.mark.parametrize(
    ("rows", "order"),
    [(2**15, "L2 G2 L1 G1 L0 G0"), (2**14, "L2 G2 L1 L0 G1 G0"), (1, "L2 L1 L0 G2 G1 G0")],
)
def test_objectives_run_between_the_layers_and_only_small_ones_together(reach, rows, order):
    events = []
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2))
    objectives = {n: lambda y, _, n=n: events.append(f"L{n}") or y.sum() for n in "012"}
    for name, layer in model.named_children():
        next(layer.parameters()).register_hook(lambda _, n=name: events.append(f"G{n}"))
    sg.attach(model, objectives, reach=reach)(torch.ones(rows, 2)).sum().backward()
    assert events == order.split()


def test_a_large_target_or_head_keeps_small_outputs_apart():
    class Noting(nn.Module):
        def __init__(self, name, size):
            super().__init__()
            self.name, self.held = name, nn.Parameter(torch.ones(size))

        def forward(self, y, _):
            events.append(self.name)
            return y.sum()

    for head, target in (2**16, 1), (1, 2**16):
        events, model = [], nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight.register_hook(lambda _, events=events: events.append("grad"))
        net = sg.attach(model, {name: Noting(name, head) for name in "01"})
        net(torch.ones(2), local_target=torch.ones(target)).sum().backward()
        assert events == ["1", "grad", "0"]


def test_heads_whose_gradient_is_the_weight_itself_share_no_grad():
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.ones(1))

        def forward(self, y, _):
            return y.sum() + self.offset.view(())

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net = sg.attach(model, {"0": Offset(), "1": Offset()}, weight=0.5)
    for _ in range(2):
        net(torch.ones(2)).sum().backward()
    assert [float(each.offset.grad) for each in net.objectives.values()] == [1.0, 1.0]


@pytest.mark.parametrize("returned", [False, True])
def test_a_target_that_the_model_changes_after_the_layer_is_refused(returned):
    target, model = torch.ones(2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].register_forward_hook(lambda *_: target.__setitem__(0, 2))
    net = sg.attach(model, {"0": lambda y, target: (y * target).sum()})
    with pytest.raises(RuntimeError, match=r'layer "0".*changed in place while the model ran'):
        net(torch.ones(2), local_target=target, return_local_loss=returned)


@pytest.mark.parametrize("returned", [False, True])
def test_a_probe_reads_the_output_as_it_was_before_an_in_place_op(returned):
    class Reading(nn.Module):
        sends_nothing = True

        def forward(self, y, _):
            return y.sum()

    model = nn.Sequential(nn.Tanhshrink(), nn.ReLU(inplace=True))
    net, x = sg.attach(model, {"0": Reading()}, reach="upstream"), -torch.ones(2)
    output = net(x.requires_grad_(), return_local_loss=returned)
    (output[0] if returned else output).sum().backward()
    torch.testing.assert_close(net.losses["0"], model[0](x).sum().detach())


@pytest.mark.parametrize(
    ("objective", "error", "message"),
    [
        (lambda y, _: y.expand(2, 1), TypeError, r"scalar.*found \(2, 1\).*\.mean\(\)"),
        (lambda y, _: y.item(), TypeError, "scalar.*found a float"),
        (lambda y, _: None, TypeError, "scalar.*found None"),
        (lambda y, _: y.argmax(), TypeError, "scalar.*int64"),
        (lambda y, _: y.detach().sum(), RuntimeError, "depend on the layer's output"),
        (lambda y, _: torch.zeros(()), RuntimeError, "depend on the layer's output"),
        (
            Wired(lambda self, y, _: self.head(y.detach()).sum(), head=nn.Linear(1, 1)),
            RuntimeError,
            "depend on the layer's output",
        ),
    ],
)
def test_bad_results(objective, error, message, way, device):
    with pytest.raises(error, match=f'layer "1": .*{message}'):
        loss_of(sg.attach(toy(), {"1": objective}).to(device), way, one()).backward()


@pytest.mark.parametrize(
    ("objective", "error"), [(Probe(7), RuntimeError), (lambda y, t: {}["y"], KeyError)]
)
def test_exceptions_keep_their_type_and_gain_layer_and_shapes(objective, error, way, device):
    net = sg.attach(toy(), {"1": objective}).to(device)
    with pytest.raises(error, match=r'layer "1", with output \(1, 1\).* target \(3,\)'):
        loss_of(net, way, one(), local_target=torch.ones(3)).backward()


def test_parameters_in_a_closure_train_by_the_returned_loss_and_are_refused_by_injection():
    head = nn.Linear(1, 1)
    net = sg.attach(toy(), {"1": lambda y, _: head(y).sum()})
    with pytest.raises(RuntimeError, match=r'layer "1".*not its own parameter.*nn\.Module'):
        net(one()).backward()
    loss_of(net, "returned", one()).backward()
    assert head.weight.grad == 6


@pytest.mark.parametrize(
    "make", [lambda: torch.ones(1), lambda: np.ones(1), lambda: [1.0], lambda: {0: torch.ones(1)}]
)
def test_a_target_changed_before_backward_is_refused(make):
    target = make()
    output = sg.attach(toy(), {"1": lambda y, t: y.sum() * t[0]})(one(), local_target=target)
    target[0] = 2.0
    with pytest.raises(RuntimeError, match=r'layer "1": the target .* changed in place'):
        output.backward()


def test_a_head_stepped_before_backward_is_refused():
    net = sg.attach(toy(), {"1": Probe(1)})
    output = net(one())
    nn.init.zeros_(net.objectives["1"].head.weight)
    with pytest.raises(RuntimeError, match="parameters changed in place"):
        output.backward()


def test_an_objective_may_change_a_reshaped_output_in_place(way):
    net = sg.attach(toy(), {"1": lambda y, target: half_square(y.relu_(), target)})
    loss_of(net, way, torch.ones(1, 1, 1)).backward()
    assert toy_grads(net) == (3, 14)
