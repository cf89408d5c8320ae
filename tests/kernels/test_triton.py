"""What only the Triton kernels have. They run in the interpreter unless there is a GPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import sidegrad as sg
from sidegrad._kernels import choice, gpu, logits
from sidegrad._kernels.form import Form
from sidegrad.functional import contrast_kernel
from tests.kernels.formula import assert_right


@pytest.fixture(autouse=True)
def _can_launch(device):
    if not gpu.can_launch(torch.empty(0, device=device)):
        pytest.skip("needs triton")


@pytest.fixture
def launch():
    from sidegrad._kernels.triton import launch

    return launch


@pytest.fixture
def trials(launch, monkeypatch):
    """The tuner's trials, of which the third for each kernel is the fastest."""
    import triton

    tried = []

    def measure(call, quantiles):
        tried.append(call())
        return [float(len(tried) % 3)] * 3

    monkeypatch.setattr(triton, "autotune", partial(triton.autotune, do_bench=measure))
    monkeypatch.setattr(launch, "_fastest", {})
    monkeypatch.setattr(launch, "_tunes", lambda rows: len(rows) > 128)
    return tried


@pytest.mark.exhaustive
def test_tuning_leaves_no_trace_and_serves_a_range_of_rows(launch, trials, monkeypatch):
    monkeypatch.setattr(launch, "scores_to_keep", lambda _: 0)
    for count in (140, 260):  # padded, both lie between 256 and 511
        assert_right("triton", torch.randn(count, 130), torch.randint(9, (count,)), sampled=20)
        assert len(trials) == 9


@pytest.mark.exhaustive
def test_a_winner_that_is_wrong_is_dropped(launch, trials, monkeypatch):
    contrast = launch._contrast

    def spoilt(*inputs):
        totals, gradient = contrast(*inputs)
        is_tuned = any(config.kwargs["ROWS"] > 64 for config in launch._fastest.values())
        return totals, 2 * gradient if is_tuned else gradient

    monkeypatch.setattr(launch, "_contrast", spoilt)
    with pytest.warns(RuntimeWarning, match="tuned Triton kernel failed its check"):
        assert_right("triton", torch.randn(140, 8), torch.randint(9, (140,)))
    assert {config.kwargs["ROWS"] for config in launch._fastest.values()} == {64}


@pytest.mark.exhaustive
def test_the_tuner_may_run_out_of_memory(launch, trials, monkeypatch):
    import triton

    def measure(call, quantiles):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(triton, "autotune", partial(triton.autotune, do_bench=measure))
    assert_right("triton", torch.randn(140, 8), torch.randint(9, (140,)))
    assert {config.kwargs["ROWS"] for config in launch._fastest.values()} == {64}


