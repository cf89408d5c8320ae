import copy
import gc
import weakref
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, assert_matches_oracle, one, wavy

pytestmark = pytest.mark.usefixtures("float64")

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Box:
    content: object


def leaves(tree):
    if isinstance(tree, torch.Tensor):
        return [tree]
    tree = [tree.content] if isinstance(tree, Box) else tree
    return [
        t for part in (tree.values() if hasattr(tree, "values") else tree) for t in leaves(part)
    ]


def mapped(function, *trees):
    """Dicts come back in reverse order."""
    first = trees[0]
    if isinstance(first, torch.Tensor):
        return function(*trees)
    if isinstance(first, Box):
        return Box(mapped(function, *(tree.content for tree in trees)))
    if hasattr(first, "keys"):
        return {key: mapped(function, *(t[key] for t in trees)) for key in list(first)[::-1]}
    parts = [mapped(function, *each) for each in zip(*trees, strict=True)]
    return Pair(*parts) if isinstance(first, Pair) else parts


class Sines(sg.TreeFunction):
    @staticmethod
    def forward(ctx, tree, factor):
        ctx.save_for_backward(tree)
        ctx.factor = factor
        return {"out": mapped(lambda t: (factor * t).sin(), tree)}

    @staticmethod
    def backward(ctx, grads):
        (tree,), factor = ctx.saved_tensors, ctx.factor
        return mapped(lambda t, g: g * factor * (factor * t).cos(), tree, grads["out"]), None


parameters = st.builds(lambda n: nn.Parameter(torch.randn(n)), st.integers(1, 3))
trees = st.recursive(
    parameters
    | st.builds(nn.ParameterList, st.lists(parameters, min_size=1, max_size=2))
    | st.builds(nn.ParameterDict, st.dictionaries(st.sampled_from("abc"), parameters, min_size=1)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.dictionaries(st.sampled_from([0, "a", (1, 2)]), inner, min_size=1)
        | st.builds(Pair, inner, inner)
        | st.builds(Box, inner)
    ),
    max_leaves=6,
)


@given(tree=trees, checkpointed=st.booleans())
def test_any_tree_to_the_second_derivative(tree, checkpointed):
    def ours(tree):
        return Sines.apply(tree, 3)["out"]

    found = checkpoint(lambda: ours(tree), use_reentrant=False) if checkpointed else ours(tree)
    results = []
    for output in (found, mapped(lambda t: (3 * t).sin(), tree)):
        loss = sum(i * wavy(t) for i, t in enumerate(leaves(output), start=1))
        first = torch.autograd.grad(loss, leaves(tree), create_graph=True)
        results.append((first, torch.autograd.grad(sum(map(wavy, first)), leaves(tree))))
    torch.testing.assert_close(*results)


def returning(gradients):
    class Given(sg.TreeFunction):
        @staticmethod
        def forward(ctx, params, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return gradients(ctx) if callable(gradients) else gradients

    params = {"layers": [{"w": one().requires_grad_(), "b": one().requires_grad_()}], "name": "p"}
    Given.apply(params, one()).backward()
    return params["layers"][0]


def test_a_missing_key_means_no_gradient():
    layer = returning(({"layers": [{"b": 2 * one()}]}, one()))
    assert (layer["w"].grad, layer["b"].grad) == (None, 2)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        (
            lambda: ({"layers": [{"v": one()}]}, None),
            r"params\['layers'\]\[0\]\['v'\].*\['w', 'b'\]",
        ),
        (
            lambda: ({"layers": [{"w": one()[0]}]}, None),
            r"\(1, 1\) for params\['layers'\]\[0\]\['w'\]",
        ),
        (lambda: ({"layers": []}, None), r"1 entries of params\['layers'\]"),
        (lambda: ({"layers": one()}, None), r"params\['layers'\], in its structure"),
        (lambda: ({"name": one()}, None), r"None for params\['name'\]"),
        (lambda: {}, "2 results, one per argument"),
    ],
)
def test_a_wrong_gradient_is_an_error_with_its_path(gradients, message):
    with pytest.raises(ValueError, match=rf"Given\.backward: .*{message}"):
        returning(gradients())


def test_needs_input_grad_is_a_tree():
    seen = []
    returning(lambda ctx: (seen.append(ctx.needs_input_grad), None))
    assert seen == [({"layers": [{"w": True, "b": True}], "name": False}, False)]


