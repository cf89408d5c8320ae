"""Each gradient in closed form, against plain autograd on the textbook formula."""

import pytest
import torch
import torch.nn.functional as F

from sidegrad._kernels import closed_forms as c
from sidegrad._kernels.drawn import drawn_products

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]


def covariance(maps, _):
    products, scales = c.channel_products(maps, None)
    return products * scales * scales[:, None]


def rows_of(maps):
    return maps.movedim(1, -1).flatten(0, -2)


def divergence(x, y):
    logs = x.log_softmax(-1), y.log_softmax(-1)
    return F.kl_div(*logs, reduction="none", log_target=True).sum(-1, keepdim=True)


PAIRS = {
    "squares": (lambda x, _: c.sum_of_squares(x, [2, 3]), lambda x, _: (x**2).sum((2, 3), True)),
    "deviations": (
        lambda x, _: c.squared_deviations(x, 2),
        lambda x, _: x.var(2, keepdim=True) * (x.shape[2] - 1),
    ),
    "mse": (lambda x, y: c.mean_squared_error(x, y, None), F.mse_loss),
    "cosine": (c.cosine_distances, lambda x, y: 1 - F.cosine_similarity(x, y)[:, None]),
    "divergence": (c.softmax_divergences, divergence),
    "samples": (
        lambda x, _: c.centred_products(x.flatten(1), x.dtype),
        lambda x, _: (z := (x - x.mean(0)).flatten(1)) @ z.T,
    ),
    "channels": (covariance, lambda x, _: rows_of(x).T.cov() * (len(rows_of(x)) - 1)),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(3, 2, 2, 3), (2, 5, 2, 2)])
@pytest.mark.parametrize("name", PAIRS)
def test_values_and_two_derivatives(name, shape, layout):
    x, y = (torch.randn(shape).contiguous(memory_format=layout) for _ in range(2))
    found, before = [], x.requires_grad_().detach().clone()
    for function in PAIRS[name]:
        value = function(x, y)
        seed = torch.arange(value.numel()).view(value.shape).double().cos()
        (first,) = torch.autograd.grad(value, x, seed, retain_graph=True)
        (again,) = torch.autograd.grad(value, x, seed, create_graph=True)
        tangent = torch.func.jvp(lambda x, f=function: f(x, y), (x,), (y,))[1]
        found.append((value, first, again, torch.autograd.grad(again, x, y)[0], tangent))
    torch.testing.assert_close(*found)
    assert torch.equal(x, before)


@pytest.mark.parametrize("name", ["mse", "cosine", "divergence"])
def test_equal_sides_have_no_gradient(name):
    y = torch.randn(3, 4, 2, 5, dtype=torch.float32)
    x = y.clone().requires_grad_()
    value = PAIRS[name][0](x, y).sum()
    assert value == 0
    assert not torch.autograd.grad(value, x)[0].any()


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows(name, bad):
    x = torch.randn(3, 4, 2, 5)
    x[0, 0, 0, 0] = bad
    assert not PAIRS[name][0](x, torch.randn_like(x)).isfinite().all()


def test_drawn_products_in_chunks(monkeypatch):
    monkeypatch.setattr("sidegrad._kernels.drawn._ON_CPU", 30)
    rows, table = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (7, 9))
    chosen = torch.randint(8, (7, 4))
    expected = (rows @ table.T).gather(1, chosen)
    torch.testing.assert_close(drawn_products(rows, table, chosen), expected)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(drawn_products, (rows, table, chosen))
