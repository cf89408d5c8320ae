"""Awkward models, on every route and in both ways, against the oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Probe, Wired, assert_matches_oracle, conv_block, loss_of, task, wavy

pytestmark = pytest.mark.usefixtures("float64")

MAPS, VECTORS, TOKENS = (4, 3, 5, 5), (4, 3), (2, 5, 4)


def dense():
    return nn.Linear(3, 3)


def mlp():
    return nn.Sequential(dense(), nn.Tanh(), dense())


def between(middle, make=dense):
    return nn.Sequential(make(), middle, make())


def conv(**options):
    return nn.Conv2d(3, 3, 3, **{"padding": 1} | options)


def residual():
    def wiring(self, x):
        out = self.body(x)
        out += x
        return out.relu_()

    return Wired(wiring, body=nn.Sequential(conv_block(), conv(), nn.BatchNorm2d(3)))


class Standardized(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, weight / weight.std(), bias)


def tied():
    model = between(mlp())
    model[1][0].weight = model[0].weight
    model[2].weight = model[0].weight
    return model


def frozen(layer):
    return layer.requires_grad_(False)


def bias_only():
    layer = dense()
    layer.weight.requires_grad_(False)
    return layer


def side_doors():
    """A block that reads one tensor from an attribute, and leaves another in one."""

    def block(self, x):
        hidden = self.a(x) * self.doors.pop()
        self.doors.append(hidden.square().mean())
        return self.b(hidden.tanh())

    def outer(self, x):
        self.block.doors.append(self.gate(x))
        return self.block(self.stem(x)) + self.block.doors.pop()

    return Wired(
        outer, stem=dense(), gate=dense(), block=Wired(block, a=dense(), b=dense(), doors=[])
    )


def several_inputs():
    mix = Wired(lambda self, a, b, *, c, k: self.f(a * b + k * c), f=mlp())
    return Wired(
        lambda s, x: s.mix(s.a(x), s.b(x), c=s.a(x * x), k=2), a=dense(), b=dense(), mix=mix
    )


def recurrent(cell):
    return Wired(lambda self, x: self.cell(self.cell(self.cell(x).tanh())), cell=cell)


def edits_a_view_of_its_input():
    cell = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3))
    return Wired(lambda self, x: self.cell((self.cell(x) * 2)[:3]), cell=cell)


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.2, batch_first=True)
    return nn.Sequential(nn.Linear(4, 4), layer, copy.deepcopy(layer))


def checkpointed(inner):
    return Wired(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=inner)


def functional_inside():
    def wiring(self, x):
        return self.b(F.linear(x, self.a.weight).tanh())

    return Wired(wiring, a=dense(), b=dense())


CASES = {
    "conv-bn-relu": (lambda: between(conv_block(), conv), MAPS, ["1"]),
    "every conv": (lambda: between(conv_block(), conv), MAPS, ["0", "1.0", "2"]),
    "batchnorm": (lambda: between(conv_block(), conv), MAPS, ["1.1"]),
    "residual": (lambda: between(residual(), conv), MAPS, ["1"]),
    "nested": (lambda: between(residual(), conv), MAPS, ["", "1", "1.body.0", "1.body.0.0"]),
    "custom conv": (lambda: between(Standardized(3, 3, 3, padding=1), conv), MAPS, ["1"]),
    "weight norm": (lambda: between(parametrizations.weight_norm(dense())), VECTORS, ["1"]),
    "spectral norm": (lambda: between(parametrizations.spectral_norm(conv()), conv), MAPS, ["1"]),
    "hooked spectral norm": (lambda: between(nn.utils.spectral_norm(dense())), VECTORS, ["1"]),
    "tied weights": (tied, VECTORS, ["0", "1", "2"]),
    "recurrent layer": (lambda: recurrent(dense()), VECTORS, ["cell"]),
    "recurrent block": (lambda: recurrent(mlp()), VECTORS, ["cell", "cell.0"]),
    "in-place on a view": (edits_a_view_of_its_input, VECTORS, ["cell"]),
    "frozen layer": (lambda: between(frozen(dense())), VECTORS, ["1"]),
    "frozen block": (lambda: between(frozen(mlp())), VECTORS, ["1"]),
    "frozen weight": (lambda: between(bias_only()), VECTORS, ["1"]),
    "unused parameters": (lambda: between(functional_inside()), VECTORS, ["1"]),
    "side doors": (side_doors, VECTORS, ["block"]),
    "several inputs": (several_inputs, VECTORS, ["mix"]),
    "transformer layer": (transformer, TOKENS, ["1", "2.linear1"]),
    "transformer in eval": (lambda: transformer().eval(), TOKENS, ["1.linear2", "2"]),
    "unbatched": (lambda: between(conv(), conv), MAPS[1:], ["1"]),
    "checkpoint around": (
        lambda: checkpointed(between(residual(), conv)),
        MAPS,
        ["inner.0", "inner.1", "inner.1.body.1"],
    ),
    "checkpoint inside": (lambda: between(checkpointed(mlp())), VECTORS, ["1", "1.inner.0"]),
    **{
        f"{mode} padding": (lambda m=mode: between(conv(padding_mode=m), conv), MAPS, ["1"])
        for mode in ("reflect", "replicate", "circular")
    },
    "same padding": (
        lambda: between(nn.Conv2d(3, 3, (2, 3), padding="same", padding_mode="circular"), conv),
        MAPS,
        ["1"],
    ),
    "output size": (
        lambda: Wired(
            lambda s, x: s.up(x, output_size=(12, 11)), up=nn.ConvTranspose2d(3, 2, 3, 2)
        ),
        MAPS,
        ["up"],
    ),
    "keyword input": (lambda: Wired(lambda s, x: s.f(input=x), f=dense()), VECTORS, ["f"]),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients(case, way, reach):
    make, shape, names = CASES[case]
    if reach == "layer" and case in ("frozen layer", "frozen block"):
        with pytest.raises(
            RuntimeError, match=r'layer "1" has no parameter to train.*upstream.*Probe'
        ):
            loss_of(sg.attach(make(), {"1": wavy}), way, torch.randn(shape))
        return
    assert_matches_oracle(make(), dict.fromkeys(names, wavy), torch.randn(shape), way, reach=reach)


@pytest.mark.parametrize(("outer", "inner"), [("layer", "upstream"), ("upstream", "layer")])
def test_mixed_reaches(way, outer, inner):
    reach = {"1": outer, "1.0": inner}
    objectives = dict.fromkeys(reach, wavy)
    assert_matches_oracle(between(mlp()), objectives, torch.randn(VECTORS), way, reach=reach)


@pytest.mark.parametrize("middle", [dense, mlp, lambda: frozen(dense()), lambda: frozen(mlp())])
def test_heads_train(middle, way, reach):
    model, x = between(middle()), torch.randn(VECTORS)
    model[0].requires_grad_(reach != "layer" or any(p.requires_grad for p in model[1].parameters()))
    model[2:].requires_grad_(next(model[0].parameters()).requires_grad)
    if (
        way == "returned"
        and not any(p.requires_grad for p in model.parameters())
        and reach == "layer"
    ):
        with pytest.raises(RuntimeError, match=r'frozen.*layer "1".*reach="upstream"'):
            assert_matches_oracle(model, {"1": Probe(3)}, x, way, reach=reach)
        return
    net = assert_matches_oracle(model, {"1": Probe(3)}, x, way, reach=reach)
    assert net.objectives["1"].head.weight.grad.any()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


def test_head_trains_on_a_wholly_frozen_model(way):
    net = sg.attach(frozen(transformer().eval()), {"1.linear1": Probe(30)})
    loss_of(net, way, torch.randn(TOKENS)).backward()
    assert all((p.grad is not None) == p.requires_grad for p in net.parameters())


@pytest.mark.parametrize("pick", [0, 1])
def test_tuple_output(way, reach, pick):
    def wiring(self, x):
        x = self.stem(x)
        mixed, attention = self.attend(x, x, x)
        return mixed.sum(-1) + attention.square().sum(-1)

    attend = nn.MultiheadAttention(4, 2, batch_first=True)
    model, x = Wired(wiring, stem=nn.Linear(4, 4), attend=attend), torch.randn(TOKENS)
    assert_matches_oracle(model, {"attend": wavy}, x, way, reach=reach, pick=pick)


def test_integer_input(way):
    model, tokens = nn.Embedding(5, 3), torch.tensor([0, 2, 2])
    expected = torch.autograd.grad(task(model(tokens)) + wavy(model(tokens)), model.weight)
    loss_of(sg.attach(model, wavy), way, tokens, task=task).backward()
    torch.testing.assert_close(model.weight.grad, expected[0])


@pytest.mark.parametrize("name", ["1", "1.0"])
@pytest.mark.parametrize("around", [lambda model: model, checkpointed])
def test_statistics_masks_and_forwards_are_those_of_the_plain_model(way, reach, name, around):
    model, x = around(between(conv_block(), conv)), torch.randn(MAPS)
    plain = copy.deepcopy(model)
    objective = sg.objectives.SupCon(sampled_anchors=2)
    name = f"inner.{name}" if isinstance(model, Wired) else name
    net = sg.attach(model, {name: objective}, reach=reach)

    def observe(module, step):
        outputs = []
        dropout = next(m for m in module.modules() if isinstance(m, nn.Dropout))
        dropout.register_forward_hook(lambda _, __, out: outputs.append(out.detach().clone()))
        torch.manual_seed(1)
        step().backward()
        runs = outputs[:1] if isinstance(module, Wired) else outputs
        return runs, dict(module.named_buffers()), torch.rand(3)

    torch.testing.assert_close(
        observe(model, lambda: loss_of(net, way, x, local_target=[0, 0, 1, 1])),
        observe(plain, lambda: plain(x).sum()),
    )


def test_an_injecting_layer_inside_a_block_injects_once(way):
    def layer(self, x):
        return sg.functional.linear(x, self.weight, objective=lambda y, _: 5 * y.sum())

    block = Wired(layer, weight=nn.Parameter(torch.ones(1, 1)))
    loss_of(sg.attach(block, lambda y, _: 100 * y.sum()), way, torch.ones(1)).backward()
    assert block.weight.grad == 106


def test_reentrant_checkpoint_inside_a_block_is_refused(way):
    block = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=True), f=dense())
    loss = loss_of(sg.attach(between(block), {"1": wavy}), way, torch.randn(VECTORS))
    with pytest.raises(RuntimeError, match=r'"1" contains a reentrant.*use_reentrant=False'):
        loss.backward()


def test_reentrant_checkpoint_before_a_block_is_no_obstacle(way):
    stem = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=True), f=dense())
    model, x = nn.Sequential(stem, mlp()), torch.randn(VECTORS, requires_grad=True)
    output = model[1](stem.f(x))
    expected = torch.autograd.grad(output.sum() + wavy(output), model[1][0].weight)
    loss_of(sg.attach(model, {"1": wavy}), way, x).backward()
    torch.testing.assert_close(model[1][0].weight.grad, expected[0])


@pytest.mark.parametrize("how", ["direct", "zero weight"])
def test_idle_layers_inside_a_checkpoint_give_ordinary_gradients(how, reach):
    model, x = checkpointed(between(mlp())), torch.randn(VECTORS)
    expected = torch.autograd.grad(task(model(x)), list(model.parameters()))
    net = sg.attach(model, {"inner.0": Probe(3), "inner.1": wavy}, reach=reach, weight=0)
    output = model(x) if how == "direct" else net(x)
    torch.testing.assert_close(
        torch.autograd.grad(task(output), list(model.parameters())), expected
    )


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_recurrent_modules(cell, way):
    model = Wired(lambda self, x: self.rnn(self.stem(x))[0], stem=dense(), rnn=cell(3, 4, 2))
    assert_matches_oracle(model, {"rnn": wavy}, torch.randn(5, 2, 3), way, pick=0)


def test_an_error_in_a_blocks_local_pass_names_the_block():
    def failing(self, x):
        hidden = self.f(x)
        hidden.register_hook(lambda grad: grad.view(1000))
        return hidden.tanh()

    output = sg.attach(between(Wired(failing, f=dense())), {"1": wavy})(torch.randn(VECTORS))
    with pytest.raises(RuntimeError, match=r'local backward pass through layer "1".*upstream'):
        output.sum().backward()
