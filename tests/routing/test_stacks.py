"""Mixed precision and compilation, beyond the matrix in `tests/stacks`."""

import copy

import pytest
import torch
from torch import nn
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
@pytest.mark.parametrize(("way", "reach"), [("injected", "layer"), ("returned", "upstream")])
@pytest.mark.compiles
def test_compiled(compiler, way, reach):
    objectives, x = {"0": wavy, "1": Probe(27), "2": Probe(32)}, torch.randn(4, 3, 5, 5)

    def wrap(net):
        return torch.compile(net, **compiler)

    assert_matches_oracle(small_net(), objectives, x, way, reach=reach, wrap=wrap)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("way", "reach"), [("injected", "layer"), ("returned", "upstream")])
@pytest.mark.compiles
def test_conv_and_linear_compile_whole(compiler, way, reach):
    x, labels = torch.randn(4, 3, 5, 5), torch.tensor([0, 1, 0, 1])
    objectives = {"0": sg.objectives.SupCon(), "2": sg.objectives.FeatureMapContrast(), "3": wavy}

    def wrap(net):
        net(x, local_target=labels)  # sizes the head
        return torch.compile(net, fullgraph=True, **compiler)

    options = {"reach": reach, "wrap": wrap, "target": labels}
    assert_matches_oracle(small_net(), objectives, x, way, **options)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("scale", ["number", "tensor", "scaler"])
@pytest.mark.compiles
def test_injection_under_fullgraph_happens_once_through_any_outputs(compiler, used, scale, device):
    model = Wired(lambda self, x: [(y := self.f(x)) * 0, y * 0], f=toy())
    net = sg.attach(model, {"f.1": half_square})
    scaler = torch.amp.GradScaler(device.type, init_scale=4)
    scale = {"number": 4, "tensor": torch.tensor(4.0), "scaler": scaler}[scale]

    def loss(x):
        outputs = net(x, local_scale=scale)
        return sum(outputs[i] for i in used)

    torch.compile(loss, fullgraph=True, **compiler)(one()).backward()
    assert toy_grads(net) == (0, 48)
    assert net.losses == {"f.1": 18}


@pytest.mark.parametrize("compiled", ["inside", "outside"])
@pytest.mark.parametrize("name", ["f.0.0", "f.0"])
@pytest.mark.compiles
def test_checkpoint_and_compile_together(compiler, way, compiled, name):
    inner = Wired(lambda self, x: getattr(self, "0")(x).sin(), **{"0": conv_block()[:2]})
    model = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=False), f=inner).double()

    def wrap(net):
        (net.model.f if compiled == "inside" else net).compile(**compiler)
        return net

    assert_matches_oracle(model, {name: wavy}, torch.randn(4, 3, 5, 5).double(), way, wrap=wrap)
