import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import (
    Probe,
    Wired,
    assert_matches_oracle,
    conv_block,
    half_square,
    loss_of,
    one,
    task,
    toy,
    toy_grads,
    wavy,
)

pytestmark = pytest.mark.usefixtures("float64")


def isolated_toy(**options):
    return sg.attach(toy(), {"0": half_square}, reach="isolated", **options)


def residual(inner):
    return Wired(lambda self, x: x + self.inner(x), inner=inner)


def test_the_toy_case(way):
    net = isolated_toy()
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == (2, 2)
    assert net.losses == {"0": 2}


def test_no_gradient_arrives_before_backward_so_zero_grad_may_be_late(way):
    net = isolated_toy()
    loss = loss_of(net, way, one())
    assert toy_grads(net) == (None, None)
    net.zero_grad()
    loss.backward(retain_graph=True)
    loss.backward()
    assert toy_grads(net) == (4, 4)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_injects_once_through_any_outputs(used):
    model = Wired(lambda self, x: [(y := self.f(x)) * 0, y * 0], f=toy())
    outputs = sg.attach(model, {"f.0": half_square}, reach="isolated")(one())
    sum(outputs[i] for i in used).backward()
    assert toy_grads(model) == (2, 0)


def test_training_with_no_task_loss():
    net = sg.attach(toy(), {"?": half_square}, reach="isolated")
    net(one(), return_local_loss=True)[1].backward()
    assert toy_grads(net) == (2, 12)
    net(one()).sum().backward()  # the output carries no gradient of its own
    assert toy_grads(net) == (4, 24)


def test_weight_zero_still_cuts(way):
    net = isolated_toy(weight=0)
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == (None, 2)


def test_the_bare_model_and_no_grad_are_ordinary():
    net = isolated_toy()
    net.model(one()).backward()
    assert toy_grads(net) == (3, 2)
    with torch.no_grad():
        assert net(one()) == 6
        assert net(one(), return_local_loss=True) == (6, 2)


@settings(max_examples=25)
@given(
    reaches=st.lists(
        st.sampled_from([None, "layer", "upstream", "isolated"]), min_size=7, max_size=7
    ),
    checkpointed=st.booleans(),
)
def test_any_mix_of_reaches_at_any_depth(way, reaches, checkpointed):
    names = ["f.0.0", "f.0", "f.1.0", "f.1", "f.2", "f.3.0", "f.3"]
    reach = {name: r for name, r in zip(names, reaches, strict=True) if r}
    blocks = nn.Sequential(conv_block(), conv_block(), residual(conv_block()), conv_block())
    model = Wired(lambda self, x: self.last(self.f(x)), f=blocks, last=nn.Linear(3, 2))
    if checkpointed:
        model.wiring = lambda self, x: self.last(checkpoint(self.f, x, use_reentrant=False))
    objectives = {name: Probe(27) for name in reach}
    assert_matches_oracle(model, objectives, torch.randn(4, 3, 3, 3), way, reach=reach)


def branches(self, x):
    return self.last(self.a(x) * self.b(x.sin()))


def recurrent(self, x):
    return self.last(self.a(self.a(self.b(x)).tanh()))


def skip_from_a_cut(self, x):
    first = self.a(x)
    return self.last(self.b(first) + first)


def in_place(self, x):
    return self.last(self.b(self.a(x.mul_(2)).relu_()).relu_())


@pytest.mark.parametrize("wiring", [branches, recurrent, skip_from_a_cut, in_place])
@pytest.mark.parametrize("tied", [False, True])
def test_models_that_are_not_sequential(wiring, tied, way):
    model = Wired(wiring, a=nn.Linear(3, 3), b=nn.Linear(3, 3), last=nn.Linear(3, 3))
    if tied:
        model.last.weight = model.b.weight = model.a.weight
    objectives = {"a": Probe(3), "b": wavy}
    if wiring is branches:  # two blocks may read the model's input if it needs no gradient
        model.wiring = lambda self, x: branches(self, x.detach())
    assert_matches_oracle(model, objectives, torch.randn(4, 3), way, reach="isolated")


def test_transformer_layers_and_picked_outputs(way):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    objectives = {"layers.0": wavy, "layers.1": Probe(12)}
    assert_matches_oracle(model, objectives, torch.randn(2, 3, 4), way, reach="isolated")
    model = Wired(lambda self, x: self.last(self.rnn(x)[1]), rnn=nn.GRU(4, 4), last=nn.Linear(4, 1))
    options = {"reach": "isolated", "pick": 0}
    assert_matches_oracle(model, {"rnn": wavy}, torch.randn(2, 3, 4), way, **options)


def test_a_frozen_block_trains_its_head(way):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))
    net = sg.attach(model, {"0": Probe(3)}, reach="isolated")
    loss_of(net, way, torch.randn(2, 3)).backward()
    assert [p.grad is not None for p in net.parameters()] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("checkpointed", [False, True])
