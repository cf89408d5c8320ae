import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel

import sidegrad as sg
from sidegrad.targets import Argument, Layer, Teacher
from tests.steps import Wired, half_square, lin, loss_of, one, toy, toy_grads

pytestmark = pytest.mark.device


def distance(output, target):
    return half_square(output - target, None)


def nothing(output):
    return 0 * output.sum()


@pytest.mark.parametrize(
    ("target", "given"),
    [(1, [None, 5]), ("goal", {"goal": 5}), (lambda t: t + 1, 4), (None, 5)],
)
def test_a_part_of_the_local_target(target, given, way):
    net = sg.attach(toy(), {"0": distance}, target=target)
    loss_of(net, way, one(), task=nothing, local_target=given).backward()
    assert toy_grads(net) == (-3, 0)


class Spoiling(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = lin(2)

    def forward(self, x, goal=None):
        if goal is not None:
            goal.zero_()
        return self.f(x)


@pytest.mark.parametrize("name", ["goal", 1])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_argument_however_it_is_passed_and_before_any_change(name, by_keyword, way):
    net = sg.attach(Spoiling(), {"f": distance}, target=Argument(name))
    args, kwargs = ((), {"goal": 5 * one()}) if by_keyword else ((5 * one(),), {})
    loss_of(net, way, one(), *args, task=nothing, **kwargs).backward()
    assert toy_grads(net) == (-3,)
    with pytest.raises(TypeError, match="layer \"f\" takes the argument 'goal', which this call"):
        loss_of(net, way, one())


@pytest.mark.parametrize(
    ("layer", "source", "expected"), [("0", "1", (-4, 0)), ("0", "", (-8, 0)), ("1", "0", (0, 8))]
)
def test_another_layer_of_the_same_call(layer, source, expected, way):
    """The outputs are 2 and 6; then an in-place op makes the last one 10."""
    model = nn.Sequential(lin(2), lin(3), Wired(lambda self, x: x.add_(4)))
    net = sg.attach(model, {layer: distance}, target=Layer(source))
    sum(loss_of(net, way, k * one(), task=nothing) for k in (1, 0)).backward()
    assert toy_grads(net) == expected


def test_two_views_and_one_backward_each_use_their_own_target(way, reach):
    net = sg.attach(toy(), {"0": distance}, target=Layer("1"), reach=reach)
    sum(loss_of(net, way, k * one(), task=nothing) for k in (1, -2)).backward()
    assert toy_grads(net) == (-4 - 16, 0)


def test_a_tuple_with_a_later_layer_and_a_lazy_head(way):
    def terms():
        return sg.objectives.WeightedSum((1, sg.objectives.Hint(), 1), (1, distance, 0))

    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4))
    net, x = sg.attach(model, {"0": terms()}, target=(None, Layer("2"))), torch.randn(5, 2)
    for _ in range(2):  # the second call's objective waits for backward
        loss = loss_of(net, way, x, task=nothing, local_target=1.0)
        own = net.objectives["0"](model[0](x), (1.0, model(x).detach()))
        parameters = [*model[0].parameters(), *net.objectives.parameters()]
        torch.testing.assert_close(*(torch.autograd.grad(each, parameters) for each in (loss, own)))


