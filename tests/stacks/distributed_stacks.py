"""The rows of the matrix that run on each of two ranks."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.stacks import ranks
from tests.stacks.routes import (
    assert_close,
    assert_same_gradients,
    batch,
    build,
    loss_of,
    own_loss_of,
)


def backward_on_all_ranks(oracle, step):
    for rank in range(2):
        (oracle(*batch(2 * step + rank)) / 2).backward()


def own_batch(step):
    return batch(2 * step + dist.get_rank())


def train(net, oracle, way, optimizer, steps=range(3)):
    plain = torch.optim.SGD(oracle.parameters(), 0.1)
    for step in steps:
        optimizer.zero_grad(), plain.zero_grad()
        loss_of(net, way, *own_batch(step)).backward()
        backward_on_all_ranks(oracle, step)
        trained = [p.grad for p in net.parameters() if p.shape != (7,)]
        assert_close(trained, [p.grad for p in oracle.parameters()])
        optimizer.step(), plain.step()


def ddp(route, way, **options):
    net, oracle = build(route)
    if options.get("find_unused_parameters"):
        net.model.unused = nn.Parameter(torch.ones(7).double())
    if dist.get_rank() == 1:  # DDP must make the heads and the matrices equal too
        for tensor in (*net.parameters(), *net.feedback.buffers()):
            tensor.data.add_(1)
    shared = DistributedDataParallel(net, **options)
    train(shared, oracle, way, torch.optim.SGD(net.parameters(), 0.1))


def no_sync(route, way):
    net, oracle = build(route)
    shared = DistributedDataParallel(net)
    with shared.no_sync():
        loss_of(shared, way, *own_batch(0)).backward()
    loss_of(shared, way, *own_batch(1)).backward()
    for step in range(2):
        backward_on_all_ranks(oracle, step)
    assert_same_gradients(net, oracle)


def around_the_model(route, way):
    net, oracle = build(route, inplace=True)
    if dist.get_rank() == 1:
        for tensor in (*net.parameters(), *net.feedback.buffers()):
            tensor.data.add_(1)
    shared = DistributedDataParallel(net.model)
    loss = loss_of if route == "direct" else own_loss_of  # Direct needs the logits as the output
    for _ in range(2):
        shared.zero_grad(), oracle.zero_grad()
        with shared.no_sync():
            loss(shared, way, *own_batch(0)).backward()
        loss(shared, way, *own_batch(1)).backward()
        for step in range(2):
            backward_on_all_ranks(oracle, step)
        assert_same_gradients(net, oracle)


def fsdp_around_the_model(route, way):
    model = build(route, inplace=True)[0].model
    fully_shard(model, mesh=init_device_mesh(torch.get_default_device().type, (2,)))
    loss_of(model, way, *own_batch(0))


class SharedNorm(nn.BatchNorm2d):
    """Like SyncBatchNorm, which needs a GPU, it communicates in forward and in backward."""

    def forward(self, x):
        mean = _Mean.apply(x.mean((0, 2, 3), keepdim=True))
        variance = _Mean.apply((x - mean).square().mean((0, 2, 3), keepdim=True))
        normal = (x - mean) / (variance + self.eps).sqrt()
        return normal * self.weight[:, None, None] + self.bias[:, None, None]


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x / 2
        dist.all_reduce(x)
        return x

    backward = forward


def synchronised_norm(route, way):
    on_gpu = torch.get_default_device().type == "cuda"
    net, _ = build(route, norm=nn.SyncBatchNorm if on_gpu else SharedNorm)
    oracle = build(route)[1]
    oracle.ranks = 2  # a share is taken on each rank
    shared = DistributedDataParallel(net)
    loss_of(shared, way, *own_batch(0)).backward()
    oracle(*map(torch.cat, zip(batch(0), batch(1), strict=True))).backward()
    assert_same_gradients(net, oracle)


def sharded(route):
    net, oracle = build(route)
    mesh = init_device_mesh(torch.get_default_device().type, (2,))
    for unit in (net.model.conv, net.model.block, net):
        fully_shard(unit, mesh=mesh)
    return net, oracle, torch.optim.SGD(net.parameters(), 0.1)


def fsdp(route, way):
    net, oracle, optimizer = sharded(route)
    train(net, oracle, way, optimizer, range(2))
    folder = ranks.folder() / f"{route}-{way}"
    dcp.save(dict(enumerate(get_state_dict(net, optimizer))), checkpoint_id=folder)

    net, _, optimizer = sharded(route)
    state = dict(enumerate(get_state_dict(net, optimizer)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(net, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    train(net, oracle, way, optimizer, range(2, 3))


STACKS = {
    "DDP": ddp,
    "DDP, `no_sync`": no_sync,
    "DDP, `find_unused_parameters`": partial(ddp, find_unused_parameters=True),
    "DDP, `static_graph`": partial(ddp, static_graph=True),
    "DDP, synchronised BatchNorm": synchronised_norm,
    "FSDP2, with a distributed save and load": fsdp,
    "DDP around a model in place, `no_sync`": around_the_model,
    "FSDP2 around a model in place, with heads": fsdp_around_the_model,
}
