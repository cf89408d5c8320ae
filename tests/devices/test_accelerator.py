"""On the device of `--device`: the CPU's results, no stalls, and the same result every time."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests import oracles, standin
from tests.builtins import OBJECTIVES, RULES
from tests.steps import conv_block, loss_of, task

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("accelerator")]

REACHES = ["layer", "upstream", "isolated"]
ROUTES = [*((reach, "injected") for reach in REACHES), ("layer", "returned")]
SAMPLING = ["sampled", "patches", "generation"]
CASES = [*OBJECTIVES, *RULES]


def build(case, reach):
    """A net on the host, with a conv, a block and a linear layer selected, and its batch."""
    torch.manual_seed(0)
    with torch.device("cpu"):
        model = nn.Sequential(conv_block()[:3], conv_block()[:3], nn.Linear(5, 6))
        x, labels = torch.randn(4, 3, 5, 5), torch.tensor([0, 0, 1, 1])
        objective = OBJECTIVES.get(case, OBJECTIVES["supcon"])()
        rules = {"1.0": RULES[case](), "2": RULES[case]()} if case in RULES else None
        names = ["0.0"] if case == "direct" else ["0.0", "1", "2"]
        net = sg.attach(model, dict.fromkeys(names, objective), reach=reach, feedback=rules)
    return net, x, labels


def step(net, way, x, labels, dtype=None):
    net.zero_grad()
    scale = {"local_scale": torch.full((), 1.0, device=x.device)} if way == "injected" else {}
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        loss = loss_of(net, way, x, task=task, local_target=labels, **scale)
    loss.backward()
    return torch.cat([p.grad.flatten() for p in net.parameters()]), torch.stack(
        [*net.losses.values()]
    )


def assert_near(found, expected, tolerance):
    for ours, right in zip(found, expected, strict=True):
        assert (ours.cpu().double() - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("case", [case for case in CASES if case not in SAMPLING])
@pytest.mark.parametrize(("reach", "way"), ROUTES)
def test_the_device_gives_what_the_host_gives(case, reach, way, device):
    net, x, labels = build(case, reach)
    with torch.device("cpu"):
        expected = step(copy.deepcopy(net).double(), way, x.double(), labels)
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 2e-3)):
        moved = copy.deepcopy(net).to(device, dtype)
        assert_near(step(moved, way, x.to(device, dtype), labels.to(device)), expected, tolerance)


@pytest.mark.parametrize("case", SAMPLING)
@pytest.mark.parametrize("reach", REACHES)
def test_objectives_that_sample_agree_with_the_oracle_and_resume(case, reach, way, device):
    net, x, labels = build(case, reach)
    net, x, labels = net.to(device, torch.float64), x.to(device).double(), labels.to(device)
    first = step(net, way, x, labels)[1]
    resumed = build(case, reach)[0].to(device, torch.float64)
    resumed.load_state_dict(net.state_dict())
    objectives = dict(net.objectives)
    grads, losses = oracles.gradients(net.model, objectives, x, task, target=labels, reach=reach)
    found = step(net, way, x, labels)
    torch.testing.assert_close(net.losses, losses)
    torch.testing.assert_close(net.model[1][0].weight.grad, grads["1.0.weight"])
    torch.testing.assert_close(step(resumed, way, x, labels), found)
    assert not torch.equal(first, found[1])


def test_sampled_anchors_give_the_formula_for_some_sample(device):
    rows, labels = torch.randn(5, 3, dtype=torch.float64), torch.tensor([0, 0, 1, 1, 1])
    options = [oracles.contrast(rows, labels, 0.1, anchors=[i]) for i in range(5)]
    generator, seen = torch.Generator("cpu").manual_seed(0), set()
    for _ in range(40):
        loss = sg.functional.supcon_loss(rows, labels, sampled_anchors=1, generator=generator)
        (anchor,) = (i for i, option in enumerate(options) if torch.isclose(loss, option))
        seen.add(anchor)
    assert len(seen) == 5


@contextmanager
def no_stalls(device):
    """Fail if the host waits for the device, or copies to it."""
    if device.type == standin.NAME:
        before = standin.stalls()
        yield
        assert (standin.stalls() - before).tolist() == [0, 0], "stalls: syncs and uploads"
        return
    torch.cuda.set_sync_debug_mode("error")  # a blocking copy counts as a sync
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("reach", "way"), ROUTES)
def test_a_step_never_stalls(case, reach, way, device):
    net, x, labels = (part.to(device) for part in build(case, reach))
    for dtype in (None, torch.float16):
        step(net, way, x, labels, dtype)  # sizes the heads, and checks the Triton kernel
        with no_stalls(device):
            grads, _ = step(net, way, x, labels, dtype)
        assert grads.device == device


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("case", ["share", "teacher", "mask", "window", "optimizer"])
def test_no_option_stalls(case, way, device):
    model = nn.Sequential(conv_block()[:3], conv_block()[:3], nn.Linear(5, 2))
    x, labels, objective = torch.randn(4, 3, 5, 5), torch.arange(4) % 2, sg.objectives.SupCon()
    options = {
        "share": {"weight": sg.Share(0.3, conflict="project")},
        "teacher": {"target": sg.targets.Teacher(copy.deepcopy(model).eval())},
        "mask": {"mask": lambda labels: labels[:, None, None].expand(4, 5, 5)},
        "window": {"reach": sg.Isolated(2, "detach")},
        "optimizer": {"reach": sg.Isolated(optimizer=torch.optim.SGD)},
    }[case]
    net = sg.attach(
        model, {"[01]": sg.objectives.Hint() if case == "teacher" else objective}, **options
    )
    loss_of(net, way, x, local_target=labels).backward()
    with no_stalls(device):
        loss_of(net, way, x, local_target=labels).backward()
    assert len(net.losses) == 2


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize(
    "stall",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: torch.ones(2, device="cpu").to(x.device),
    ],
)
def test_stalls_are_caught(stall, device):
    x = torch.randn(3)
    with pytest.raises((AssertionError, RuntimeError), match="sync"), no_stalls(device):
        stall(x)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("cold", *SAMPLING)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.1), (torch.bfloat16, 0.5)])
def test_autocast(case, dtype, tolerance, way, device):
    net, x, labels = build(case, "layer")
    for relu in (net.model[0], net.model[1]):
        relu[2] = nn.SiLU()  # rounding would flip a ReLU's gates
    with torch.device("cpu"):
        expected = step(copy.deepcopy(net).double(), way, x.double(), labels)
    found = step(net.to(device), way, x.to(device), labels.to(device), dtype)
    assert_near(found, expected, tolerance)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("deterministic")
def test_deterministic_algorithms(case, way, device):
    def run(device):
        net, x, labels = (part.to(device) for part in build(case, "layer"))
        with torch.device(device):
            return step(net.double(), way, x.double(), labels)

    found = run(device)
    torch.testing.assert_close(run(device), found, rtol=0, atol=0)
    if case not in SAMPLING:
        assert_near(found, run("cpu"), 1e-9)


@pytest.mark.usefixtures("deterministic")
def test_torchs_own_pooling_is_not_deterministic_here():
    pool = partial(nn.functional.adaptive_avg_pool2d, output_size=3)
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        pool(torch.ones(1, 1, 5, 5, requires_grad=True)).sum().backward()
