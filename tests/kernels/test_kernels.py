"""Every kernel passes the same tests. Triton's runs in its interpreter unless there is a GPU."""

import math
import os
from functools import partial
from itertools import product

import pytest
import torch

import sidegrad as sg
from sidegrad._kernels import choice, gpu, native
from sidegrad.functional import contrast_kernel, feature_map_contrast_loss, supcon_loss
from tests.kernels.formula import assert_right, dense
from tests.steps import loss_of, with_gradient

hypothesis = pytest.importorskip("hypothesis")  # which `make cuda` does not install
given, settings, st = hypothesis.given, hypothesis.settings, hypothesis.strategies


@pytest.fixture(params=[*choice.KERNELS, "triton, lean"])
def kernel(request, device, monkeypatch):
    name, _, lean = request.param.partition(", ")
    if lean:
        monkeypatch.setattr("sidegrad._kernels.form.LEAN_FROM", 0)
    if name in native.INSTRUCTIONS and (name not in native.SUPPORTED or device.type != "cpu"):
        pytest.skip(f"{name} cannot run here")
    if name == "triton" and not gpu.can_launch(torch.empty(0)):
        pytest.skip("needs triton, and CUDA or TRITON_INTERPRET=1")
    return name


@settings(max_examples=30)
@given(
    count=st.sampled_from([1, 2, 3, 7, 63, 64, 65, 130, 201]),
    features=st.sampled_from([1, 2, 3, 15, 16, 17, 33, 64, 65, 131]),
    classes=st.sampled_from([1, 3, 100]),
    t=st.sampled_from([0.01, 0.02, 0.1, 5]),
    form=st.tuples(st.booleans(), st.booleans()),
    sampled=st.sampled_from([None, None, 1, 40, 70]),
    seed=st.integers(0, 9),
)
@pytest.mark.exhaustive
def test_any_form_and_size(kernel, device, count, features, classes, t, form, sampled, seed):
    if kernel == "triton" and device.type == "cpu":
        count, features = min(count, 65), features  # the interpreter is slow
    if kernel == "tiled":
        t, form = max(t, 0.02), (False, True)
    torch.manual_seed(seed)
    rows, labels = torch.randn(features, count).T, torch.randint(classes, (count,))
    labels[2::5], rows[3::7] = -100, 0
    assert_right(kernel, rows, labels, t, form=form, sampled=sampled)


@pytest.mark.parametrize("sampled", [None, 150])
@pytest.mark.parametrize(("count", "features"), [(4200, 4), (700, 260)])
@pytest.mark.exhaustive
def test_many_tiles(kernel, count, features, sampled, device):
    if kernel == "triton" and device.type == "cpu":
        count, features = 530 if features < 9 else 160, min(features, 130)  # a slow interpreter
    if kernel in native.INSTRUCTIONS:
        count = min(count, 1100)  # its tiles are small
    assert_right(kernel, torch.randn(count, features), torch.randint(50, (count,)), sampled=sampled)


@pytest.mark.parametrize("kernel", choice.KERNELS[:4], indirect=True)
@pytest.mark.parametrize(("t", "sampled"), [(0.1, None), (0.01, 70)])
@pytest.mark.exhaustive
def test_wide_rows_whose_scores_do_not_all_fit(kernel, t, sampled, monkeypatch):
    module = "triton.launch" if kernel == "triton" else "native"
    monkeypatch.setattr(f"sidegrad._kernels.{module}.scores_to_keep", lambda _: 5 * 64 * 64)
    assert_right(kernel, torch.randn(200, 130), torch.randint(9, (200,)), t, sampled=sampled)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.exhaustive
def test_extreme_lengths_and_scores(kernel, scale, sign):
    rows = torch.randn(1, 8) + 0.1 * torch.randn(4, 8)
    rows = torch.cat([rows[:1], sign * rows[1:]])
    assert_right(kernel, rows * scale, [0, 0, 1, 1], 0.02)
    for form in [] if kernel == "tiled" else product([False, True], repeat=2):
        assert_right(kernel, rows * scale, [0, 0, 1, 1], 0.01, 2e-5, form)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("features", [20, 140])