class Exp(sg.TreeFunction):
    """In the style with setup_context, with a saved output and one that has no gradient."""

    @staticmethod
    def forward(tree):
        return tree["x"].exp(), tree["x"].sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return {"x": grad * ctx.saved_tensors[0]}


def test_torch_s_other_conventions():
    x = torch.randn(3, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: Exp.apply({"x": x})[0], x)
    assert not Exp.apply({"x": x})[1].requires_grad
    torch.testing.assert_close(torch.func.grad(lambda x: Exp.apply({"x": x})[0].sum())(x), x.exp())
    compiled = torch.compile(lambda x: Exp.apply({"x": 2 * x})[0].sum(), backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], 2 * (2 * x).exp())


def test_in_place_ops_and_repeated_tensors():
    class Double(sg.TreeFunction):
        @staticmethod
        def forward(ctx, tree):
            ctx.mark_dirty(tree[0])
            return [tree[0].mul_(2), tree[1]]

        @staticmethod
        def backward(ctx, grads):
            return [2 * grads[0], grads[1]]

    x = one().requires_grad_()
    changed = x * 1
    passed = Double.apply([changed, x])[1]
    (changed + passed.mul_(10)).backward()
    assert (x, x.grad) == (1, 12)
    assert torch.autograd.grad(sum(Sines.apply([x, x], 1)["out"]), x) == (2 * x.cos(),)

    saved = x * 1
    output = Sines.apply(saved, 1)["out"]
    saved.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_nothing_outlives_the_graph():
    gc.disable()
    try:
        output = Exp.apply({"x": one().requires_grad_()})[0]
        storage = weakref.ref(output.untyped_storage())
        del output
        assert storage() is None
    finally:
        gc.enable()


def test_inside_an_attached_block(way, reach):
    def wiring(self, x):
        return Sines.apply({"w": self.w, "x": x}, 2)["out"]["w"] * x

    model = nn.Sequential(nn.Linear(3, 3), Wired(wiring, w=nn.Parameter(torch.randn(3))))
    assert_matches_oracle(model, {"1": wavy}, torch.randn(2, 3), way, reach=reach)


class Lookup(sg.TreeFunction):
    """Makes a parameter for each word when it first meets it."""

    @staticmethod
    def forward(ctx, table, word, x):
        if word not in table:
            table[word] = nn.Parameter(torch.full((2,), 3.0))
        ctx.word = word
        ctx.save_for_backward(table[word], x)
        return table[word] * x

    @staticmethod
    def backward(ctx, grad):
        vector, x = ctx.saved_tensors
        return {ctx.word: grad * x}, None, grad * vector


def test_a_parameter_made_in_forward_gets_its_gradient_through_autograd():
    table, x = nn.ParameterDict(), torch.tensor([1.0, 2.0])
    loss = Lookup.apply(table, "a", x).sum()
    assert torch.equal(torch.autograd.grad(loss, table["a"], retain_graph=True)[0], x)
    assert table["a"].grad is None
    loss.backward()
    Lookup.apply(table, "a", Lookup.apply(table, "b", x)).sum().backward()
    assert (table["a"].grad.tolist(), table["b"].grad.tolist()) == ([4, 8], [3, 6])


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
@pytest.mark.parametrize("named", [False, True])
def test_new_parameters_join_a_live_optimizer(kind, named):
    table, x = nn.ParameterDict({"a": torch.ones(2)}), torch.tensor([1.0, 2.0])
    twin = copy.deepcopy(table)
    twin["b"] = torch.full((2,), 3.0)
    for each in (table, twin):
        optimizer = getattr(torch.optim, kind)(
            each.named_parameters() if named else each.parameters(), 0.1
        )
        schedule, added = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for word in "abab":
            optimizer.zero_grad()
            Lookup.apply(each, word, x).square().sum().backward()
            added += sg.add_new_parameters(optimizer, each)
            optimizer.step(), schedule.step()
        assert added == (["b"] if each is table else [])
        optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(table.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_what_cannot_take_new_parameters():
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="ParameterDict"):
        sg.add_new_parameters(torch.optim.SGD([layer.bias]), {"w": layer.weight})
    with pytest.raises(ValueError, match="1 groups, found 1"):
        sg.add_new_parameters(torch.optim.SGD([layer.bias]), layer, group=1)
    with pytest.raises(TypeError, match="Build a new optimizer"):
        sg.add_new_parameters(torch.optim.LBFGS([layer.bias]), layer)
