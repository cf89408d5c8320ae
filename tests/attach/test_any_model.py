"""Keys, layers that may be skipped, predictions, and what the wrapper shows of the model."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.steps import Wired, half_square, lin, loss_of, one, toy, toy_grads


def stack():
    return Wired(None, layers=nn.ModuleList(nn.Sequential(lin(1)) for _ in range(12)))


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (lambda model: re.compile(r"layers\.\d+"), range(12)),
        (lambda model: tuple(model.layers), range(12)),
        (lambda model: model.layers[10], [10]),
        (lambda model: ("layers.3", model.layers[1], re.compile(r"layers\.[35]")), [1, 3, 5]),
    ],
)
def test_keys(key, expected):
    model = stack()
    net = sg.attach(model, {key(model): half_square}, weight={key(model): 2})
    assert dict(net.weights) == {f"layers.{i}": 2 for i in expected}


@pytest.mark.parametrize(
    ("key", "message"),
    [(re.compile("layers.1x"), "in full"), (lin(1), "a copy of the model"), ((), "a tuple of 0")],
)
def test_keys_that_match_nothing(key, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sg.attach(stack(), {key: half_square})


def test_one_line_sets_all_weights():
    net = sg.attach(toy(), {"[01]": half_square})
    net.weights = 0.5
    assert dict(net.weights) == {"0": 0.5, "1": 0.5}
    net.weights = {"1": 2}
    assert dict(net.weights) == {"0": 0.5, "1": 2}


def dropping():
    return Wired(lambda self, x: self.b(x if self.training else self.a(x)), a=lin(2), b=lin(3))


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
def test_a_layer_that_may_be_skipped(reach, way):
    net = sg.attach(dropping(), {"[ab]": half_square}, reach={"a": reach}, may_skip={"a": True})
    loss_of(net, way, one()).backward()
    assert (toy_grads(net), net.losses) == ((None, 4), {"b": 4.5})
    with pytest.raises(RuntimeError, match=r'layer "a".*never ran.*may_skip=True'):
        loss_of(sg.attach(dropping(), {"a": half_square}), way, one())


def test_initialize_sizes_the_head_of_a_layer_that_training_drops():
    net = sg.attach(dropping(), {"a": o.CrossEntropy(3)}, may_skip=True)
    net.initialize(one(), local_target=[0])
    assert (net.objectives["a"].head.weight.shape, net.model.training) == ((3, 1), True)
    with pytest.raises(ValueError, match="would wait for one that skips it"):
        sg.attach(dropping(), {"a": o.SupCon(gather=True)}, may_skip=True)


CLASSIFIERS = {
    "CrossEntropy": lambda: o.CrossEntropy(2),
    "Probe": lambda: o.Probe(2),
    "PredSim": lambda: o.PredSim(2, "pred"),
    "ChannelCompetition": lambda: o.ChannelCompetition(2),
    "WeightedSum": lambda: o.WeightedSum((0, o.Decorrelation()), (1, o.CrossEntropy(2))),
}


@pytest.mark.device
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_predictions_are_the_logits_of_the_loss_whatever_the_batch(name):
    model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 1))
    objectives = {"1": CLASSIFIERS[name](), "3": o.PredSim(2, "sim")}
    net = sg.attach(model, objectives, target=0).eval()
    x, labels = torch.randn(6, 1, 4, 4), torch.tensor([0, 1, 1, 0, 0, 1])
    net.initialize(x, local_target=[labels])
    for parameter in net.objectives.parameters():
        nn.init.normal_(parameter)
    net(x, local_target=[labels], return_local_loss=True)
    found = net.predict(x)
    assert list(found) == ["1", None]
    torch.testing.assert_close(found[None], model(x))
    torch.testing.assert_close(F.cross_entropy(found["1"], labels), net.losses["1"])
    torch.testing.assert_close(net.predict(x[:1])["1"], found["1"][:1])


def test_the_other_predictions():
    output, labels = torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    drtp, goodness, soft = o.DRTP(2), o.ForwardForward(), o.SoftTargets(1)
    torch.testing.assert_close(F.nll_loss(drtp.predict(output), labels), drtp(output, labels))
    loss = F.binary_cross_entropy_with_logits(goodness.predict(output), labels.float())
    torch.testing.assert_close(loss, goodness(output, labels))
    soft(output, torch.ones(4, 5))
    assert soft(output, soft.predict(output)).abs() < 1e-6


def test_predict_uses_a_mask_if_the_call_has_one():
    model = Wired(lambda self, x, keep=None: self.f(x), f=nn.Linear(2, 3))
    net = sg.attach(model, {"f": o.Probe(2)}, mask=sg.targets.Argument("keep"))
    x = torch.randn(1, 5, 2)
    masked = net.predict(x, keep=torch.tensor([[1, 1, 0, 0, 0]]))
    torch.testing.assert_close(masked["f"], net.predict(x[:, :2])["f"])


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
def test_a_probe_learns_and_sends_nothing(reach, way):
    net = sg.attach(toy(), {"0": o.Probe(2)}, reach=reach)
    loss_of(net, way, one(), local_target=[1]).backward()
    assert toy_grads(net.model) == (None if reach == "isolated" else 3, 2)
    assert net.objectives["0"].head.weight.grad.all()


def test_a_weighted_sum_logs_its_terms(way):
    total = o.WeightedSum((2, half_square), (3, lambda y, _: y.sum()))
    net = sg.attach(toy(), {"1": total})
    loss_of(net, way, one()).backward()
    sg.audit(net, 2 * one())
    assert (total.losses, net.losses) == ([18, 6], {"1": 54})


class Rich(nn.Linear):
    config, balance = "a config", "the model's"

    def generate(self):
        return self


def test_the_wrapper_shows_the_models_attributes():
    net = sg.attach(Rich(1, 1), half_square)
    assert (net.config, net.generate(), net.in_features, net.balance) == (
        "a config",
        net.model,
        1,
        {},
    )
    for name in ("weight", "_not_public", "absent"):
        assert not hasattr(net, name)
    net.config = "ours"
    assert (net.config, net.model.config) == ("ours", "a config")
