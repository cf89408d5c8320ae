"""Mixed precision, compilation, DDP and threads."""

import copy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import (
    Probe,
    Wired,
    assert_matches_oracle,
    conv_block,
    half_square,
    loss_of,
    one,
    toy,
    toy_grads,
    wavy,
)


def small_net():
    block = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh())
    return nn.Sequential(nn.Conv2d(3, 3, 3), block, nn.ConvTranspose2d(3, 2, 2), nn.Linear(4, 2))


@pytest.mark.parametrize("name", ["0", "1", "2", "3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_equals_the_same_step_by_hand(name, dtype, way, device):
    model, x, seen = small_net(), torch.randn(4, 3, 5, 5), []
    twin, index = copy.deepcopy(model), int(name)

    def objective(output, _):
        seen.append((output.dtype, torch.is_autocast_enabled(device.type)))
        return wavy(output) * output.numel()

    scaling = {"local_scale": 1.0} if way == "injected" else {}
    with torch.autocast(device.type, dtype):
        net = sg.attach(model, {name: objective})
        assert net(x, local_scale=1.0).dtype == dtype
        loss = loss_of(net, way, x, **scaling)
        by_hand = twin(x).sum() + objective(twin[index](twin[:index](x).detach()).float(), None)
    (loss + by_hand).backward()
    assert (torch.float32, False) in seen
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        assert (p.grad - q.grad).norm() <= 4 * torch.finfo(dtype).eps * q.grad.norm()


@pytest.mark.parametrize("name", ["1", ""])
def test_float16_autocast_needs_a_scale(name, device):
    def inside(self, x):
        with torch.autocast(device.type, torch.float16):
            return self.f(x)

    with torch.autocast(device.type, torch.float16):
        with pytest.raises(RuntimeError, match=r"float16 autocast.*local_scale=scaler"):
            sg.attach(toy(), {name: half_square})(one())
        with pytest.raises(RuntimeError, match="local_scale=scaler"):
            sg.functional.linear(one(), one(), objective=half_square)
    with pytest.raises(RuntimeError, match="local_scale=scaler"):
        sg.attach(Wired(inside, f=toy()), {f"f.{name}".rstrip("."): half_square})(one())


@pytest.mark.parametrize("name", ["1", "2"])
@pytest.mark.parametrize("half_heads", [False, True])
def test_models_held_in_half_precision(name, half_heads, way):
    net = sg.attach(small_net().bfloat16(), {name: sg.objectives.SupCon(1.0)})
    net = net.bfloat16() if half_heads else net
    x, labels = torch.randn(4, 3, 5, 5).bfloat16(), [0, 0, 1, 1]
    loss_of(net, way, x, task=lambda y: 0 * y.sum(), local_target=labels).backward()
    exact = copy.deepcopy(net).double()
    exact.zero_grad()
    exact(x.double(), local_target=labels, return_local_loss=True)[1].backward()
    for p, q in zip(net.parameters(), exact.parameters(), strict=True):
        assert (
            not p.grad.any() if q.grad is None else (p.grad - q.grad).norm() < 0.1 * q.grad.norm()
        )


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return {"backend": "aot_eager"}


@pytest.mark.usefixtures("float64")
def test_compiled(compiler, way, reach):
    objectives, x = {"0": wavy, "1": Probe(27), "2": Probe(32)}, torch.randn(4, 3, 5, 5)

    def wrap(net):
        return torch.compile(net, **compiler)

    assert_matches_oracle(small_net(), objectives, x, way, reach=reach, wrap=wrap)


@pytest.mark.usefixtures("float64")
def test_returned_loss_compiles_whole_on_conv_and_linear(compiler, reach):
    x, labels = torch.randn(4, 3, 5, 5), torch.tensor([0, 1, 0, 1])
    objectives = {"0": sg.objectives.SupCon(), "2": sg.objectives.FeatureMapContrast(), "3": wavy}

    def wrap(net):
        net(x, local_target=labels)  # sizes the head
        return torch.compile(net, fullgraph=True, **compiler)

    options = {"reach": reach, "wrap": wrap, "target": labels}
    assert_matches_oracle(small_net(), objectives, x, "returned", **options)


def test_injection_under_fullgraph_names_the_other_way(compiler):
    net = torch.compile(sg.attach(toy(), {"1": half_square}), fullgraph=True, **compiler)
    with pytest.raises(RuntimeError, match="return_local_loss=True"):
        net(one())


@pytest.mark.parametrize("compiled", ["inside", "outside"])
@pytest.mark.parametrize("name", ["f.0.0", "f.0"])
def test_checkpoint_and_compile_together(compiler, way, compiled, name):
    inner = Wired(lambda self, x: getattr(self, "0")(x).sin(), **{"0": conv_block()[:2]})
    model = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=False), f=inner).double()

    def wrap(net):
        (net.model.f if compiled == "inside" else net).compile(**compiler)
        return net

    assert_matches_oracle(model, {name: wavy}, torch.randn(4, 3, 5, 5).double(), way, wrap=wrap)


def test_threads_keep_their_own_targets(way):
    barrier = threading.Barrier(2, timeout=30)

    def wiring(self, x):
        barrier.wait()  # both calls are open before either reaches the layer
        return self.f(x)

    net = sg.attach(Wired(wiring, f=toy()), {"f.1": lambda y, target: (y * target).sum()})
    x = one()

    def step(target):
        loss = loss_of(net, way, x, local_target=target)
        return torch.autograd.grad(loss, net.model.f[1].weight)[0].item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(step, [10, 100])) == [22, 202]


def ddp_rank(rank, store):
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    x = (rank + 1) * one()
    for way in ("injected", "returned"):
        for block in (False, True):
            model = toy()
            model[1] = nn.Sequential(model[1]) if block else model[1]
            head = Wired(lambda self, y, _: self.k * half_square(y, _), k=nn.Parameter(one()))
            net = DistributedDataParallel(sg.attach(model, {"1": head}))
            for _ in range(2):
                net.zero_grad()
                loss_of(net, way, x).backward()
                assert toy_grads(net) == (4.5, 33, 45)
    with pytest.raises(TypeError, match="Attach to the bare model"):
        sg.attach(DistributedDataParallel(toy()), {"module.1": half_square})
    model = nn.Sequential(toy())
    net = sg.attach(model, {"0": half_square})
    fully_shard(model[0][1], mesh=init_device_mesh(x.device.type, (2,)))
    with pytest.raises(RuntimeError, match='layer "0" contains the FSDP unit "1"'):
        net(x)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_ddp_on_two_ranks(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(ddp_rank, (tmp_path / "store",), nprocs=2)
