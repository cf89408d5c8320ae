import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sidegrad.functional import feature_map_contrast_loss, supcon_loss
from tests import oracles
from tests.steps import with_gradient

ROWS, LABELS = [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]], [0, 0, 1]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture
def small_tiles(monkeypatch):
    for kernel in ("strips", "tiled"):
        monkeypatch.setattr(f"sidegrad._kernels.{kernel}.scores_at_once", lambda _: 40)


def assert_same(function, oracle, data, tolerance=1e-10):
    found, expected = with_gradient(function, data), with_gradient(oracle, data.double())
    for a, b in zip(found, expected, strict=True):
        assert (a - b).abs().max() <= tolerance * b.abs().max().clamp(min=1)


@pytest.mark.parametrize("scale", [1, 100, 1e-30, 1e30])
def test_known_value_at_any_scale(scale):
    assert supcon_loss(torch.tensor(ROWS) * scale, LABELS, 1).item() == pytest.approx(0.31326, 1e-4)


@pytest.mark.parametrize("labels", [[0, 1, 2], [0], [], [-100, -100], [5, -100]])
@pytest.mark.parametrize("temperature", [0.1, 1e-3])
def test_no_positives_give_zero(labels, temperature):
    rows = torch.randn(len(labels), 4)
    loss, gradient = with_gradient(lambda z: supcon_loss(z, labels, temperature), rows)
    assert loss == 0
    assert not gradient.any()


def test_one_class_is_not_zero():
    assert supcon_loss(torch.ones(3, 2), [7, 7, 7]).item() == pytest.approx(math.log(2), 1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("temperature", [0.1, 0.01])
def test_zero_row(dtype, temperature):
    rows, labels = torch.randn(4, 3).to(dtype), [0, 0, 1, 1]
    rows[1] = 0
    loss, gradient = with_gradient(lambda z: supcon_loss(z, labels, temperature), rows)
    assert loss.item() == pytest.approx(oracles.contrast(rows, labels, temperature).item(), 1e-5)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    assert gradient.isfinite().all()
    assert gradient.any(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("temperature", [1, 1e-3])
def test_ignored_row_counts_for_nothing_even_if_nan(temperature):
    rows = torch.tensor([*ROWS, [math.nan, 1]])
    loss, gradient = with_gradient(lambda z: supcon_loss(z, [*LABELS, -100], temperature), rows)
    expected = with_gradient(lambda z: supcon_loss(z, LABELS, temperature), rows[:3])
    torch.testing.assert_close((loss, gradient[:3]), expected)
    assert not gradient[3].any()


@pytest.mark.parametrize("temperature", [1, 1e-3])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_non_finite_rows_are_not_hidden(temperature, bad):
    assert supcon_loss(torch.tensor([*ROWS[:2], [bad, 1]]), LABELS, temperature).isnan()


INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32, torch.uint64]
LABEL_FORMS = {
    **{str(t): lambda t=t: torch.tensor(LABELS).to(t) for t in [*INTEGERS, torch.bool]},
    "column": lambda: torch.tensor(LABELS)[:, None],
    "strided": lambda: torch.tensor([0, 9, 0, 9, 1, 9])[::2],
    "on the host": lambda: torch.tensor(LABELS, device="cpu"),
    "tuple": lambda: tuple(LABELS),
    "list of tensors": lambda: list(torch.tensor(LABELS)),
    "array": lambda: np.array(LABELS, np.uint16),
    "reversed array": lambda: np.array([1, 0, 0])[::-1],
    "read-only big-endian array": lambda: np.frombuffer(np.array(LABELS, ">i4").tobytes(), ">i4"),
    "huge and negative": lambda: [-(2**62), -(2**62), 2**62],
    "156 is not -100": lambda: torch.tensor([156, 156, 1], dtype=torch.uint8),
}


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_labels_in_any_form(form):
    loss = supcon_loss(torch.tensor(ROWS), LABEL_FORMS[form](), 1)
    assert loss.item() == pytest.approx(0.31326, 1e-4)


@pytest.mark.usefixtures("small_tiles")
@given(
    labels=st.lists(st.sampled_from([-100, -1, 0, 1, 2, 99]), min_size=1, max_size=24),
    features=st.integers(2, 5),
    temperature=st.sampled_from([3, 0.1, 0.02, 0.015, 1e-3]),
    seed=st.integers(0, 99),
)
def test_supcon_against_the_oracle(labels, features, temperature, seed):
    torch.manual_seed(seed)
    assert_same(
        lambda z: supcon_loss(z, labels, temperature),
        lambda z: oracles.contrast(z, labels, temperature),
        torch.randn(features, len(labels), dtype=torch.float64).T,
    )


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("in_denominator", [False, True])
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    positions=st.sampled_from([(3,), (2, 2), (2, 1, 2)]),
    classes=st.none() | st.lists(st.sampled_from([-100, -1, 0, 2**62]), min_size=4, max_size=4),
    temperature=st.sampled_from([0.5, 1e-3]),
    mean=st.booleans(),
)
def test_feature_maps_against_the_oracle(
    inside, in_denominator, shape, positions, classes, temperature, mean
):
    samples, channels = shape
    classes = classes and classes[:samples]
    keys = [(classes[n], c) if classes else (n,) for n in range(samples) for c in range(channels)]
    labels = [-100 if key[0] == -100 else keys.index(key) for key in keys]
    form = {"inside": inside, "in_denominator": in_denominator, "mean": mean}
    assert_same(
        lambda maps: feature_map_contrast_loss(
            maps,
            temperature,
            labels=classes,
            reduction="mean" if mean else "sum",
            positives_inside_log=inside,
            positives_in_denominator=in_denominator,
        ),
        lambda maps: oracles.contrast(maps.reshape(len(keys), -1), labels, temperature, **form),
        torch.randn(*shape, *positions, dtype=torch.float64),
    )


