import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests import oracles
from tests.steps import Probe, Wired, conv_block, grads_of, loss_of, task, wavy

pytestmark = pytest.mark.usefixtures("float64")


def coupling():
    return sg.Coupling(conv_block(2, 2), conv_block(2, 2))


def in_place():
    parts = (nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(2, 2, 1)) for _ in range(2))
    return sg.Coupling(*parts)


def one_module_twice():
    return sg.Coupling(*[conv_block(2, 2)] * 2)


class Affine(nn.Module):
    """A user's own block. It works in place, and its inverse calls its parts in another order."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = conv_block(2, 2), spectral_norm(nn.Conv2d(2, 2, 1))
        self.noise = nn.Dropout(0.5)

    def forward(self, x):
        a, b = x.mul_(2).chunk(2, 1)
        return torch.cat([b, a * self.scale(b).tanh().exp() + self.noise(self.shift(b))], 1)

    def inverse(self, y):
        b, a = y.chunk(2, 1)
        a = (a - self.noise(self.shift(b))) / self.scale(b).tanh().exp()
        return torch.cat([a, b], 1).div_(2)


def hooked():
    block = coupling()
    block.register_forward_hook(lambda *_: None)
    return block


BLOCKS = {
    "hooked": hooked,
    "coupling": coupling,
    "in place": in_place,
    "one module twice": one_module_twice,
    "own": Affine,
    "nested": lambda: sg.Reversible(coupling(), coupling()),
    "frozen": lambda: coupling().requires_grad_(False),
}


def pair(make=coupling, stem=True, **options):
    """A model with a reversible stack, and the same with an ordinary one."""
    blocks = [make(), coupling(), make()]
    model = nn.Sequential(
        nn.Conv2d(4, 4, 1) if stem else nn.Identity(), sg.Reversible(*blocks, **options)
    )
    twin = copy.deepcopy(model)
    parts = [nn.Sequential(*b) if isinstance(b, sg.Reversible) else b for b in twin[1]]
    twin[1] = nn.Sequential(*parts)
    return model, twin


def maps():
    return torch.randn(3, 4, 3, 3)


def outcomes(models, step):
    results = []
    for model in models:
        torch.manual_seed(1)
        value = step(model)
        grads = {name: p.grad for name, p in model.named_parameters()}
        results.append((value, grads, model.state_dict(), torch.rand(1)))
    return results


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("start", ["stem", "leaf", "no grad"])
@pytest.mark.parametrize("check", [False, True])
def test_equals_an_ordinary_stack(block, start, check):
    def step(model):
        x = data.clone().requires_grad_(start == "leaf")
        y = model(x if isinstance(model[1], sg.Reversible) else x.clone())
        kept = y.detach().clone()
        (task(y) + task(model(x.clone()).relu_())).backward()
        assert torch.equal(x, data)
        assert torch.equal(y, kept)
        return kept, x.grad

    data = maps()
    torch.testing.assert_close(*outcomes(pair(BLOCKS[block], start == "stem", check=check), step))


def twice(model, x):
    loss = task(model(x))
    loss.backward(retain_graph=True)
    loss.backward()


def by_autograd_grad(model, x):
    return torch.autograd.grad(task(model(x)), [x, *list(model.parameters())[5:7]])


def penalised(model, x):
    torch.autograd.grad(task(model(x)), x, create_graph=True)[0].square().sum().backward()


def checkpointed(model, x):
    task(checkpoint(model.eval(), x, use_reentrant=False)).backward()


def compiled(model, x):
    task(torch.compile(model.eval(), backend="aot_eager")(x)).backward()


def transformed(model, x):
    return torch.func.grad(lambda x: task(model.eval()(x)))(x)


def without_grad(model, x):
    with torch.no_grad():
        return model(x)


USES = [twice, by_autograd_grad, penalised, checkpointed, compiled, transformed, without_grad]


@pytest.mark.parametrize("use", USES)
def test_any_use_of_autograd(use):
    x = maps().requires_grad_()
    torch.testing.assert_close(*outcomes(pair(), lambda model: use(model, x)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, device):
    def smooth():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Dropout(0.3))

    def step(model):
        with torch.autocast(device.type, dtype):
            loss = task(model(x))
        loss.backward()

    blocks, x = [sg.Coupling(smooth(), smooth()).float() for _ in range(8)], maps().float()
    models = sg.Reversible(*blocks), nn.Sequential(*copy.deepcopy(blocks))
    found, right = (torch.cat([g.flatten() for g in r[1].values()]) for r in outcomes(models, step))
    assert (found - right).norm() < torch.finfo(dtype).eps * right.norm()


@pytest.mark.parametrize("name", ["1.1.f.0", "1.1.g", "1.1", "1"])
@pytest.mark.parametrize("check", [False, True])
def test_local_objectives_inside(name, check, way, reach):
    (model, twin), x = pair(check=check), maps().requires_grad_()
    objectives = {name: Probe(18 if len(name) > 3 else 36), "1.0.g.0": wavy}
    grads, losses = oracles.gradients(twin, objectives, x, task, reach=reach)
    net = sg.attach(model, objectives, reach=reach)
    torch.manual_seed(1)
    loss_of(net, way, x, task=task).backward()
    torch.testing.assert_close((grads_of(net, x), net.losses), (grads, losses))
    torch.manual_seed(1)
    twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("options", ["isolated", "feedback"])
@pytest.mark.parametrize("check", [False, True])
def test_cuts_and_feedback_inside(options, check, way):
    def step(model):
        if options == "isolated":
            net = sg.attach(model, {"1.1": wavy}, reach="isolated")
        else:
            net = sg.attach(model, feedback={nn.Conv2d: sg.feedback.SignSymmetric("brSF", seed=0)})
        loss_of(net, way, x, task=task).backward()

    x = maps()
    torch.testing.assert_close(*outcomes(pair(check=check), step))


def test_activations_are_not_stored_nor_kept_by_backward():
    storages, alive = weakref.WeakSet(), []

    def watch(_, __, output):
        storages.add(output.untyped_storage())
        alive.append(len(storages))

    def peak(depth):
        stack = sg.Reversible(*(coupling() for _ in range(depth)))
        for module in stack.modules():
            module.register_forward_hook(watch)
        alive.clear()
        task(stack(maps())).backward()
        assert not storages
        return max(alive)

    gc.disable()
    try:
        assert peak(3) == peak(12)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_on_a_coupling_run(kind):
    stack, calls = sg.Reversible(coupling(), coupling(), coupling()), []
    getattr(stack[1], f"register_{kind}_hook")(lambda *_: calls.append(kind))
    task(stack(maps().requires_grad_())).backward()
    assert calls


def test_the_stack_inverts():
    stack, x = pair(Affine)[0][1].eval(), maps()
    torch.testing.assert_close(stack.inverse(stack(x)), x)


def test_check_catches_a_wrong_inverse():
    wrong = Wired(lambda _, x: 2 * x)
    wrong.inverse = lambda y: y / 2.01
    with pytest.raises(RuntimeError, match=r"Layer 1 of Reversible \(Wired\).*Correct the inverse"):
        sg.Reversible(coupling(), wrong, check=True)(maps())


@pytest.mark.parametrize("change", ["parameter", "mode"])
def test_a_change_between_forward_and_backward_is_an_error(change):
    model = pair()[0]
    loss = task(model(maps()))
    model.eval() if change == "mode" else nn.init.zeros_(model[1][0].f[0].weight)
    with pytest.raises(RuntimeError, match=r"Layer \d of Reversible.* backward"):
        loss.backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sg.Reversible(nn.Tanh()),
            "layer 0 of Reversible as a module with a method inverse",
        ),
        (lambda: sg.Reversible(coupling())([maps()]), "Expected a tensor"),
        (lambda: sg.Coupling(torch.sin, nn.Tanh()), "f as an nn.Module"),
        (lambda: coupling()(torch.ones(1, 3)), "even number of channels"),
        (
            lambda: sg.Coupling(nn.Tanh(), nn.Linear(2, 1))(torch.ones(1, 4)),
            r"g to return.*\(1, 2\)",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
