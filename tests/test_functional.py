from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Probe, half_square, one, task, wavy

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel"),
]


def assert_routes(name, x, weight, bias, *options, objective=wavy, loss=task):
    leaves = [t.requires_grad_() for t in (x, weight, bias) if t is not None]
    plain = getattr(F, name)(x, weight, bias, *options)
    local = objective(getattr(F, name)(x.detach(), weight, bias, *options), None)
    expected = torch.autograd.grad(loss(plain.clone()) + 0.7 * local, leaves)

    layer = getattr(sg.functional, name)
    output = layer(x, weight, bias, *options, objective=objective, local_weight=0.7)
    torch.testing.assert_close(output, plain)
    found = torch.autograd.grad(loss(output), leaves)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
    return output, plain


def in_place_task(output):
    return task(output.relu_())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
@given(data=st.data())
def test_convs_with_any_options(rank, transposed, data):
    def sizes(low, high):
        size = st.integers(low, high)
        return data.draw(size | st.tuples(*[size] * rank))

    groups = data.draw(st.integers(1, 3))
    kernel = data.draw(st.tuples(*[st.integers(1, 3)] * rank))
    stride, padding, dilation = sizes(1, 3), sizes(0, 2), sizes(1, 2)
    x = torch.randn(*data.draw(st.sampled_from([(), (1,), (2,)])), 2 * groups, *(6, 7, 5)[:rank])
    bias = torch.randn(3 * groups) if data.draw(st.booleans()) else None
    if transposed:
        extra = sizes(0, 1)
        assume((torch.tensor(extra) < torch.tensor(stride)).all())
        weight = torch.randn(2 * groups, 3, *kernel)
        name, options = f"conv_transpose{rank}d", (stride, padding, extra, groups, dilation)
    else:
        padding = data.draw(st.sampled_from([padding, "same", "valid"]))
        weight = torch.randn(3 * groups, 2, *kernel)
        name, options = (
            f"conv{rank}d",
            (1 if padding == "same" else stride, padding, dilation, groups),
        )
    assert_routes(name, x, weight, bias, *options, loss=in_place_task)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 3), (0,), (2, 0)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_linear_on_any_rank(batch, has_bias):
    x, bias = torch.randn(*batch, 4), torch.randn(5) if has_bias else None
    options = {"objective": half_square, "loss": lambda y: y.relu_().sum()}
    assert_routes("linear", x, torch.randn(5, 4), bias, **options)


def test_linear_on_rare_arguments():
    assert_routes("linear", torch.randn(4, 3, 2).permute(2, 1, 0), torch.randn(5, 4), None)
    assert_routes("linear", torch.randn(3, 4), torch.randn(4), None)
    assert_routes("linear", torch.randn(3, 4), torch.randn(5, 4), torch.randn(3, 5))


@pytest.mark.parametrize(("name", "shape"), [("linear", (4, 3)), ("conv1d", (2, 3, 4))])
def test_complex_layers(name, shape):
    x, weight = torch.randn(2, *shape, dtype=torch.complex128)
    options = {"objective": lambda y, _: wavy(y.imag), "loss": lambda y: task(y.real)}
    assert_routes(name, x, weight, None, **options)


@pytest.mark.parametrize(
    ("rank", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)]
)
def test_channels_last_is_kept(rank, layout):
    seen = []

    def objective(output, _):
        seen.append(output.stride())
        return wavy(output)

    x, weight = (torch.randn(4, 3, *[n] * rank).to(memory_format=layout) for n in (5, 3))
    output, plain = assert_routes(f"conv{rank}d", x, weight, None, objective=objective)
    assert seen[-1] == output.stride() == plain.stride()


class Products(TorchDispatchMode):
    """Counts the expensive operators."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "convolution_backward":
            self.seen.update(k for k, on in zip(("input", "weight"), args[-1], strict=False) if on)
        elif name in ("convolution", "mm", "addmm"):
            self.seen[name] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("transposed", ["", "Transpose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("entry", ["functional", "injected", "returned"])
def test_conv_costs_one_forward_one_input_gradient_one_weight_gradient(rank, transposed, entry):
    layer = getattr(torch.nn, f"Conv{transposed}{rank}d")(2, 2, 3)
    name = f"conv{transposed and '_transpose'}{rank}d"
    seen = count(entry, layer, name, torch.randn(2, 2, *[4] * rank, requires_grad=True))
    assert seen == {"convolution": 1, "input": 1, "weight": 1}


@pytest.mark.parametrize("entry", ["functional", "injected", "returned"])
def test_linear_costs_three_products(entry):
    x = torch.randn(2, 3, 4, requires_grad=True)
    assert count(entry, torch.nn.Linear(4, 5), "linear", x) == {"addmm": 1, "mm": 2}


def count(entry, layer, name, x):
    with Products() as products:
        if entry == "functional":
            loss = getattr(sg.functional, name)(x, layer.weight, layer.bias, objective=wavy).sum()
        else:
            result = sg.attach(layer, wavy)(x, return_local_loss=entry == "returned")
            loss = sum(part.sum() for part in result)
        loss.backward()
    return products.seen


def test_objective_runs_in_backward_with_grad_enabled_and_the_target():
    calls, target = [], object()

    def objective(output, given):
        calls.append((torch.is_grad_enabled(), given))
        return output.sum()

    weight = one().requires_grad_()
    output = sg.functional.linear(one(), weight, objective=objective, target=target)
    assert calls == []
    output.backward()
    assert calls == [(True, target)]


def test_no_grad_and_zero_weight_skip_the_objective():
    weight = one().requires_grad_()
    sg.functional.linear(one(), weight, objective=pytest.fail, local_weight=0).backward()
    assert weight.grad == 1
    with torch.no_grad():
        assert not sg.functional.linear(one(), weight, objective=pytest.fail).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_heads_scale_and_checkpoint(reentrant):
    x, weight = torch.randn(2, 3, 4, requires_grad=True)[0], torch.randn(5, 4, requires_grad=True)
    probe = Probe(5)
    leaves = [weight, *probe.parameters()]
    total = task(F.linear(x, weight)) + probe(F.linear(x, weight), None)
    expected = torch.autograd.grad(total / 4, leaves)

    def layer(x):
        return sg.functional.linear(x, weight, objective=probe, local_scale=0.25)

    (task(checkpoint(layer, x, use_reentrant=reentrant)) / 4).backward()
    torch.testing.assert_close(tuple(leaf.grad for leaf in leaves), expected)


def test_layer_input():
    weight = (3 * one()).requires_grad_()

    def reconstruct(output, _, *, layer_input):
        return (output - layer_input).square().sum() / 2

    sg.functional.linear(2 * one(), weight, objective=reconstruct).backward()
    assert weight.grad == 2 + (6 - 2) * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"objective": 3}, TypeError, "conv1d: expected an objective"),
        ({"local_weight": float("nan")}, ValueError, "conv1d: local_weight must be a finite"),
        ({"objective": sg.objectives.SupCon(channel_dim=1)}, ValueError, "(?s)None.*conv1d"),
        ({"padding": "same", "stride": 2}, RuntimeError, "not supported for strided"),
        ({"padding": "full"}, RuntimeError, "Invalid padding string"),
        ({"stride": (1, 1)}, RuntimeError, "stride"),
    ],
)
def test_bad_arguments(options, error, message):
    x, weight = torch.randn(2, 2, 5), torch.randn(2, 2, 3, requires_grad=True)
    with pytest.raises(error, match=message):
        sg.functional.conv1d(x, weight, **{"objective": wavy} | options)
