import copy
import math

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad.feedback import Direct, Fixed, KolenPollack, SignSymmetric
from sidegrad.objectives import FeatureMapContrast, PatchInfoNCE, SupCon
from tests import oracles
from tests.steps import Probe, Wired, conv_block, half_square, one, task, toy, wavy

pytestmark = pytest.mark.usefixtures("float64")


def problems(report):
    return {(problem.kind, problem.layer) for problem in report.problems}


def degrees(a, b):
    return math.degrees(math.acos(torch.cosine_similarity(a.flatten(), b.flatten(), 0)))


@pytest.mark.parametrize(
    ("reach", "local", "by_task"),
    [("layer", "1", "012"), ("upstream", "01", "012"), ("isolated", "01", "2")],
)
def test_who_reaches_what_and_how_strongly(reach, local, by_task):
    model, x = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3))), torch.randn(4, 3)
    objectives, weights = {"1": Probe(3)}, [f"{i}.weight" for i in local]
    alone, losses = oracles.gradients(
        model, objectives, x, lambda y: y.detach().sum(), reach=reach, weight=0.5
    )
    backprop = oracles.gradients(model, {}, x, task)[0]
    h, g = (torch.cat([grads[name].flatten() for name in weights]) for grads in (alone, backprop))

    report = sg.audit(sg.attach(model, objectives, reach=reach, weight=0.5), x, task_loss=task)
    found, head = report.objectives["1"], ("objectives./1.head.weight", "objectives./1.head.bias")
    assert report.task.parameters == tuple(f"model.{i}.weight" for i in by_task)
    assert found.parameters == (*(f"model.{name}" for name in weights), *head)
    head_norm = torch.cat([grad.flatten() for name, grad in alone.items() if "/" in name]).norm()
    expected = [losses["1"], h.norm(), head_norm, torch.cosine_similarity(h, g, 0)]
    numbers = [found.loss, found.norm, found.head_norm, found.cosine]
    assert numbers == pytest.approx([number.item() for number in expected])
    assert not report.problems


def test_the_table():
    net = sg.attach(toy(), {"1": half_square}, feedback={"1": Fixed(-one())})
    assert [
        line.split() for line in repr(sg.audit(net, one(), task_loss=torch.sum)).splitlines()
    ] == [
        ["loss", "value", "norm", "head", "norm", "cosine", "spread", "reaches"],
        ["(task)", "6", "2.24", "0", "-", "-", "0,", "1"],
        ["1", "18", "12", "0", "1", "-", "1"],
        [],
        ["feedback", "signal", "angle", "weight", "angle"],
        ["1", "180", "180"],
        [],
        ["No", "problems", "found."],
    ]


def test_angles_to_backprop():
    model, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))), torch.randn(4, 3)
    matrix, e = torch.randn(3, 3), torch.randn(4, 3)
    rules = {"1": Direct(), "2": Fixed(matrix), "3": Fixed(model[3].weight)}
    net = sg.attach(model, feedback=rules)
    angles = sg.audit(net, x, task_loss=lambda y: (y * e).sum()).feedback
    net(x)
    w1, w2, w3 = (layer.weight.detach() for layer in model[1:])
    direct = net.feedback["1"].backward_weight
    assert angles["1"].signal_angle == pytest.approx(degrees(e @ direct, e @ w3 @ w2 @ w1))
    assert angles["2"].signal_angle == pytest.approx(degrees(e @ w3 @ matrix, e @ w3 @ w2))
    assert angles["2"].weight_angle == pytest.approx(degrees(matrix, w2))
    assert angles["3"].signal_angle == pytest.approx(0, abs=1e-4)
    assert angles["1"].weight_angle is None


