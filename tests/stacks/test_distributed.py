"""On two ranks: gathered negatives, what is refused, and the backward toolkit."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sidegrad as sg
from sidegrad._torch import private
from sidegrad.objectives import FeatureMapContrast, Hebbian, NTXent, PixelContrast, SupCon
from tests import oracles
from tests.runs.losses import LABELS, LOSSES
from tests.stacks import ranks
from tests.stacks.routes import WAYS, assert_close
from tests.steps import Wired, half_square, loss_of, one, toy, toy_grads


def toy_case(way):
    head = Wired(lambda self, y, _: self.k * half_square(y, _), k=nn.Parameter(one()))
    net = DistributedDataParallel(sg.attach(toy(), {"1": head}))
    loss_of(net, way, (dist.get_rank() + 1) * one()).backward()
    assert toy_grads(net) == (4.5, 33, 45)


def gathering(kind, sizes, gather, reach, way, dtype=torch.float64):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Tanh(), nn.Conv1d(3, 3, 1)).double()
    twin, rank = copy.deepcopy(model), dist.get_rank()
    x, y = torch.randn(sum(sizes), 2, 4).double(), torch.randint(3, (sum(sizes),))
    objective = {
        "SupCon": SupCon(head=nn.Flatten(), gather=gather),
        "NTXent": NTXent(head=nn.Flatten(), gather=gather),
        "maps": FeatureMapContrast(channel_dim=1, gather=gather),
        "class maps": FeatureMapContrast(channel_dim=1, positives="class", gather=gather),
    }[kind]
    net = sg.attach(model.to(dtype), {"2": objective}, reach=reach)
    shared = DistributedDataParallel(net)
    own = x.to(dtype).split(sizes)[rank], y.split(sizes)[rank]
    loss_of(shared, way, own[0], task=lambda out: 0 * out.sum(), local_target=own[1]).backward()

    hidden = twin[:2](x)
    maps = twin[2](hidden.detach() if reach == "layer" else hidden)
    views = [100 * r + i for r, size in enumerate(sizes) for i in [*range(size // 2)] * 2]
    rows, labels = {
        "SupCon": (maps.flatten(1), y),
        "NTXent": (maps.flatten(1), views),
        "maps": (maps.flatten(0, 1), torch.arange(len(x)).repeat_interleave(3)),
        "class maps": (maps.flatten(0, 1), (3 * y[:, None] + torch.arange(3)).flatten()),
    }[kind]
    loss = oracles.contrast(rows, labels, 0.1)
    (loss + 0 * hidden.sum()).backward()
    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)), tolerance)
    assert_close(net.losses.values(), [loss.detach()], tolerance)


def gathering_views(kind, gather, reach):
    """Each rank has four samples, in two views."""
    torch.manual_seed(0)
    layer, views = nn.Linear(3, 3).double(), torch.randn(2, 8, 3).double()
    labels, own = torch.tensor(LABELS * 2), slice(4 * dist.get_rank(), 4 * dist.get_rank() + 4)
    outputs = list(layer(views))
    loss = (
        oracles.contrast(torch.cat(outputs), labels.repeat(2), 0.1)
        if kind is SupCon
        else LOSSES[kind](outputs)
    )
    expected = torch.autograd.grad(loss, layer.weight)
    shared = DistributedDataParallel(
        sg.attach(layer, kind(head=nn.Flatten(), gather=gather), reach=reach)
    )
    (0 * shared(sg.Views(*views[:, own]), local_target=labels[own])[0].sum()).backward()
    assert_close([layer.weight.grad], expected, 1e-10)


def gathering_pixels():
    torch.manual_seed(0)
    layer, x, labels = (
        nn.Conv1d(2, 3, 1).double(),
        torch.randn(4, 2, 3).double(),
        torch.randint(2, (4, 3)),
    )
    loss = oracles.contrast(layer(x).mT.flatten(0, 1), labels.flatten(), 0.1)
    expected, own = torch.autograd.grad(loss, layer.weight), dist.get_rank()
    shared = DistributedDataParallel(sg.attach(layer, PixelContrast(head=nn.Identity(), gather=2)))
    (0 * shared(x.chunk(2)[own], local_target=labels.chunk(2)[own]).sum()).backward()
    assert_close([layer.weight.grad], expected, 1e-10)


def an_extra_backward_on_one_rank_does_not_hang():
    net = sg.attach(nn.Linear(2, 2), SupCon(head=nn.Flatten(), gather=True))
    loss = net(torch.randn(4, 2), local_target=[0, 0, 1, 1]).sum()
    grads = [
        torch.autograd.grad(loss, net.model.weight, retain_graph=True)
        for _ in range(1 + dist.get_rank())
    ]
    assert torch.equal(*grads[0], *grads[-1])


def accumulation(shards):
    net = sg.attach(toy(), {"1": half_square})
    mesh = init_device_mesh(one().device.type, (2,))
    shared = fully_shard(net, mesh=mesh) if shards else DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), 1.0)

    def train(scale):
        optimizer.zero_grad()
        with nullcontext() if shards else shared.no_sync():
            (shared(one(), local_scale=scale) / 2).backward()
        (shared(one(), local_scale=scale) / 2).backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match=r'layer "1".*several backward passes'):
        train(None)
    train(1 / 2)
    weight = net.model[1].weight
    assert (weight.full_tensor() if shards else weight) == 3 - 14


def a_hebbian_rule_leaves_ddp_no_gradient_to_wait_for():
    net = sg.attach(
        nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {"0": Hebbian()}, reach="isolated"
    )
    shared = DistributedDataParallel(net)
    for _ in range(2):
        shared(torch.ones(2, 2)).sum().backward()
    assert not net.model[0].bias.grad.any()


def a_batch_beyond_the_stated_size():
    with pytest.raises(ValueError, match="at most gather=2 samples on a rank, found 4"):
        SupCon(head=nn.Flatten(), gather=2)(torch.randn(4, 2), [0, 0, 1, 1])


def parts_with_no_size():
    for options in ({"objectives": {"1": SupCon()}}, {"feedback": {"1": sg.feedback.Direct()}}):
        net = sg.attach(toy(), **options)
        with pytest.raises(
            RuntimeError, match=r'layer "1" is not initialized yet.*once before you wrap'
        ):
            DistributedDataParallel(net)
        net(torch.ones(2, 1), local_target=[0, 0])
        DistributedDataParallel(net)


def ddp_shows_that_it_runs_and_ignores_what_the_model_asks():
    model = Wired(lambda self, x: (self.f(x), private.running_ddp()), f=toy())
    model.register_buffer("own", torch.tensor(dist.get_rank()))
    model._ddp_params_and_buffers_to_ignore = ["own"]
    shared = DistributedDataParallel(sg.attach(model))
    assert shared(one())[1] is shared
    assert private.running_ddp() is None
    assert model.own == dist.get_rank()


def a_warm_up_at_weight_zero(reach, way, **options):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Linear(2, 1)).double()
    net = sg.attach(model, {"2": sg.objectives.CrossEntropy(2)}, weight=0, reach=reach)
    x, labels = torch.randn(4, 2).double(), [0, 1, 0, 1]
    net(x, local_target=labels)
    with pytest.raises(RuntimeError, match=r"net\.initialize"):
        DistributedDataParallel(net)
    net.initialize(x, local_target=labels)
    shared = DistributedDataParallel(net, **options)
    twin = copy.deepcopy(net)
    for weight in (0, 0, 1, 0, 1):
        for each in (shared, twin):
            net.weights["2"] = twin.weights["2"] = weight
            each.zero_grad()
            loss_of(each, way, x, local_target=labels).backward()
        assert len(net.losses) == weight
        assert weight or twin.objectives["2"].head.weight.grad is None
        for ours, own in zip(net.parameters(), twin.parameters(), strict=True):
            mean = torch.zeros_like(own) if own.grad is None else own.grad / 2
            dist.all_reduce(mean)
            torch.testing.assert_close(0 * mean if ours.grad is None else ours.grad, mean)


def ranks_skip_different_layers(reach, way, **options):
    def wiring(self, x, skipped):
        for i, layer in enumerate(self.layers):
            x = x if i == skipped else layer(x).tanh()
        return self.last(x)

    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    model, x = (
        Wired(wiring, layers=layers, last=nn.Linear(2, 1)).double(),
        torch.randn(4, 2).double(),
    )
    net = sg.attach(model, {"layers.?": sg.objectives.CrossEntropy(2)}, reach=reach, may_skip=True)
    net.initialize(x, None, local_target=[0, 1, 0, 1])
    shared, twin = DistributedDataParallel(net, **options), copy.deepcopy(net)
    for step in range(3):
        loss_of(shared, way, x, step + dist.get_rank(), local_target=[0, 1, 0, 1]).backward()
        for rank in range(2):
            loss_of(twin, way, x, step + rank, local_target=[0, 1, 0, 1]).backward()
    assert_close([2 * p.grad for p in net.parameters()], [p.grad for p in twin.parameters()])


def wrapping_in_the_wrong_order():
    with pytest.raises(TypeError, match="Attach first, and then wrap"):
        sg.attach(DistributedDataParallel(toy()), {"module.1": half_square})
    model = nn.Sequential(toy())
    net = sg.attach(model, {"0": half_square})
    fully_shard(model[0][1], mesh=init_device_mesh(one().device.type, (2,)))
    with pytest.raises(RuntimeError, match='layer "0" contains the FSDP unit "1"'):
        net(one())
    with pytest.raises(RuntimeError, match="Audit before you shard"):
        sg.audit(net, one())


def matrices_agree_whatever_the_seeds():
    torch.manual_seed(dist.get_rank())
    rules = [sg.feedback.Random(), sg.feedback.KolenPollack(), sg.feedback.Direct()]
    rules += [sg.feedback.SignSymmetric(variant) for variant in ("frSF", "brSF")]
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in rules))
    net = sg.attach(model, feedback={str(i): rule for i, rule in enumerate(rules)})
    x = torch.ones(2, 3, requires_grad=True)
    net(x)
    shared = DistributedDataParallel(net)
    for _ in range(2):
        shared(x).sum().backward()
    for tensor in (x.grad, *net.feedback.state_dict().values()):
        both = [torch.empty_like(tensor) for _ in range(2)]
        dist.all_gather(both, tensor)
        assert torch.equal(*both)


def reversible(**options):
    torch.manual_seed(0)
    blocks = [sg.Coupling(nn.Linear(2, 2), nn.BatchNorm1d(2)).double() for _ in range(3)]
    twin, x = nn.Sequential(*copy.deepcopy(blocks)), torch.randn(2, 5, 4).double()
    shared = DistributedDataParallel(sg.Reversible(*blocks), **options)
    for _ in range(2):
        shared(x[dist.get_rank()]).sin().sum().backward()
        sum(twin(part).sin().sum() / 2 for part in x).backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (shared, twin)))


class Grow(sg.TreeFunction):
    @staticmethod
    def forward(ctx, params, key, x):
        ctx.key, ctx.x = key, x
        return params.setdefault(key, one()) * x

    @staticmethod
    def backward(ctx, grad):
        return {ctx.key: grad * ctx.x}, None, None


def growing():
    params = nn.ParameterDict({"a": one()})
    model = Wired(lambda self, key, x: Grow.apply(self.params, key, x), params=params)
    x, shared = (dist.get_rank() + 1) * one(), DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="wrap the model anew"):
        shared("b", x)
    shared = DistributedDataParallel(model, find_unused_parameters=True)
    shared("b", x).backward()
    assert toy_grads(model) == (None, 1.5)


def gathering_other_shapes_is_refused():
    maps = torch.randn(2, 2, 3 + dist.get_rank(), 3)
    for gather in (True, 4):
        with pytest.raises(ValueError, match="one shape for a sample on all ranks"):
            sg.objectives.FeatureMapContrast(gather=gather)(maps)


def a_head_of_the_model_under_fsdp(units, way):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    net = sg.attach(model, {"0": sg.objectives.CrossEntropy(head=model[2])})
    with pytest.raises(RuntimeError, match=r'head of layer "0" is a part of the model.*FSDP'):  # noqa: PT012
        for module in (*(model[i] for i in units), net):
            fully_shard(module, mesh=init_device_mesh(torch.get_default_device().type, (2,)))
        loss_of(net, way, torch.randn(2, 4), local_target=[0, 1]).backward()


REFUSALS = [gathering_other_shapes_is_refused]
REFUSALS += [
    partial(a_head_of_the_model_under_fsdp, *c)
    for c in [((0, 1), "injected"), ((0, 2), "returned")]
]


def jobs():
    yield from (partial(toy_case, way) for way in WAYS)
    for way in WAYS:
        for kind in ("SupCon", "NTXent", "maps", "class maps"):
            for sizes, gather in (([4, 4], True), ([6, 2], True), ([2, 6], 7)):
                for reach in ("layer", "upstream", "isolated"):
                    yield partial(gathering, kind, sizes, gather, reach, way)
                yield partial(gathering, kind, sizes, gather, "layer", way, torch.float32)  # fused
        for reach in ("layer", "upstream", "isolated"):
            for option in ("gradient_as_bucket_view", "static_graph", "find_unused_parameters"):
                yield partial(a_warm_up_at_weight_zero, reach, way, **{option: True})
            for unused in (False, True):
                yield partial(
                    ranks_skip_different_layers, reach, way, find_unused_parameters=unused
                )
    yield from (an_extra_backward_on_one_rank_does_not_hang, a_batch_beyond_the_stated_size)
    yield from (partial(accumulation, False), partial(accumulation, True))
    for kind in LOSSES:
        for gather, reach in ((True, "layer"), (4, "isolated")):
            yield partial(gathering_views, kind, gather, reach)
    yield gathering_pixels
    yield a_hebbian_rule_leaves_ddp_no_gradient_to_wait_for
    yield from (parts_with_no_size, wrapping_in_the_wrong_order, matrices_agree_whatever_the_seeds)
    yield ddp_shows_that_it_runs_and_ignores_what_the_model_asks
    yield from (reversible, partial(reversible, find_unused_parameters=True))
    yield from (partial(reversible, static_graph=True), growing)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_on_two_ranks(device, subtests):
    for name, error in ranks.outcomes(
        {repr(job): job for job in (*jobs(), *REFUSALS)}, device
    ).items():
        with subtests.test(name):
            ranks.reraise(error)
