"""Rules that users write, and rules on attention and on GPT-2's layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.stacks.language import tiny_gpt2
from tests.steps import Wired, loss_of, one, task, toy, toy_grads, wavy

pytestmark = pytest.mark.usefixtures("float64")


class Lagging(sg.feedback.Rule):
    def initialize(self, weight):
        self.register_buffer("first", weight.clone())

    def matrix(self, weight):
        return self.first + weight / 2


@pytest.mark.parametrize("lazy", [False, True])
def test_a_rule_with_state(lazy):
    model = toy()
    if lazy:
        model[1] = nn.LazyLinear(1, bias=False)
    net = sg.attach(model, feedback={"1": Lagging()})
    net.initialize(one())
    start = model[1].weight.item()
    nn.init.constant_(model[1].weight, 10)
    net(one()).backward()
    assert toy_grads(net) == (start + 5, 2)
    assert net.float().state_dict()["feedback./1.first"].dtype == torch.float32


def test_rules_that_cannot_serve():
    class Transposed(sg.feedback.Rule):
        def matrix(self, weight):
            return weight.T

    with pytest.raises(TypeError, match="the model itself: Rule must define matrix"):
        sg.attach(nn.Linear(2, 3), feedback=sg.feedback.Rule())
    with pytest.raises(ValueError, match=r"(?s)shape \(3, 2\).*rule of the model itself"):
        sg.attach(nn.Linear(2, 3), feedback=Transposed())(torch.ones(2, requires_grad=True))


def through(x, weight, bias, matrix):
    """A linear map whose input's gradient passes `matrix`."""
    return F.linear(x.detach(), weight, bias) + F.linear(x - x.detach(), matrix.detach())


def attend(layer, inputs, padding, inner, outer):
    """Attention by its formula, on (batch, tokens, features)."""
    if layer.in_proj_weight is None:
        weights = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
        matrices = weights if inner is None else inner.split([4, 3, 5], 1)
    else:
        weights = layer.in_proj_weight.chunk(3)
        matrices = weights if inner is None else inner.chunk(3)
    parts = map(through, inputs, weights, layer.in_proj_bias.chunk(3), matrices)
    q, k, v = (part.unflatten(2, (2, 2)).transpose(1, 2) for part in parts)
    scores = (q @ k.mT / 2**0.5).masked_fill(padding[:, None, None], -torch.inf)
    mixed, last = (scores.softmax(3) @ v).transpose(1, 2).flatten(2), layer.out_proj
    return through(mixed, last.weight, last.bias, last.weight if outer is None else outer)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("widths", [(4, 4, 4), (4, 3, 5)])
@pytest.mark.parametrize("keys", [("f",), ("f.out_proj",), ("f", "f.out_proj")])
def test_attention(keys, widths, checkpointed):
    layer = nn.MultiheadAttention(4, 2, kdim=widths[1], vdim=widths[2], batch_first=True)
    inputs = [torch.randn(2, 3, width, requires_grad=True) for width in widths]
    padding = torch.tensor([[False, False, True], [False] * 3])

    def wiring(self, *inputs):
        if checkpointed:
            return checkpoint(self.f, *inputs, key_padding_mask=padding, use_reentrant=False)[0]
        return self.f(*inputs, padding)[0]

    net = sg.attach(Wired(wiring, f=layer), feedback={keys: sg.feedback.Random()})
    matrices = [net.feedback[k].backward_weight if k in keys else None for k in ("f", "f.out_proj")]
    outputs = net(*inputs), attend(layer, inputs, padding, *matrices)
    leaves = [*inputs, *layer.parameters()]
    torch.testing.assert_close(*((y, torch.autograd.grad(task(y), leaves)) for y in outputs))


class Same(sg.feedback.Rule):
    def matrix(self, weight):
        return weight.clone()


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_encoder_layer_takes_the_advice_of_its_error(batch_first, way):
    layer, x = nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=batch_first), torch.randn(3, 5, 4)
    with pytest.raises(TypeError, match=r"feedback=\{\(nn.Linear, nn.MultiheadAttention\): rule\}"):
        sg.attach(layer, feedback=Same())
    grads, keys = [], (nn.Linear, nn.MultiheadAttention)
    for rules in ({}, {keys: Same()}, {nn.Linear: Same()}):
        net = sg.attach(layer, wavy, feedback=rules)
        loss = loss_of(net, way, x.requires_grad_(), task=task, is_causal=False)
        grads.append(torch.autograd.grad(loss, [x, *layer.parameters()]))
        assert all(rule.weight_angle < 1e-4 for rule in sg.audit(net, x).feedback.values())
        net.remove()
    torch.testing.assert_close(grads[1:], [grads[0]] * 2)


def test_the_conv1d_of_gpt2():
    model, ids = tiny_gpt2(), torch.randint(16, (2, 5))
    plain, kind = copy.deepcopy(model), type(model.transformer.h[0].mlp.c_fc)
    net = sg.attach(model, feedback={kind: sg.feedback.KolenPollack()})
    for name, rule in net.feedback.items():
        layer, matrix = plain.get_submodule(name), rule.backward_weight
        layer.forward = lambda x, f=layer, b=matrix: through(x, f.weight.T, f.bias, b.T)
    for each in (net, plain):
        task(each(ids).logits).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
    for name, rule in net.feedback.items():
        torch.testing.assert_close(rule.backward_weight.grad, model.get_submodule(name).weight.grad)
