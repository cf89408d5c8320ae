"""What a training loop can get wrong is refused before it does harm."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.objectives import _rounding
from tests.steps import Wired, half_square, loss_of, one, toy, toy_grads

pytestmark = pytest.mark.device


def test_a_share_needs_both_losses_in_one_backward():
    net = sg.attach(toy(), {"1": half_square}, weight=sg.Share(1))
    output, local_loss = net(one(), return_local_loss=True)
    output.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r'layer "1" has a Share.*one backward'):
        local_loss.backward()


@pytest.mark.parametrize(
    ("objective", "samples"),
    [
        (lambda: o.Hint(head=nn.Identity()), 6),
        (lambda: o.Hint("cosine", nn.Identity()), 6),
        (o.SoftTargets, 6),
        (o.AttentionTransfer, 6),
        (o.Relational, 6),
        (o.Relational, 2),
    ],
)
def test_a_share_does_not_magnify_rounding(objective, samples):
    model, x = nn.Linear(4, 9), torch.randn(samples, 4)
    target = model(x).detach() * (1 + 1e-7 * torch.randn(samples, 9))
    target = target if samples > 2 else torch.randn(2, 9)
    net = sg.attach(model, objective(), weight=sg.Share(0.2))
    net(x, local_target=target).sum().backward()
    assert torch.equal(model.bias.grad, torch.full((9,), float(samples)))


@pytest.mark.parametrize(
    ("found", "goal", "is_rounding"),
    [
        (0, 0, True),
        (1e9, 1.000001e9, True),
        (1e-6, 1.000001e-6, True),
        (0, 1e-6, False),
        (1e-6, 0, False),
        (1e-6, -1e-6, False),
        (1e-6, 1.0001e-6, False),
    ],
)
def test_a_share_judges_rounding_by_each_element(found, goal, is_rounding):
    x = torch.tensor([[0, 1e9, found]], requires_grad=True)
    hint = o.Hint(head=nn.Identity())
    net = sg.attach(nn.Identity(), hint, weight=sg.Share(1), reach="upstream")
    net(x, local_target=torch.tensor([[0, 1e9, goal]]), local_scale=1.0).sum().backward()
    assert torch.equal(x.grad, torch.ones(1, 3)) == is_rounding


def test_a_share_does_not_take_nan_for_rounding():
    model, x = nn.Conv1d(2, 3, 1), torch.randn(4, 2, 5)
    target = model(x).detach()
    target[0, 0, 0] = torch.nan
    assert not _rounding.is_rounding(model(x), target)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.AvgPool1d(1)])
def test_a_head_on_a_layer_with_no_parameters(layer, way):
    model, x = nn.Sequential(nn.Linear(2, 2), copy.deepcopy(layer)), torch.ones(2, 2)
    net = sg.attach(model, {"1": o.CrossEntropy(2)})
    with pytest.raises(RuntimeError, match=r'layer "1" has no parameter.*"upstream".*Probe'):
        loss_of(net, way, x, local_target=[0, 1])
    model.requires_grad_(False)  # a head on a frozen backbone
    loss_of(net, way, x, local_target=[0, 1]).backward()
    net = sg.attach(net.remove().requires_grad_(), {"1": o.Probe(2)})
    loss_of(net, way, x, local_target=[0, 1]).backward()
    assert net.objectives["1"].head.bias.grad.any()


def test_an_objective_that_reaches_only_what_is_frozen(way):
    model = toy()
    model[0].requires_grad_(False)
    with pytest.raises(RuntimeError, match='layer "0" trains nothing'):
        loss_of(sg.attach(model, {"0": half_square}, reach="upstream"), way, one())


def test_a_glob_selects_the_outermost():
    def stage():
        return nn.Sequential(Wired(None, conv1=nn.Linear(1, 1), conv2=nn.Linear(1, 1)))

    for key, names in (
        ("layer*", ["layer1", "layer2"]),
        ("layer*.conv2", ["layer1.0.conv2", "layer2.0.conv2"]),
    ):
        net = sg.attach(Wired(None, layer1=stage(), layer2=stage()), {key: half_square})
        assert list(net.objectives) == names


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("fc", nn.Linear(1, 1), "net.model.fc"),
        ("weight", 0, "net.weights"),
        ("wiring", 1, "net.model.wiring"),
    ],
)
def test_assignments_that_would_change_nothing(name, value, fix):
    net = sg.attach(Wired(None, fc=nn.Linear(1, 1)), {"fc": half_square})
    with pytest.raises(AttributeError, match=fix):
        setattr(net, name, value)
    net.note = value
    assert net.note is value


def test_another_method_of_the_model_in_training():
    class Model(nn.Sequential):
        def forward_features(self, x):
            return self[0](x)

    net = sg.attach(Model(*toy()), {"0": half_square})
    with pytest.raises(
        RuntimeError, match=r'no objective on layer "0".*net\.model\.forward_features'
    ):
        net.forward_features(one())
    with torch.no_grad():
        assert net.forward_features(one()) == 2
    assert net.eval().forward_features(one()) == 2


def test_unsized_heads_are_grouped_as_once_sized():
    own = nn.Sequential(nn.LazyConv2d(2, 1), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2))
    terms = (
        o.SupCon(),
        o.CrossEntropy(head=sg.heads.Conv(2)),
        o.PredSim(2),
        o.CrossEntropy(head=own),
    )
    net = sg.attach(nn.Conv2d(1, 2, 1), o.WeightedSum(*((1, term) for term in terms)))
    before = [(p.ndim >= 2, p.dim() >= 2) for p in net.parameters()]
    net.initialize(torch.randn(2, 1, 4, 4), local_target=[0, 1])
    assert before == [(p.ndim >= 2, p.dim() >= 2) for p in net.parameters()]


def test_an_average_of_a_net_whose_heads_had_no_size():
    net = sg.attach(nn.Linear(2, 2), o.WeightedSum((1, o.CrossEntropy(2)), (1, o.DRTP(2))))
    update = torch.optim.swa_utils.get_ema_avg_fn(0.5)
    average = torch.optim.swa_utils.AveragedModel(net, avg_fn=update, use_buffers=True)
    net(torch.ones(2, 2), local_target=[0, 1])
    for _ in range(2):
        average.update_parameters(net)
    torch.testing.assert_close(average.module.state_dict(), net.state_dict())


def stepping(model):
    return sg.attach(model, {"0": half_square}, reach=sg.Isolated(optimizer=torch.optim.SGD))


def test_blocks_step_when_the_model_is_in_train_mode():
    net = stepping(model := toy().eval())
    model.train()
    net(one())
    stepped = model[0].weight.item()
    net.train().model.eval()
    net(one())
    assert model[0].weight.item() == stepped < 2


def test_blocks_survive_a_batch_with_a_nan():
    net = stepping(toy())
    net(torch.nan * one())
    assert net.model[0].weight == 2
    assert net.losses["0"].isnan()


@pytest.mark.parametrize("returned", [False, True])
def test_a_checkpoint_around_the_wrapper_keeps_the_draw(returned):
    net = sg.attach(nn.Conv2d(1, 4, 1), o.FeatureMapContrast(sampled_anchors=3))
    twin, x = copy.deepcopy(net), torch.randn(4, 1, 3, 3)

    def loss(net):
        output, local = net(x, return_local_loss=True) if returned else (net(x), 0)
        return F.softplus(output.mean() + local)

    for _ in range(2):
        (checkpoint(loss, net, use_reentrant=False) + loss(twin)).backward()
    torch.testing.assert_close(net.model.weight.grad, twin.model.weight.grad)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_a_wrong_inverse_is_found_in_the_first_call():
    wrong = Wired(lambda _, x: 2 * x)
    wrong.inverse = lambda y: y / 2.01
    with pytest.raises(RuntimeError, match="Correct the inverse"):
        sg.Reversible(wrong)(torch.randn(2, 2))


def test_a_new_forward_is_followed(way):
    net = sg.attach(model := toy(), {"1": half_square})
    old = model[1].forward
    for forward, grads in (
        (lambda x: 2 * old(x), (6, 52)),
        (lambda x: x @ model[1].weight, (3, 14)),
    ):
        model[1].forward = forward
        net.zero_grad()
        loss_of(net, way, one()).backward()
        assert toy_grads(model) == grads
    assert net.remove()[1].forward is forward
