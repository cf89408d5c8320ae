"""Programs as users write them: `model.to(device)`, then `attach`, with no default device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.utils import _apply_to_tensors, _recursive_to

import sidegrad as sg
from sidegrad import objectives as o
from tests import standin
from tests.builtins import OBJECTIVES, RULES
from tests.devices.test_accelerator import SAMPLING, assert_near, no_stalls, step
from tests.standin.rules import LikeCudnn, Strict
from tests.steps import conv_block

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("accelerator")]
pytestmark += [pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")]
MORE = {
    "batch norm": lambda: o.CrossEntropy(head=sg.heads.Conv(2, 4), class_weights=[0.5, 2]),
    "lazy norm": lambda: o.SupCon(head=nn.Sequential(nn.LazyBatchNorm2d(), nn.Flatten())),
}


@pytest.fixture(autouse=True)
def _no_default_device(device):
    with torch.device("cpu"):
        yield


def pretend_to_capture(monkeypatch, device, answer=True):
    monkeypatch.setattr(
        torch.get_device_module(device), "is_current_stream_capturing", lambda: answer
    )


@pytest.mark.parametrize("case", [*OBJECTIVES, *MORE, *RULES])
@pytest.mark.parametrize("reach", ["layer", "upstream"])
def test_attaching_to_a_model_on_the_device(case, reach, device):
    model = nn.Sequential(conv_block()[:3], conv_block()[:3], nn.Linear(5, 6))
    x, labels, found = torch.randn(4, 3, 5, 5), torch.tensor([0, 0, 1, 1]), []
    for place in ("cpu", device):
        objective = (OBJECTIVES | MORE).get(case, o.SupCon)()
        rules = {"1.0": RULES[case]()} if case in RULES else None
        net = sg.attach(
            copy.deepcopy(model).to(place), {"0.0": objective}, reach=reach, feedback=rules
        )
        inputs = x.to(place), labels.to(place)
        net.initialize(inputs[0], local_target=inputs[1])
        found.append(step(net, "injected", *inputs))
    assert {tensor.device for tensor in (*net.parameters(), *net.buffers())} == {device}
    if case not in SAMPLING:
        assert_near(found[1], found[0], 5e-3)
        with no_stalls(device):
            step(net, "injected", *inputs)


def test_a_scaler_that_has_not_started_cannot_be_captured(device, monkeypatch):
    net, x = sg.attach(nn.Linear(2, 2).to(device), lambda y, _: y.sum()), torch.ones(2).to(device)
    scaler = torch.amp.GradScaler(device.type)
    pretend_to_capture(monkeypatch, device)
    with pytest.raises(RuntimeError, match=r"the model itself.*every replay.*one step before"):
        net(x, local_scale=scaler)
    scaler.scale(x)
    net(x, local_scale=scaler)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_default_head_on_many_tokens(rank, device):
    model, y = getattr(nn, f"Conv{rank}d")(2, 2, 1), torch.arange(2)
    x, found = torch.randn(2, 2, *[3] * (rank - 1), 6144), []
    for place in ("cpu", device):
        net = sg.attach(copy.deepcopy(model).to(place), o.CrossEntropy(2))
        step(net, "injected", x.to(place), y.to(place))
        with Strict() if place == device else torch.enable_grad():
            found.append(step(net, "injected", x.to(place), y.to(place)))
    assert_near(found[1], found[0], 2e-3)


def test_pixels_in_channels_last_are_added_up_in_parallel(device):
    logits, labels = torch.randn(2, 32, 32, 5).movedim(-1, 1), torch.randint(5, (2, 32, 32))
    with Strict():
        loss = o.DenseCrossEntropy(head=nn.Identity())(logits.to(device), labels.to(device))
    torch.testing.assert_close(loss.cpu(), F.cross_entropy(logits, labels))


def test_what_mps_lacks(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda t: not t.is_cpu))
    objective = o.CrossEntropy(head=nn.Flatten(), class_weights=[0.1, 2.0]).to(device)
    x, y = torch.zeros(2, 2).to(device), torch.arange(2).to(device)
    assert objective.class_weights.dtype == torch.float32
    with Strict():
        assert objective(x, y, mask=y).item() == pytest.approx(0.6931, 1e-3)
        with pytest.raises(ValueError, match="zeros and ones"):
            objective(x, y, mask=2 * y)


@pytest.mark.parametrize("how", ["initialize", "eval"])
def test_an_isolated_rnn(how, device):
    model, x = nn.RNN(3, 3, 2, dropout=0.5).to(device), torch.ones(4, 2, 3).to(device)
    net = sg.attach(model, lambda y, _: y.sum(), pick=0, reach="isolated", may_skip=True)
    with LikeCudnn():
        if how == "initialize":
            net.initialize(x)
        else:
            torch.testing.assert_close(net.eval()(x)[0], model(x)[0])
    assert (model.training, model.dropout) == (how == "initialize", 0.5)


def test_graphed_callables(device, monkeypatch):
    model, x = nn.Linear(2, 2).to(device), torch.ones(1, 2).to(device)
    net, plain = sg.attach(model, lambda y, _: y.sum()), copy.deepcopy(model)
    if device.type != standin.NAME:
        torch.cuda.make_graphed_callables(net, (x,))
    else:  # what that does
        for is_captured in (False, False, False, True):
            pretend_to_capture(monkeypatch, device, is_captured)
            torch.autograd.grad(net(x).sum(), [*net.parameters()])
        pretend_to_capture(monkeypatch, device, False)
        net.forward = lambda x: 2 * model(x)
    net(x).sum().backward()
    (2 * plain(x)).sum().backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)
    torch.optim.SGD(net.parameters(), 0.1).step()


def test_ddp_and_fsdp_move_and_cast_views(device):
    arguments = (sg.Views(torch.ones(2), torch.ones(3)),)
    ((moved,),) = _recursive_to(arguments, device, False)
    (cast,) = _apply_to_tensors(torch.Tensor.bfloat16, arguments)
    assert (type(moved), type(cast), type(copy.deepcopy(cast))) == (sg.Views,) * 3
    assert [view.device for view in moved.views] == [device] * 2
    assert [view.dtype for view in cast.views] == [torch.bfloat16] * 2


def test_a_replica_of_data_parallel_around_a_model_in_place_names_the_fix(device):
    if torch.get_device_module(device).device_count() < 2:
        pytest.skip("needs two devices")
    first, second = (torch.device(device.type, index) for index in (0, 1))
    model = nn.Sequential(nn.Linear(2, 2)).to(first)
    sg.attach(model, {"0": lambda y, _: y.sum()}, inplace=True)
    with pytest.raises(RuntimeError, match="Use DistributedDataParallel"):
        model._replicate_for_data_parallel()(torch.ones(2, 2).to(second))
