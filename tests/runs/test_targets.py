"""A target for each run of a layer, and what a teacher runs on."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.targets import Layer, PerRun, Teacher
from tests.compiling import Counting
from tests.steps import Wired, loss_of

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]
REACHES = ["layer", "upstream", "isolated", "compiled"]


def levels():
    """`before`, `head` and `after` run once for each level, and `stem` once."""

    def wiring(self, x):
        return [
            self.after(self.head(self.before(level).detach())) for level in self.stem(x).detach()
        ]

    return Wired(wiring, **{name: nn.Linear(3, 3) for name in ("stem", "before", "head", "after")})


def assert_gives(expected, model, reach, way, *args, target, objective=F.mse_loss, **kwargs):
    layer = model.head
    right = torch.autograd.grad(expected, list(layer.parameters()))
    net = sg.attach(
        model, {"head": objective}, target=target, reach=reach.replace("compiled", "layer")
    )
    call = torch.compile(net, backend=Counting(), fullgraph=True) if reach == "compiled" else net
    for _ in range(2):
        net.zero_grad()
        loss_of(call, way, *args, task=lambda outputs: 0 * outputs[0][0].sum(), **kwargs).backward()
        torch.testing.assert_close(
            ([p.grad for p in layer.parameters()], net.losses["head"]), (right, expected)
        )


def heads_of(model, x):
    return model.head(model.before(model.stem(x)))


def summed(outputs, targets):
    return sum(
        F.mse_loss(a, b.detach().expand_as(a)) for a, b in zip(outputs, targets, strict=True)
    )


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("source", ["teacher", "earlier", "per run", "one for all"])
def test_run_k_gets_output_k(source, reach, way):
    model, teacher, x = levels(), levels(), torch.randn(3, 4, 3)
    target, values, objective = {
        "teacher": (Teacher(teacher), heads_of(teacher, x), F.mse_loss),
        "earlier": (Layer("before"), model.before(model.stem(x)), F.mse_loss),
        "per run": (PerRun("goals"), x.sin(), F.mse_loss),
        "one for all": (Layer("stem"), [model.stem(x)[0]] * 3, lambda y, t: F.mse_loss(y, t[0])),
    }[source]
    options = {"target": target, "objective": objective, "local_target": {"goals": x.sin()}}
    assert_gives(summed(heads_of(model, x), values), model, reach, way, x, **options)


def test_a_later_layer_that_runs_as_often(reach, way):
    model, x = levels(), torch.randn(3, 4, 3)
    expected = summed(outputs := heads_of(model, x), model.after(outputs))
    assert_gives(expected, model, reach, way, x, target=Layer("after"))


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("source", ["own", "swapped", "per run", "views"])
def test_targets_under_views(source, reach, way):
    model, teacher, views = levels(), levels(), torch.randn(2, 2, 4, 3)
    target, values, given = {
        "own": (Teacher(teacher), heads_of(teacher, views), None),
        "swapped": (Teacher(teacher, swap_views=True), heads_of(teacher, views).flip(0), None),
        "per run": (PerRun(), views.cos(), list(views.cos().flatten(0, 1))),
        "views": (None, views[:, :1].expand_as(views), sg.Views(*views[:, 0])),
    }[source]
    expected = summed(heads_of(model, views).flatten(0, 1), values.flatten(0, 1))
    assert_gives(expected, model, reach, way, sg.Views(*views), target=target, local_target=given)


@pytest.mark.parametrize("reach", ["layer", "isolated"])
@pytest.mark.parametrize("count", [2, 4])
def test_other_counts_are_refused(count, reach):
    x = torch.randn(3, 4, 3)
    teacher = Teacher(levels(), inputs=lambda x: x[:1].expand(count, 4, 3))
    for target, message in (
        (teacher, f"which ran {count} times"),
        (PerRun(), f"has {count} items"),
    ):
        net = sg.attach(levels(), {"head": F.mse_loss}, target=target, reach=reach)
        with pytest.raises(RuntimeError, match=rf'layer "head" ran (at least )?3 times.*{message}'):
            net(x, local_target=torch.zeros(count, 4, 3))


def test_an_isolated_layer_cannot_take_a_run_that_comes_after_its_own():
    def wiring(self, x):
        return [self.other(x), self.head(x), self.head(x), self.other(x)]

    model = Wired(wiring, head=nn.Linear(3, 3), other=nn.Linear(3, 3))
    net = sg.attach(model, {"head": F.mse_loss}, target=Layer("other"), reach="isolated")
    with pytest.raises(
        RuntimeError, match=r'layer "head".*first output of layer "other".*same order'
    ):
        net(torch.randn(4, 3))


def test_what_swapping_and_per_run_need():
    net = sg.attach(levels(), {"head": F.mse_loss}, target=Teacher(levels(), swap_views=True))
    with pytest.raises(ValueError, match=r'layer "head".*two views, found 1.*Views\(a, b\)'):
        net(torch.randn(3, 4, 3))
    with pytest.raises(TypeError, match=r'layer "head".*None.*an item for each run'):
        sg.attach(levels(), {"head": F.mse_loss}, target=PerRun())(torch.randn(3, 4, 3))


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("swaps", [False, True])
def test_a_teacher_on_a_layer_s_output(swaps, reach, way):
    model, teacher, views = levels(), nn.Linear(3, 3), torch.randn(2, 2, 4, 3)
    target = Teacher(teacher, "", inputs=Layer("before"), swap_views=swaps)
    values = teacher(model.before(model.stem(views.flip(0) if swaps else views)))
    expected = summed(heads_of(model, views).flatten(0, 1), values.flatten(0, 1))
    assert_gives(expected, model, reach, way, sg.Views(*views), target=target)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_momentum_encoder_needs_train_mode(is_frozen):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(8, 3)
    teacher = copy.deepcopy(model).requires_grad_(not is_frozen)
    objectives = {"1": o.Hint(head=nn.Identity())}
    with pytest.raises(ValueError, match=r'layer "1".*BatchNorm.*training=True'):
        sg.attach(model, objectives, target=Teacher(teacher))
    net = sg.attach(model, objectives, target=Teacher(teacher.eval(), training=True))
    net.initialize(x)
    assert net(x, return_local_loss=True)[1] == 0
    torch.testing.assert_close(teacher.state_dict(), model.state_dict())
    assert not teacher.training


@pytest.mark.parametrize("kind", ["sequential", "custom", "repeated"])
def test_a_teacher_stops_after_the_last_layer_that_is_needed(kind):
    def build():
        first, rest = nn.Linear(3, 3), nn.Linear(3, 3)
        if kind == "repeated":
            first = Wired(lambda self, x: sum(map(self.f, x)), f=first)
        parts = {"0": first, "1": rest}
        chain = Wired(lambda self, x: getattr(self, "1")(getattr(self, "0")(x)), **parts)
        return nn.Sequential(first, rest) if kind == "sequential" else chain

    model, late, name = build(), [], "0.f" if kind == "repeated" else "0"
    teacher = copy.deepcopy(model)
    teacher.get_submodule("1").register_forward_pre_hook(lambda *_: late.append(1))
    net = sg.attach(model, {name: F.mse_loss}, target=Teacher(teacher))
    for length in (2, 3, 4):
        assert net(torch.randn(length, 4, 3), return_local_loss=True)[1] == 0
    assert len(late) == (kind != "sequential")  # the first call shows how often each layer runs


def test_a_teacher_that_was_stopped_too_early_is_refused():
    model = levels()
    net = sg.attach(model, {"head": F.mse_loss}, target=Teacher(copy.deepcopy(model)))
    net(torch.randn(1, 4, 3))
    with pytest.raises(RuntimeError, match=r'layer "head" ran 2 times, and once in the first call'):
        net(x := torch.randn(2, 4, 3))
    assert net(x, return_local_loss=True)[1] == 0
