import math

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests.steps import Probe, Wired, half_square, one, toy, toy_grads, wavy


def model():
    def stage():
        return nn.Sequential(Wired(None, conv1=nn.Conv2d(1, 1, 1), conv2=nn.Conv2d(1, 1, 1)))

    return Wired(None, layer1=stage(), layer2=stage(), fc=nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (["fc", "layer1"], ["layer1", "fc"]),
        (["layer*.conv2"], ["layer1.0.conv2", "layer2.0.conv2"]),
        (["layer?"], ["layer1", "layer2"]),
        (["layer[2-9].0.*"], ["layer2.0.conv1", "layer2.0.conv2"]),
        ([nn.Linear, ""], ["", "fc"]),
        ([], []),
    ],
)
def test_keys(keys, names):
    net = sg.attach(model(), dict.fromkeys(keys, wavy))
    assert list(net.objectives) == list(net.weights) == names


def test_a_bare_objective_is_for_the_model_and_a_glob_is_not():
    assert list(sg.attach(toy(), nn.MSELoss()).objectives) == [""]
    assert list(sg.attach(toy(), {"*": wavy}).objectives) == ["0", "1"]
    assert list(sg.attach(toy(), nn.ModuleDict({"1": Probe(1)})).objectives) == ["1"]


def test_no_objectives(way):
    net = sg.attach(toy())
    output, local_loss = net(one(), return_local_loss=True)
    assert (net(one()), output, local_loss, net.losses) == (6, 6, 0, {})


def test_odd_names_keep_their_own_heads():
    names = ["a[0]", "a/b", "a%2Fb", "training_"]
    parts = {name: nn.Linear(1, 1) for name in names} | {"a": Wired(None, b=nn.Linear(1, 1))}
    net = sg.attach(Wired(None, **parts), dict.fromkeys([*names, "a.b"], Probe(1)))
    assert len(set(net.objectives.values())) == len(list(net.objectives.children())) == 5


def test_a_module_with_two_names_is_one_layer():
    layer = toy()[1]
    for key in ("1", "*", nn.Linear):
        net = sg.attach(nn.Sequential(layer, layer), {key: half_square})
        net(one()).backward()
        assert list(net.losses.values()) == [4.5 + 40.5]
        net.remove()
    with pytest.raises(ValueError, match="both select"):
        sg.attach(nn.Sequential(layer, layer), {"0": wavy, "1": wavy})


def test_weight_and_reach_by_key():
    net = sg.attach(toy(), {nn.Linear: half_square}, weight={"0": 0}, reach={"[1]": "upstream"})
    net(one()).backward()
    assert (dict(net.weights), toy_grads(net)) == ({"0": 0, "1": 1}, (21, 14))


def test_modules_are_copied_only_when_they_serve_several_layers():
    probe = Probe(1)
    assert sg.attach(toy(), {"1": probe}).objectives["1"] is probe
    for objectives in ({"*": probe}, {"0": probe, "1": probe}):
        net = sg.attach(toy(), objectives)
        assert len({probe, *net.objectives.values()}) == 3
        assert len(list(net.parameters())) == 2 + 4


def test_copies_keep_sharing_the_parts_of_the_model_that_they_hold():
    model = toy()
    net = sg.attach(model, {"*": Wired(lambda self, y, _: self.head(y).sum(), head=model[1])})
    net(one()).backward()
    assert len(list(net.parameters())) == 2
    assert toy_grads(model) == (3 + 3, 2 + 2 + (3 * 2 + 6))


@pytest.mark.parametrize(
    ("objectives", "options", "error", "message"),
    [
        ({"layer1.conv": wavy}, {}, ValueError, r'matches no module. Nearest.*"layer1.0.conv1"'),
        ({nn.GRU: wavy}, {}, ValueError, "GRU matches no module. Types present: Conv2d"),
        ({nn.Linear: wavy, "f*": wavy}, {}, ValueError, r'Linear and "f\*" both select layer "fc"'),
        ({0: wavy}, {}, TypeError, "a name, a glob, a module type"),
        ({"fc": 0.1}, {}, TypeError, 'layer "fc": expected an objective, found float'),
        ({"fc": sg.objectives.SupCon}, {}, TypeError, r"Pass SupCon\(\)"),
        ([wavy], {}, TypeError, "expected an objective, found list"),
        ({"fc": wavy}, {"weight": math.nan}, ValueError, 'weight of layer "fc" must be a finite'),
        ({"fc": wavy}, {"weight": {"fc": -math.inf}}, ValueError, "finite"),
        ({"fc": wavy}, {"weight": "0.1"}, TypeError, "must be a number"),
        ({"fc": wavy}, {"weight": {"layer1": 1}}, ValueError, "no layer with an objective"),
        ({"fc": wavy}, {"reach": "up"}, ValueError, '"fc" must be "layer" or "upstream"'),
        ({"fc": wavy}, {"pick": 0.5}, TypeError, "an index, a key or a function"),
        ({"fc": wavy}, {"feedback": {"fc": 1}}, TypeError, "a rule from sg.feedback"),
    ],
)
def test_a_failed_attach_leaves_the_model_as_it_was(objectives, options, error, message):
    target = model()
    before = [dict(vars(module)) for module in target.modules()]
    if isinstance(objectives, dict):
        objectives = {"layer2": wavy} | objectives
        options = {k: v if isinstance(v, dict) else {"fc": v} for k, v in options.items()}
    with pytest.raises(error, match=message):
        sg.attach(target, objectives, **options)
    assert [dict(vars(module)) for module in target.modules()] == before


def test_second_attach():
    model = toy()
    net = sg.attach(model, {"1": half_square})
    with pytest.raises(ValueError, match="already a sidegrad wrapper"):
        sg.attach(net, wavy)
    assert "forward" not in vars(model[0])
    sg.attach(net.remove(), {"1": half_square})(one()).backward()
    assert toy_grads(model) == (3, 14)


@pytest.mark.parametrize(
    ("make", "key", "message"),
    [
        (lambda: nn.DataParallel(toy()), "module.1", "DataParallel is not supported"),
        (lambda: nn.Sequential(nn.DataParallel(toy())), "0.module.1", 'layer "0" is a DataP'),
        (lambda: torch.jit.script(toy()), "1", "TorchScript"),
        (lambda: nn.Sequential(torch.jit.trace(toy(), one())), "0", "TorchScript"),
        (lambda: Wired(None, stack=nn.ModuleList(toy())), "stack", "has no forward"),
        (lambda: half_square, "", "Expected an nn.Module"),
    ],
)
def test_models_that_cannot_be_entered(make, key, message):
    with pytest.raises(TypeError, match=message):
        sg.attach(make(), {key: wavy})


def test_an_objective_that_can_train_nothing_is_refused():
    with pytest.raises(ValueError, match=r'layer "1" has no parameters.*upstream.*Probe'):
        sg.attach(nn.Sequential(nn.Linear(1, 1), nn.ReLU()), {"1": wavy})