def test_statistics_update_as_in_backprop(way, checkpointed):
    def wiring(self, x):
        return self.last(checkpoint(self.f, x, use_reentrant=False) if checkpointed else self.f(x))

    model, x = Wired(wiring, f=conv_block(), last=nn.Linear(3, 1)), torch.randn(4, 3, 3, 3)
    twin = copy.deepcopy(model)
    twin.f(x)
    loss_of(sg.attach(model, {"f": wavy}, reach="isolated"), way, x).backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_each_block_is_freed_during_forward(way):
    storages, alive = weakref.WeakSet(), []

    def watch(_, __, output):
        storages.add(output.untyped_storage())
        alive.append(len(storages))

    model = nn.Sequential(*(conv_block() for _ in range(8)))
    for block in model:
        for part in block:
            part.register_forward_hook(watch)
    net = sg.attach(model, {"?": Probe(27)}, reach="isolated")
    gc.disable()
    try:
        loss = loss_of(net, way, torch.randn(4, 3, 3, 3))
    finally:
        gc.enable()
    assert max(alive) == max(alive[:8]) <= 4
    loss.backward()


def test_parameter_hooks_run_once_in_backward(way):
    net, seen = isolated_toy(), []
    net.model[0].weight.register_hook(lambda grad: seen.append(grad.item()))
    loss = loss_of(net, way, one())
    assert not seen
    loss.backward()
    assert seen == [2]


def test_a_layer_before_the_wrapper_gets_the_local_gradient(way):
    before = nn.Parameter(one())
    loss_of(isolated_toy(), way, before * 1).backward()
    assert before.grad == 4


@pytest.mark.parametrize("size", [1e-7, 1e3])
def test_float16_blocks_neither_underflow_nor_overflow(size, device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).float(), torch.randn(16, 8).float()
    expected = torch.autograd.grad(wavy(model(x)) * size, model[0].weight)[0]
    net = sg.attach(model, lambda y, _: wavy(y) * size, reach="isolated")
    with torch.autocast(device.type, torch.float16):
        loss = net(x, return_local_loss=True)[1]
    loss.backward()
    assert (model[0].weight.grad - expected).norm() < 5e-3 * expected.norm()


def around(self, x):
    hidden = self.stem(x)
    return self.last(self.cut(hidden) + hidden)


def from_inside(self, x):
    self.cut.register_forward_pre_hook(lambda _, args: setattr(self, "kept", args[0]))
    return self.last(self.cut(self.stem(x)) + self.kept)


def from_the_input(self, x):
    return self.last(self.cut(x) + x)


@pytest.mark.parametrize("wiring", [around, from_inside, from_the_input])
@pytest.mark.parametrize("reader", [None, "isolated", "upstream"])
def test_a_skip_around_a_cut_is_an_error_that_names_it(wiring, reader, way):
    model = Wired(wiring, stem=nn.Linear(3, 3), cut=nn.Linear(3, 3), last=nn.Linear(3, 3))
    reach = {"cut": "isolated"} | ({"last": reader} if reader else {})
    net = sg.attach(model, dict.fromkeys(reach, wavy), reach=reach)
    with pytest.raises(RuntimeError, match=r'bypasses the cut after layer "cut".*Isolate the mod'):
        loss_of(net, way, torch.randn(2, 3, requires_grad=True))


def test_a_feature_from_before_a_cut_is_an_error_only_in_a_loss(way):
    def wiring(self, x):
        hidden = self.f[0](x)
        return self.last(self.f[1](hidden)), hidden

    net = sg.attach(Wired(wiring, f=toy(), last=toy()), {"f.1": half_square}, reach="isolated")
    loss_of(net, way, one(), task=lambda outputs: outputs[0].sum()).backward()
    assert toy_grads(net) == (18, 12, 18, 12)
    loss = loss_of(net, way, one(), task=lambda outputs: outputs[1].sum())
    with pytest.raises(RuntimeError, match=r'bypasses the cut after layer "f.1": a loss'):
        loss.backward()


def test_block_parameters(way):
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(4)))
    net = sg.attach(model, {"1": sg.objectives.SupCon(), "2": wavy}, reach="isolated")
    with pytest.raises(RuntimeError, match=r'layer "1".*net\.initialize'):
        net.block_parameters()
    loss_of(net, way, torch.randn(2, 3), task=task, local_target=[0, 0])
    names = {id(p): name for name, p in net.named_parameters()}
    assert {key: [names[id(p)] for p in ps] for key, ps in net.block_parameters().items()} == {
        "1": [
            "model.0.weight",
            "model.1.weight",
            "objectives./1.head.weight",
            "objectives./1.head.bias",
        ],
        "2": ["model.2.weight"],
        None: ["model.3.weight"],
    }


def test_a_reentrant_checkpoint_in_a_block_is_refused():
    inner = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=True), f=toy())
    with pytest.raises(RuntimeError, match=r"isolated block of the model.*use_reentrant=False"):
        sg.attach(inner, half_square, reach="isolated")(one().requires_grad_())


def test_an_isolated_layer_that_never_ran_is_an_error():
    model = Wired(lambda self, x: self.f[1](x), f=toy())
    with pytest.raises(RuntimeError, match=r'layer "f.0" has an objective but never ran'):
        sg.attach(model, {"f.0": half_square}, reach="isolated")(one())