def test_sources_that_cannot_serve(way):
    twice = Wired(lambda self, x: self.b(self.b(self.a(x))), a=lin(2), b=lin(3), idle=lin(1))
    for source, message in (("b", 'layer "b", which ran 2 times'), ("idle", "which never ran")):
        net = sg.attach(twice, {"a": distance}, target=Layer(source))
        with pytest.raises(RuntimeError, match=f'layer "a" .*takes its target from .*{message}'):
            loss_of(net, way, one())
        net.remove()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": Layer("7")}, ValueError, 'layer "0" takes its target from layer "7", which do'),
        ({"target": Teacher(lin(1))}, ValueError, 'layer "0".*teacher\'s layer "0", which does'),
        ({"target": Teacher(toy(), {"9": "0"})}, ValueError, 'names our layer "9"'),
        ({"target": Argument("y")}, ValueError, "'y', which the model's forward lacks.*input"),
        ({"target": lin(1)}, TypeError, r"is a module\. For a teacher, pass .*Teacher"),
        ({"target": torch.ones(1)}, TypeError, "in the call: net.x, local_target=y"),
        ({"mask": Argument(0)}, TypeError, "has a mask, but its objective has no parameter `mask`"),
    ],
)
def test_attach_refuses_and_changes_nothing(options, error, message):
    model = toy()
    with pytest.raises(error, match=message):
        sg.attach(model, {"0": distance}, **options)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_teacher_runs_once_without_grad_in_eval_mode_and_is_left_as_it_was(way):
    teacher = nn.Sequential(lin(5), nn.Dropout(0.9), nn.BatchNorm1d(1, eps=1e-12), nn.ReLU(True))
    teacher[1].eval()
    runs, before = [], copy.deepcopy(teacher.state_dict())
    teacher.register_forward_pre_hook(
        lambda m, _: runs.append((m.training, torch.is_grad_enabled()))
    )
    targets = {"0": Teacher(teacher), "1": Teacher(teacher, {"1": "2"})}
    net = sg.attach(toy(), {"[01]": distance}, target=targets)
    loss_of(net, way, -one(), task=nothing).backward()
    assert toy_grads(net) == (-3, 2)
    assert runs == [(False, False)]
    assert [module.training for module in teacher.modules()] == [True, True, False, True, True]
    torch.testing.assert_close(teacher.state_dict(), before)
    assert list(net.state_dict()) == ["_extra_state", "model.0.weight", "model.1.weight"]
    assert teacher[0].weight.grad is None

    net.weights = 0
    loss_of(net, way, one())
    assert len(runs) == 1


def test_a_teacher_follows_the_wrapper_and_is_never_copied():
    teacher = nn.Sequential(lin(5))
    net = sg.attach(toy(), {"0": distance}, target=Teacher(teacher)).double()
    assert teacher[0].weight.dtype == torch.float64
    twin = copy.deepcopy(net)
    nn.init.constant_(teacher[0].weight, 7)
    for each in (twin, pickle.loads(pickle.dumps(net))):
        nothing(each(one().double())).backward()
        assert toy_grads(each) == (-5, 0)


@pytest.mark.parametrize("inputs", [lambda x: 2 * x, lambda x: (2 * x,), lambda x: {"x": 2 * x}])
def test_a_teacher_with_its_own_inputs_and_a_pick(inputs):
    teacher = Wired(lambda self, x: {"logits": 5 * x})
    target = Teacher(teacher, "", pick="logits", inputs=inputs)
    net = sg.attach(toy(), {"0": distance}, target=target)
    nothing(net(one())).backward()
    assert toy_grads(net) == (-8, 0)


def test_a_moving_average_as_the_teacher():
    student = toy()
    average = AveragedModel(student)
    net = sg.attach(student, {"0": distance}, target=Teacher(average))
    for weight in (2, 6):
        nn.init.constant_(student[0].weight, weight)
        average.update_parameters(student)
    nothing(net(one())).backward()
    assert toy_grads(net) == (2, 0)


def test_a_teacher_that_shares_weights_does_not_cut_them_under_autocast(device):
    student = toy()
    net = sg.attach(student, {"0": distance}, target=Teacher(student, inputs=lambda x: 2 * x))
    with torch.autocast(device.type, torch.bfloat16):
        net(one()).sum().backward()
    assert toy_grads(net) == (1, 2)


def test_a_teacher_that_does_not_fit_is_an_error_in_forward():
    teacher = Wired(lambda self, x: self.f(x[:2]), f=nn.Linear(2, 3), idle=nn.Linear(2, 3))
    for layer, error, message in (
        ("f", ValueError, '(?s)each of the 4 samples.*layer "0".*teacher\'s layer "f"'),
        ("idle", RuntimeError, 'layer "0" takes.*teacher\'s layer "idle", which ran 0 times'),
    ):
        model = nn.Sequential(nn.Linear(2, 2))
        net = sg.attach(model, {"0": sg.objectives.Hint()}, target=Teacher(teacher, layer))
        with pytest.raises(error, match=message):
            net(torch.ones(4, 2))


def test_only_the_captured_activations_of_a_teacher_are_kept():
    teacher, seen = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)), []
    for layer in teacher[:2]:
        layer.register_forward_hook(
            lambda _, __, y: seen.append(
                torch.multiprocessing.reductions.StorageWeakRef(y.untyped_storage())
            )
        )
    net = sg.attach(
        nn.Sequential(nn.Linear(2, 2)), {"0": F.mse_loss}, target=Teacher(teacher, {"0": "2"})
    )
    output = net(torch.ones(3, 2))
    assert [storage.expired() for storage in seen] == [True, True]
    output.sum().backward()