@pytest.mark.parametrize("temperature", [1e3, 1, 0.05, 0.02, 0.019, 0.01, 1e-3, 1e-8, 1e-30])
@pytest.mark.parametrize("data", ["random", "tight pairs", "opposite"])
def test_float32_equals_float64_at_any_temperature(temperature, data):
    rows, labels = torch.randn(12, 5), [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    if data == "tight pairs":
        rows[1::2] = rows[::2] + 1e-2 * rows[1::2]
    elif data == "opposite":
        rows, labels = torch.stack([rows[0], -rows[0] + 0.1 * rows[1]]), [0, 0]
    assert_same(
        lambda z: supcon_loss(z, labels, temperature),
        lambda z: oracles.contrast(z, labels, temperature),
        rows,
        tolerance=2e-5,
    )


@pytest.mark.parametrize("temperature", [1e-50, 1e-300])
def test_temperatures_beyond_float32(temperature):
    loss, gradient = with_gradient(
        lambda z: supcon_loss(z, LABELS, temperature), torch.tensor(ROWS)
    )
    assert loss == 0
    assert not gradient.any()


def test_several_real_tiles_in_channels_last():
    maps = torch.randn(9, 130, 2, 2).to(memory_format=torch.channels_last)
    labels = torch.arange(9).repeat_interleave(130)
    found = with_gradient(feature_map_contrast_loss, maps)
    expected = with_gradient(
        lambda m: oracles.contrast(m.reshape(-1, 4), labels, 0.1), maps.double()
    )
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() <= 1e-5 * b.norm()


def test_autocast_does_not_lower_the_precision(device):
    rows, labels = torch.randn(8, 4), [0, 1] * 4
    with torch.autocast(device.type, torch.bfloat16):
        found = with_gradient(lambda z: supcon_loss(z, labels), rows)
    torch.testing.assert_close(found, with_gradient(lambda z: supcon_loss(z, labels), rows))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("options", [{}, {"positives_inside_log": True}, {"labels": [0, 0, -100]}])
def test_second_derivatives(options):
    maps = torch.randn(3, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda m: feature_map_contrast_loss(m, **options), maps)


def test_torch_func():
    rows, labels = torch.randn(2, 5, 3, dtype=torch.float64), torch.tensor([0, 0, 1, 1, 2])
    found = torch.vmap(torch.func.hessian(lambda z: supcon_loss(z, labels)))(rows)
    for z, hessian in zip(rows, found, strict=True):
        expected = torch.autograd.functional.hessian(lambda z: oracles.contrast(z, labels, 0.1), z)
        torch.testing.assert_close(hessian, expected)


def test_compiles_whole():
    maps = torch.randn(4, 3, 5, dtype=torch.float64)
    compiled = torch.compile(feature_map_contrast_loss, fullgraph=True, backend="aot_eager")
    labels = torch.arange(4).repeat_interleave(3)
    assert_same(compiled, lambda m: oracles.contrast(m.flatten(0, 1), labels, 0.1), maps)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("mean", [True, False])
def test_sampled_anchors_meet_every_row(mean, device):
    def seeded():
        return torch.Generator(device).manual_seed(3)

    anchors = torch.randperm(20, generator=seeded())[:5].tolist()
    labels, form = torch.arange(5).repeat_interleave(4), {"mean": mean, "anchors": anchors}
    options = {"sampled_anchors": 5, "reduction": "mean" if mean else "sum"}
    assert_same(
        lambda m: feature_map_contrast_loss(m, generator=seeded(), **options),
        lambda m: oracles.contrast(m.flatten(0, 1), labels, 0.1, **form) * (1 if mean else 20 / 5),
        torch.randn(5, 4, 3, dtype=torch.float64),
    )


def test_sampling_more_anchors_than_there_are_is_exact():
    rows = torch.tensor(ROWS)
    assert supcon_loss(rows, LABELS, sampled_anchors=9) == supcon_loss(rows, LABELS)


class Largest(TorchDispatchMode):
    """Notes the largest tensor that any operator returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("options", [{}, {"temperature": 1e-3}, {"positives_inside_log": True}])
def test_no_square_matrix(options):
    maps = torch.empty(100, 128, 4, 4, device="meta", requires_grad=True)
    with Largest() as largest:
        feature_map_contrast_loss(maps, **options).backward()
    assert 0 < largest.elements < 12_800**2 / 8


def test_limit_refuses_before_any_work():
    maps = torch.zeros(1).expand(100_000, 1000, 4, 4)
    with Largest() as largest, pytest.raises(ValueError, match=r"sampled_anchors=.*max_anchors"):
        feature_map_contrast_loss(maps)
    assert largest.elements == 0


def test_both_ways_past_the_limit():
    rows, labels = torch.randn(8, 2), [0, 1] * 4
    with pytest.raises(ValueError, match=r"max_anchors=4 anchors, found 8.*sampled_anchors=2 "):
        supcon_loss(rows, labels, max_anchors=4)
    assert supcon_loss(rows, labels, max_anchors=4, sampled_anchors=2) > 0
    assert supcon_loss(rows, labels, max_anchors=8) == supcon_loss(rows, labels)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *[({"temperature": t}, ValueError, "temperature") for t in (0, -1, math.nan, math.inf)],
        ({"temperature": torch.tensor(0.1)}, TypeError, "float"),
        ({"labels": None}, ValueError, "found None"),
        ({"labels": [0, 1]}, ValueError, r"Expected 3 .* found shape \(2,\)"),
        ({"labels": np.eye(3, dtype=int)}, ValueError, "one class index"),
        ({"labels": [0.5, 0.5, 1]}, TypeError, r"labels\.long\(\)"),
        ({"labels": ["a", "a", "b"]}, TypeError, "list of integers"),
        ({"labels": {"y": LABELS}}, TypeError, "found a dict"),
        ({"embeddings": torch.ones(3, 2, 2)}, ValueError, r"\(rows, features\)"),
        ({"embeddings": torch.ones(3, 2).long()}, TypeError, "floating-point"),
        ({"sampled_anchors": 0}, ValueError, "sampled_anchors must be a positive integer"),
        ({"max_anchors": 1.5}, ValueError, "max_anchors must be a positive integer"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        supcon_loss(**{"embeddings": torch.tensor(ROWS), "labels": LABELS} | change)