def test_a_capture_runs_neither_the_check_nor_the_tuner(launch, monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda = True

    rows, many = torch.randn(6, 4), torch.empty(4096, 1).as_subclass(OnCuda)
    monkeypatch.setattr(gpu, "verdicts", {})
    with monkeypatch.context() as capture:
        for module in (gpu, launch):
            capture.setattr(module, "is_capturing", lambda _: True)
        assert not launch._tunes(many)
        assert not gpu.trusted(rows, Form(6, 0.1))
        assert_right("triton", rows, [0, 1] * 3)
        assert gpu.verdicts == {}
    assert launch._tunes(many)
    assert gpu.trusted(rows, Form(6, 0.1))
    monkeypatch.setattr(gpu, "is_capturing", lambda _: True)
    assert gpu.trusted(rows, Form(6, 0.1))


@pytest.mark.parametrize(
    ("shape", "least"), [((12_800, 16), 4 * 132), ((256, 2048**2), 2)], ids=["founding", "wide"]
)
def test_grids_have_one_axis_and_fill_the_chip(launch, shape, least, monkeypatch):
    grids = {}

    def record(kernel, grid):
        return lambda **sizes: grids.update({kernel.__name__: grid(sizes)})

    monkeypatch.setattr(type(launch.passes.add_sums), "__getitem__", record)
    rows, form = torch.empty(shape, device="meta"), Form(shape[0], 0.1)
    launch.contrast(rows, rows[:, 0].long(), form, form.build(rows), True)
    assert all(0 < programs < 2**31 for (programs,) in grids.values())
    assert min(grids["add_sums"][0], grids["add_push"][0]) >= least


@pytest.mark.parametrize("sampled", [None, 50])
def test_labels_of_any_value_and_frequency_are_summed(sampled, monkeypatch):
    monkeypatch.setattr("sidegrad._kernels.form.LEAN_FROM", 0)
    values = torch.tensor([-(2**62), -100, -1, 2**32, 2**33, *range(40)])
    labels = values.repeat_interleave(torch.tensor([70, 40, 3, 32, 1, *[2] * 40]))
    assert_right("triton", torch.randn(226, 5), labels[torch.randperm(226)], sampled=sampled)


def test_a_gpu_gets_triton(device):
    if not gpu.is_quick(torch.empty(0)):
        pytest.skip("needs CUDA, with compute capability 8")
    assert contrast_kernel(torch.ones(4, 16)) == contrast_kernel(torch.ones(4, 1024)) == "triton"


@pytest.mark.parametrize("fault", [lambda *_: {}[0], lambda rows, *_: (rows[0, :2], rows)])
def test_a_kernel_that_fails_its_check_warns_once_and_falls_back(fault, monkeypatch):
    monkeypatch.setattr(gpu, "contrast_triton", fault)
    monkeypatch.setattr(gpu, "verdicts", {})
    objective = sg.objectives.SupCon(head=torch.nn.Flatten(), kernel="triton")
    rows = torch.randn(4, 3)
    with pytest.warns(RuntimeWarning, match=r"failed its check.*uses plain torch"):
        objective(rows, [0, 0, 1, 1])
    assert objective.last_kernel == "tiled"
    assert_right("triton", rows, [0, 0, 1, 1])


@pytest.mark.parametrize(("capability", "kernel"), [((7, 5), "tiled"), ((8, 0), "triton")])
def test_an_old_gpu_gets_plain_torch_at_once(capability, kernel, monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda, is_cpu = True, False

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choice.choose(torch.ones(4, 16).as_subclass(OnCuda), Form(4, 0.1), None) == kernel


def test_a_check_that_runs_out_of_memory_is_tried_again(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gpu, "verdicts", {})
    with monkeypatch.context() as crowded:
        crowded.setattr(gpu, "contrast_triton", full)
        assert not gpu.trusted(torch.randn(6, 4), Form(6, 0.1))
    assert gpu.trusted(torch.randn(6, 4), Form(6, 0.1))


@pytest.fixture
def fused(monkeypatch):
    """Chunks of four rows go through the fused pass. Returns the list of their sizes."""
    chunks, errors = [], gpu.logit_errors_triton

    def counted(chunk, *rest):
        chunks.append(len(chunk))
        return errors(chunk, *rest)

    monkeypatch.setattr(gpu, "_is_plain_cuda", lambda _: True)
    monkeypatch.setattr(gpu, "logit_errors_triton", counted)
    monkeypatch.setattr(logits, "_LOGITS_AT_ONCE", 0)
    monkeypatch.setattr(logits, "_rows_at_once", lambda *_: 4)
    return chunks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("soft", [False, True])
def test_fused_logits(fused, soft, dtype):
    classes, labels = 4100, torch.tensor([0, 4099, -100, 7, 4096, 1])
    inputs = [
        t.to(dtype) for t in (torch.randn(6, 8), torch.randn(classes, 8), torch.randn(classes))
    ]
    teacher, kept = 3 * torch.randn(6, classes), labels != -100
    teacher[0, :4097], teacher[2] = -torch.inf, torch.nan
    exact = [t.double().requires_grad_() for t in inputs]
    scores = F.linear(*exact)[kept]
    if soft:
        softened = (teacher[kept].double() / 2).softmax(1)
        right = F.kl_div((scores / 2).log_softmax(1), softened, reduction="batchmean")
    else:
        right = F.cross_entropy(scores, labels[kept])
    inputs = [t.requires_grad_() for t in inputs]
    loss = logits.mean_logit_loss(*inputs, labels, *((teacher, 2.0) if soft else ()))
    assert fused[-2:] == [4, 2]
    found, expected = (
        (loss, *torch.autograd.grad(loss, inputs)),
        (right, *torch.autograd.grad(right, exact)),
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= max(1e-5, 16 * torch.finfo(dtype).eps) * theirs.norm()


def test_fused_logits_that_equal_the_teachers_give_exactly_nothing(fused):
    rows = torch.randn(5, 33, requires_grad=True)
    teacher = rows.detach().clone()
    loss = logits.mean_logit_loss(rows, None, None, torch.zeros(5).long(), teacher, 3.0)
    assert fused[-2:] == [4, 1]
    assert loss == 0
    assert not torch.autograd.grad(loss, rows)[0].any()


def test_fused_logits_refuse_a_label_out_of_range(fused, device):
    if device.type != "cpu":
        pytest.skip("a device's assertion ends the process")
    with pytest.raises((IndexError, RuntimeError), match=r"out of"):
        logits.mean_logit_loss(torch.randn(2, 3), None, None, torch.tensor([0, 3]))


def test_a_gpus_chunks_have_rows_enough_for_its_products():
    assert logits._rows_at_once(152_000, torch.bfloat16, soft=False) == 1664
    assert logits._rows_at_once(152_000, torch.float32, soft=True) == 768
