"""Models that change after `attach`, or that call a selected module in their own way."""

import copy
from itertools import chain

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import sidegrad as sg
from tests import oracles
from tests.steps import Wired, grads_of, half_square, lin, loss_of, one, task, toy, toy_grads, wavy


def adapted(layer):
    return Wired(lambda s, x: s.base(x) + s.lora(x), base=layer.requires_grad_(False), lora=lin(1))


def patched(layer):
    forward, layer.lora = layer.forward, lin(1)
    layer.forward = lambda x: forward(x) + layer.lora(x)
    return layer


@pytest.mark.parametrize("edit", [adapted, patched])
def test_an_adapter_around_a_selected_layer_is_refused(edit, way, reach):
    net = sg.attach(model := toy(), {"1": half_square}, reach=reach)
    model[1] = edit(model[1])
    with pytest.raises(RuntimeError, match=r'layer "1" was wrapped.*"lora.weight".*then attach'):
        loss_of(net, way, one())
    loss_of(sg.attach(net.remove(), {"1": half_square}), way, one()).backward()
    assert model[1].lora.weight.grad == 2 + 16


def test_an_adapter_inside_a_selected_module_trains(way):
    net = sg.attach(model := toy(), half_square)
    loss_of(net, way, one()).backward()
    model[1] = adapted(model[1])
    loss_of(net, way, one()).backward()
    assert model[1].lora.weight.grad == 2 + 16


def test_a_later_parametrization_trains(way):
    net = sg.attach(model := toy(), {"1": half_square})
    loss_of(net, way, one()).backward()
    shift = Wired(lambda self, weight: weight + self.shift, shift=nn.Parameter(one()))
    parametrize.register_parametrization(model[1], "weight", shift)
    loss_of(net, way, one()).backward()
    assert shift.shift.grad == 2 + 16


def test_a_wrapper_that_adds_no_parameters_is_fine(way):
    net = sg.attach(model := toy(), {"1": half_square})
    model[1] = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=False), f=model[1])
    loss_of(net, way, one()).backward()
    assert toy_grads(model) == (3, 14)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_layer_whose_class_is_changed(way):
    nets = (
        sg.attach(toy(), {"1": half_square}),
        sg.attach(toy(), feedback={"1": sg.feedback.Random()}),
    )
    for net in nets:
        loss_of(net, way, one())
        net.model[1].__class__ = Doubled
    loss_of(nets[0], way, one()).backward()
    assert toy_grads(nets[0]) == (6, 4 + 48)
    loss_of(nets[1], way, one()).backward()
    (feedback,) = nets[1].buffers()
    assert toy_grads(nets[1]) == pytest.approx((2 * feedback.item(), 4))


def one_by_one(self, x):
    for layer in chain.from_iterable(self.stages):
        x = layer(x)
    return self.last(x)


def each_in_a_checkpoint(self, x):
    for layer in chain.from_iterable(self.stages):
        x = checkpoint(layer, x, use_reentrant=False)
    return self.last(x)


def in_segments(self, x):
    layers = list(chain.from_iterable(self.stages))
    return self.last(checkpoint_sequential(layers, 3, x, use_reentrant=False))


def staged():
    stages = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()) for _ in range(2)]
    parts = {"stages": nn.Sequential(*stages), "last": nn.Linear(3, 2)}
    return Wired(lambda self, x: self.last(self.stages(x)), **parts).double()


@pytest.mark.parametrize("wiring", [one_by_one, each_in_a_checkpoint, in_segments])
@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("names", [["stages.0", "stages.1"], ["stages", "stages.1.0"]], ids=str)
def test_a_sequential_whose_layers_are_called_directly(wiring, reach, names, way):
    model, x = staged(), torch.randn(4, 3).double().requires_grad_()
    objectives = dict.fromkeys(names, wavy)
    grads, losses = oracles.gradients(copy.deepcopy(model), objectives, x, task, reach=reach)
    net = sg.attach(model, objectives, reach=reach)
    loss_of(net, way, x)
    model.wiring = wiring
    loss_of(net, way, x, task=task).backward()
    torch.testing.assert_close((grads_of(net, x), net.losses), (grads, losses))


@pytest.mark.parametrize(
    "wiring", [lambda s, x: s.f[0](x), lambda s, x: s.f[1](2 * s.f[0](x)), lambda s, x: s.f[1](x)]
)
def test_other_calls_of_its_layers_are_no_run_of_a_sequential(wiring):
    with pytest.raises(RuntimeError, match=r'layer "f" has an objective but never ran'):
        sg.attach(Wired(wiring, f=toy()), {"f": half_square})(one())


@pytest.mark.peers
def test_timm_with_gradient_checkpointing(way):
    timm = pytest.importorskip("timm")
    model, x = timm.create_model("test_resnet", num_classes=3).double(), torch.randn(2, 3, 64, 64)
    nets = [sg.attach(copy.deepcopy(model), {"layer?": wavy}) for _ in range(2)]
    nets[1].model.set_grad_checkpointing()
    for net in nets:
        loss_of(net, way, x.double()).backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in nets))


def test_an_output_and_a_target_nested_very_deep(way):
    def nested(value):
        for level in range(2000):
            value = [value] if level % 2 else {"in": value}
        return value

    def inner(tree):
        while not isinstance(tree, torch.Tensor):
            tree = tree[0 if isinstance(tree, list) else "in"]
        return tree

    model = Wired(lambda self, x: nested(self.f(inner(x))), f=toy())
    objectives = {"f.?": lambda y, target: half_square(y * inner(target), None)}
    net = sg.attach(model, objectives, reach={"f.0": "isolated"})
    loss_of(net, way, nested(one()), task=inner, local_target=nested(one())).backward()
    assert toy_grads(net) == (2, 14)
    with pytest.raises(ValueError, match="nested too deep"):
        sg.TreeFunction.apply(nested(one()))
