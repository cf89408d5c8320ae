"""A loss is the one that was meant, or the error names the real fix."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.targets import Argument, Teacher
from tests.compiling import Counting
from tests.steps import Wired, half_square, one, toy

pytestmark = pytest.mark.device


def local_loss(net, *args, **kwargs):
    return net(*args, return_local_loss=True, **kwargs)[1]


@pytest.mark.parametrize("how", ["layer", "isolated", "compiled"])
def test_a_classifier_that_has_grown(how):
    old, new, x = nn.Sequential(nn.Linear(3, 5)), nn.Sequential(nn.Linear(3, 8)), torch.randn(4, 3)
    new[0].weight.data[:5], new[0].bias.data[:5] = old[0].weight.data, old[0].bias.data
    options = {"target": Teacher(old), "reach": how.replace("compiled", "layer")}
    net = sg.attach(new, {"0": o.SoftTargets()}, **options)
    for _ in range(2):
        with pytest.raises(ValueError, match=r'layer "0".*pick=.*head='):
            (torch.compile(net, backend=Counting()) if how == "compiled" else net)(x)
    net = sg.attach(net.remove(), {"0": o.SoftTargets()}, pick=lambda y: y[:, :5], **options)
    assert local_loss(net, x).abs() < 1e-6


def test_a_forgotten_class_token():
    def tokens(self, x):
        patches = self.embed(x).flatten(2).mT
        return self.norm(torch.cat([patches.new_ones(len(x), 1, 2), patches], 1))

    teacher = Wired(tokens, embed=nn.Conv2d(1, 2, 14, 14), norm=nn.LayerNorm(2))
    model, x = nn.Conv2d(1, 2, 32, 32, 16), torch.randn(2, 1, 98, 126)
    net = sg.attach(model, o.Hint(), target=Teacher(teacher))
    with pytest.raises(ValueError, match=r"target_prefix_tokens=1.*target_grid"):
        net(x)
    hint = o.Hint(target_prefix_tokens=1, target_grid=(7, 9))
    assert local_loss(sg.attach(net.remove(), hint, target=Teacher(teacher)), x) > 0


def test_a_view_loss_inside_a_module_of_one_s_own():
    objective = Wired(lambda self, y, target: self.inner(y), inner=o.NTXent(head=nn.Flatten()))
    model, views = nn.Linear(3, 3), torch.randn(2, 4, 3)
    with pytest.raises(RuntimeError, match=r"joins_runs = True.*views=2"):
        (net := sg.attach(model, objective))(sg.Views(*views))
    objective.joins_runs = True
    found = local_loss(sg.attach(net.remove(), objective), sg.Views(*views))
    torch.testing.assert_close(found, objective.inner(model(views.flatten(0, 1))))


def test_a_cut_model_reads_its_layer_before_the_hooks():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(4, 3)
    model[0].register_forward_hook(lambda _, __, y: F.normalize(y))
    net = sg.attach(model, {"0": o.CrossEntropy(2)})
    expected = net.predict(x)["0"]
    torch.testing.assert_close(net.cut_at("0")(x), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_another_model_as_the_teacher(compiled):
    teacher, model = Teacher(nn.Linear(1, 1)), nn.Linear(1, 1)
    net = sg.attach(model, o.Hint(), target=teacher)
    call = torch.compile(net, backend=Counting()) if compiled else net
    assert local_loss(call, one()) > 0
    teacher.model = copy.deepcopy(model)
    assert local_loss(call, one()) == 0


def test_a_copy_converts_its_own_teacher():
    teacher = nn.Linear(1, 1)
    net, before = sg.attach(nn.Linear(1, 1), o.Hint(), target=Teacher(teacher)), teacher.weight + 0
    expected, shared = local_loss(net, one()), copy.deepcopy(net).float()
    half = copy.deepcopy(net).half()
    assert torch.equal(teacher.weight, before)
    torch.testing.assert_close(local_loss(half, one().half()), expected, atol=1e-2, rtol=0)
    teacher.bias.data += 1
    assert local_loss(shared, one()) == local_loss(net, one()) != expected


def test_each_term_of_a_sum_predicts_and_is_logged():
    terms = o.CrossEntropy(2), o.Decorrelation(), o.Probe(3)
    net = sg.attach(nn.Sequential(nn.Linear(2, 2)), {"0": o.WeightedSum(*((1, t) for t in terms))})
    net(torch.eye(2), local_target=[0, 1]).sum().backward()
    shapes = {key: value.shape[1] for key, value in net.predict(torch.eye(2)).items()}
    assert shapes == {"0": 2, "0/0": 2, "0/2": 3, None: 2}
    metrics = net.metrics()
    torch.testing.assert_close(sum(metrics[f"loss/0/{i}"] for i in range(3)), metrics["loss/0"])


@pytest.mark.parametrize(
    "build",
    [
        lambda: o.CrossEntropy(3),
        lambda: o.CrossEntropy(head=sg.heads.Conv(3, (5,))),
        lambda: o.CrossEntropy(head=sg.heads.DGL(3)),
        lambda: o.SupCon(head=sg.heads.Pyramid(3, (5,))),
        o.Hint,
    ],
)
def test_a_stored_head_that_was_shortened(build):
    saved, x = sg.attach(nn.Conv2d(1, 4, 1), build()), torch.randn(2, 1, 8, 8)
    saved.initialize(x, local_target=x.repeat(1, 4, 1, 1) if build is o.Hint else [0, 1])
    state = saved.state_dict()
    damaged = [
        state | {key: value.narrow(axis, 0, value.shape[axis] - 1)}
        for key, value in state.items()
        for axis in range(value.ndim)
        if key.startswith("objectives") and value.shape[axis] > 1
    ]
    if any("running_mean" in key for key in state):
        damaged.append({key: value for key, value in state.items() if "norm_kinds" not in key})
    net = sg.attach(nn.Conv2d(1, 4, 1), build())
    before = copy.deepcopy(net.state_dict())
    for each in damaged:
        with pytest.raises(RuntimeError, match=r"objectives\./"):
            net.load_state_dict(each)
        torch.testing.assert_close(net.state_dict(), before)
    net.load_state_dict(state)


def test_too_many_pixels_are_refused_before_a_head_of_one_s_own_runs():
    devices, maps = [], torch.ones(1, 1, 8, 8)
    head = nn.Conv2d(1, 2, 1)
    head.register_forward_pre_hook(lambda _, x: devices.append(x[0].device.type))
    with pytest.raises(ValueError, match="max_anchors"):
        o.PixelContrast(head=head, max_anchors=16)(maps, maps.long())
    assert devices == ["meta"]
    assert o.PixelContrast(head=nn.Conv2d(1, 2, 2, 2), max_anchors=16)(maps, maps.long()) > 0


def test_errors_name_the_real_fix():
    def only_input(output, target, layer_input):
        return layer_input.sum()

    with pytest.raises(RuntimeError, match=r"layer_input is detached.*the layer before"):
        sg.attach(toy(), {"1": only_input})(one()).backward()
    with pytest.raises(ValueError, match=r"10 frames.*stride of 4.*labels\[:, ::4\]"):
        o.DenseCrossEntropy(2, channel_dim=-1)(torch.ones(1, 10, 3), torch.ones(1, 40).long())
    net = sg.attach(toy(), {"1": half_square}, weight=sg.Share(1))
    with pytest.raises(RuntimeError, match="View 1 has no task loss"):
        net(sg.Views(one(), one()))[0].backward()
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=r"net\.model\.load_state_dict"):
            net.load_state_dict(toy().state_dict(), strict)
    with pytest.raises(TypeError, match=r"sg\.Views\(\*views\)"):
        sg.Views([one(), one()])
    net.model[1] = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match=r'layer "1" has been replaced'):
        net(one())


def test_the_advice_for_a_mask_after_a_stride_works():
    model = Wired(lambda self, x, valid: self.f(x), f=nn.Conv1d(1, 2, 2, 2))
    x, valid = torch.randn(1, 1, 8), torch.arange(8)[None] < 4
    net = sg.attach(model, {"f": o.Hint()}, mask=Argument("valid"))
    with pytest.raises(ValueError, match=r"pick=lambda mask: mask\[:, ::2\]"):
        local_loss(net, x, valid=valid, local_target=torch.zeros(1, 2, 4))
    mask = Argument("valid", pick=lambda mask: mask[:, ::2][:, :4])
    net = sg.attach(net.remove(), {"f": o.Hint()}, mask=mask)
    found = local_loss(net, x, valid=valid, local_target=torch.zeros(1, 2, 4))
    torch.testing.assert_close(found, model.f(x)[..., :2].square().mean())


def test_the_advice_for_the_blocks_parameters_under_train_only_works():
    net = sg.attach(toy(), {"?": half_square}, reach="isolated")
    net.train_only("0")
    net(one())
    with pytest.raises(RuntimeError, match=r"net\.initialize"):
        net.block_parameters()
    net.initialize(one())
    assert list(net.block_parameters()) == ["0", "1", None]