@pytest.mark.exhaustive
def test_half_precision_accumulates_in_float32(kernel, dtype, features):
    rows, labels = torch.randn(90, features).to(dtype), torch.randint(5, (90,))
    labels[0], rows[1] = -100, 0
    assert_right(kernel, rows, labels, tolerance=torch.finfo(dtype).eps)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_non_finite_rows_show_unless_ignored(kernel, bad):
    rows = torch.randn(5, 3)
    rows[4, 1] = bad
    loss, gradient = with_gradient(lambda z: supcon_loss(z, [0, 0, 1, 1, 1], kernel=kernel), rows)
    assert loss.isnan()
    assert gradient.isnan().any()
    assert supcon_loss(rows, [0, 0, 1, 1, -100], kernel=kernel).isfinite()


def test_a_sum_over_channels_last_maps(kernel):
    maps = torch.randn(5, 14, 2, 3).to(memory_format=torch.channels_last)
    found = with_gradient(
        lambda m: feature_map_contrast_loss(m, reduction="sum", kernel=kernel), maps
    )
    labels = torch.arange(5).repeat_interleave(14)
    right = with_gradient(lambda m: 70 * dense(m.reshape(70, 6), labels, 0.1), maps)
    torch.testing.assert_close(found, right, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use", ["compile", "grad", "vmap", "create_graph"])
def test_under_compile_and_transforms(kernel, use):
    rows, labels = torch.randn(2, 9, 4), torch.arange(9) % 3

    def results(loss):
        if use == "compile":
            torch.compiler.reset()
            return with_gradient(torch.compile(loss, fullgraph=True, backend="aot_eager"), rows[0])
        if use == "create_graph":
            return torch.autograd.functional.hvp(loss, *rows)
        return torch.func.grad(loss)(rows[0]) if use == "grad" else torch.vmap(loss)(rows)

    found = results(lambda z: supcon_loss(z, labels, kernel=kernel))
    right = results(lambda z: supcon_loss(z.double(), labels, kernel="strips").float())
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)


def test_an_objective_says_which_kernel_ran(kernel, way):
    net = sg.attach(torch.nn.Linear(3, 3), sg.objectives.SupCon(kernel=kernel))
    assert net.objectives[""].last_kernel is None
    loss_of(net, way, torch.randn(4, 3), local_target=[0, 0, 1, 1]).backward()
    assert net.objectives[""].last_kernel == kernel


@pytest.mark.parametrize("name", native.SUPPORTED)
@pytest.mark.parametrize(
    ("shape", "sampled"), [((4500, 7), None), ((4500, 7), 900), ((600, 300), None)]
)
def test_native_results_repeat_exactly_with_any_number_of_threads(name, shape, sampled):
    with torch.device("cpu"):
        rows, labels = torch.randn(shape), torch.randint(9, shape[:1])
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 2, 5):
            torch.set_num_threads(threads)
            options = {"sampled_anchors": sampled, "generator": torch.Generator().manual_seed(0)}
            loss = partial(supcon_loss, labels=labels, kernel=name, **options)
            results.append(with_gradient(loss, rows))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


def test_the_choice(monkeypatch):
    rows = torch.ones(4, 2, device="cpu")
    monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "1")  # no reason to choose the interpreter
    for supported in (("avx512", "avx2", "portable"), ("avx2", "portable"), ("portable",), ()):
        monkeypatch.setattr(native, "SUPPORTED", supported)
        assert contrast_kernel(rows) == contrast_kernel(rows.half()) == (*supported, "tiled")[0]
        assert contrast_kernel(rows.double()) == contrast_kernel(rows.to("meta")) == "tiled"
        assert contrast_kernel(rows, 0.01) == (*supported, "strips")[0]
        assert contrast_kernel(rows, 0.009) == "strips"


@pytest.mark.parametrize(
    ("name", "dtype", "t", "message"),
    [
        ("fast", torch.float32, 0.1, 'kernel must be "avx512" or'),
        ("tiled", torch.float32, 0.001, "temperature >= 0.02. Pass kernel=None"),
        ("portable", torch.float32, 0.001, "needs temperature >= 0.01"),
        ("portable", torch.float64, 0.1, "the input is float64"),
    ],
)
def test_forcing_a_kernel_that_cannot_serve(name, dtype, t, message):
    with pytest.raises(ValueError, match=message):
        supcon_loss(torch.ones(2, 2, dtype=dtype), [0, 0], t, kernel=name)