@pytest.mark.parametrize("sized", [False, True])
def test_training_goes_on_as_if_there_had_been_no_audit(sized):
    model = nn.Sequential(conv_block(), conv_block(), conv_block())
    objectives = {"0": SupCon(sampled_anchors=2), "1": PatchInfoNCE(1), "2.0": wavy}
    rules = {"1.0": SignSymmetric("brSF"), "2.0": KolenPollack()}
    net = sg.attach(model, objectives, reach={"0": "isolated"}, feedback=rules)
    x, labels, results = torch.randn(4, 3, 4, 4), [0, 0, 1, 1], []
    for each, audited in ((copy.deepcopy(net), False), (net, True)):
        torch.manual_seed(0)
        if sized:
            task(each(x, local_target=labels)).backward()
        if audited:
            logged = each.losses
            with torch.no_grad():
                sg.audit(each, x, local_target=labels, task_loss=task)
            assert each.losses == logged
        task(each(x, local_target=labels)).backward()
        results.append((each.state_dict(), [p.grad for p in each.parameters()], torch.rand(1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_error_and_in_place_models_leave_no_trace():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(2))
    x, before = torch.tensor([[-1.0, 2], [3, -4]]), copy.deepcopy(model.state_dict())
    with pytest.raises(TypeError, match="scalar tensor"):
        sg.audit(sg.attach(model, {"1": wavy}), x, task_loss=lambda y: y)
    assert x.min() == -4
    torch.testing.assert_close(model.state_dict(), before)


def test_non_finite_values():
    net = sg.attach(toy(), {"0": lambda y, _: (y - 2).abs().sqrt().sum(), "1": half_square})
    assert problems(sg.audit(net, one(), task_loss=torch.sum)) == {("non-finite", "0")}
    everywhere = {("non-finite", name) for name in ("0", "1", None)}
    assert problems(sg.audit(net, math.inf * one(), task_loss=torch.sum)) == everywhere


@pytest.mark.parametrize("bias", [0.0, 1.0])
def test_collapsed_features(bias):
    net = sg.attach(nn.Linear(3, 3), wavy)
    assert not sg.audit(net, torch.randn(8, 3)).problems
    nn.init.zeros_(net.model.weight), nn.init.constant_(net.model.bias, bias)
    assert problems(sg.audit(net, torch.randn(8, 3))) == {("collapsed", "")}


@pytest.mark.parametrize(
    ("objective", "count"),
    [
        (SupCon, 2),
        (lambda: sg.objectives.WeightedSum((1, SupCon())), 2),
        (lambda: FeatureMapContrast(positives="class"), 6),
        (FeatureMapContrast, 0),
    ],
)
def test_anchors_without_positives(objective, count):
    net = sg.attach(nn.Conv2d(3, 3, 1), objective())
    report = sg.audit(net, torch.randn(5, 3, 3, 3), local_target=[0, 0, 1, 2, -100])
    assert report.objectives[""].lonely_anchors == count
    assert problems(report) == ({("no positives", "")} if count else set())


def test_layers_that_never_ran():
    model = Wired(lambda self, x: self.f[0](x), f=toy(), g=nn.Linear(1, 1))
    net = sg.attach(model, {"f.?": half_square}, feedback={"g": KolenPollack()})
    report = sg.audit(net, one(), task_loss=torch.sum)
    assert problems(report) == {("never ran", "f.1"), ("never ran", "g")}
    assert report.objectives["f.1"].parameters == ()


def test_heads_that_the_optimizer_lacks():
    net = sg.attach(toy(), {"0": Probe(1), "1": half_square}, feedback={"1": KolenPollack()})
    for owner, expected in ((net, []), (net.model, ["0", "1"])):
        report = sg.audit(net, one(), optimizer=torch.optim.SGD(owner.parameters()))
        assert problems(report) == {("not optimized", name) for name in expected}
    assert "net.parameters()" in repr(report)


def test_bad_arguments():
    with pytest.raises(TypeError, match="the wrapper that attach returned"):
        sg.audit(toy(), one())
    with pytest.raises(TypeError, match="task_loss=lambda"):
        sg.audit(sg.attach(toy()), one(), task_loss=one())


def test_objectives_that_share_a_step_report_what_they_report_alone():
    model, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5))), torch.randn(4, 3)
    model[3].weight = model[1].weight
    objectives = {str(i): lambda y, _: y.sin().sum() for i in range(5)}
    objectives["0"] = lambda y, _: model[2](y).cos().sum()
    net = sg.attach(model, objectives, reach={"4": "upstream"})
    together = sg.audit(net, x, task_loss=torch.sum).objectives
    for name in objectives:
        for other in objectives:
            net.weights[other] = float(other == name)
        assert sg.audit(net, x, task_loss=torch.sum).objectives[name] == together[name]


def test_the_report_draws_norms_and_cosines_in_the_order_of_depth(tmp_path):
    model, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), torch.randn(4, 3)
    net = sg.attach(model, dict.fromkeys("201", lambda output, _: output.square().mean()))
    report = sg.audit(net, x, task_loss=torch.sum)
    norms, cosines = report.plot(tmp_path / "audit.png").axes
    assert list(norms.lines[0].get_xdata()) == ["0", "1", "2"]
    assert list(norms.lines[0].get_ydata()) == [report.objectives[name].norm for name in "012"]
    assert list(cosines.lines[0].get_ydata()) == [report.objectives[name].cosine for name in "012"]
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")
    assert len(sg.audit(net, x).plot().axes[0].lines) == 1


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("window", [1, 2])
def test_each_blocks_angle_is_that_of_its_whole_update(window):
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(8, 4)

    def gradient(loss, layer):
        found = torch.autograd.grad(loss, list(model[layer].parameters()), retain_graph=True)
        return torch.cat([grad.flatten() for grad in found])

    first = model[0](x)
    second = model[1](first)
    losses = first.sin().sum(), second.sin().sum(), model[2](second).square().sum()
    expected = {}
    for i in range(2):
        update = sum(gradient(loss, i) for loss in losses[i : i + window])
        cosine = torch.cosine_similarity(update, gradient(losses[2], i), 0)
        expected[str(i)] = cosine.acos().rad2deg().item()
    net = sg.attach(model, {"[01]": lambda y, _: y.sin().sum()}, reach=sg.Isolated(window))
    report = sg.audit(net, x, task_loss=lambda y: y.square().sum())
    assert report.blocks == pytest.approx(expected)
    assert "angle to backprop" in repr(report)
    assert sg.audit(net, x).blocks == {}
