"""Pins the private torch names in use, so that a new torch fails here first."""

import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidegrad._torch import private


def test_backward_id():
    x, ids = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: ids.append(private.backward_id()))
    x.backward()
    x.backward()
    assert private.backward_id() is None
    assert len(set(ids) - {None}) == 2


def test_transforms_and_saving_hooks():
    seen = []

    def look(x):
        seen.append((private.transforms_active(), private.saving_is_hooked()))
        return x.sin()

    x = torch.ones((), requires_grad=True)
    look(x)
    torch.func.grad(look)(x)
    checkpoint(look, x, use_reentrant=False).backward()
    assert seen == [(False, False), (True, False), (False, True), (False, True)]


def test_version_and_base():
    x = torch.ones(2)
    before = private.version(x)
    x[0].add_(1)
    assert private.version(x) == before + 1
    assert private.base(x[0]) is private.base(x) is x


def test_gradient_hooks():
    x = torch.ones((), requires_grad=True)
    assert not private.gradient_hooks(x)
    handle = x.register_hook(lambda grad: 5 * grad)
    private.gradient_hooks(x)[handle.id] = lambda grad: 7 * grad
    assert torch.autograd.grad(2 * x, x) == (14,)


def test_what_a_running_node_knows():
    seen = []

    class Look(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, w: x * w)

        @staticmethod
        def backward(ctx, grad):
            seen.append((private.graph_is_retained(), private.input_gradient_is_wanted()))
            return grad, grad

    x, w = (torch.ones((), requires_grad=True) for _ in range(2))
    y = Look.apply(x.sin(), w)
    torch.autograd.grad(y, w, retain_graph=True)
    y.backward()
    assert seen == [(True, False), (False, True)]
    assert private.function_of(y.grad_fn) is Look


def test_default_device():
    with torch.device("cpu"), torch.device("meta"):
        assert private.default_device() == torch.device("meta")


def test_conv_internals():
    conv = nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="reflect")
    assert private.mode_padding(conv) == [2, 2, 1, 1]
    assert private.has_stock_conv_forward(conv, nn.Conv2d)
    conv._conv_forward = print
    assert not private.has_stock_conv_forward(conv, nn.Conv2d)
    assert private.output_padding(nn.ConvTranspose1d(1, 1, 3, 2), torch.ones(1, 1, 2), [6]) == [1]


def test_data_parallel_replicates_through_the_method_that_we_override():
    assert "_replicate_for_data_parallel" in nn.parallel.replicate.__code__.co_names


def test_callbacks_and_the_running_node():
    x, seen = torch.ones((), requires_grad=True), []
    y = x.sin()
    y.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad is not None)))
    y.register_hook(lambda _: seen.append(private.running_node_name()))
    y.backward()
    assert seen == ["SinBackward0", True]


def test_a_checkpoint_shares_its_notes_with_its_recomputation():
    seen = []

    def look(x):
        seen.extend(private.checkpoint_notes())
        return x.sin()

    checkpoint(look, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert len(seen) == 2
    assert seen[0] is seen[1]
    assert private.checkpoint_notes() == []


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiling_whole(fullgraph):
    torch.compiler.reset()
    options = {"backend": "eager", "fullgraph": fullgraph}
    assert (
        torch.compile(lambda x: x + private.compiling_whole(), **options)(torch.zeros(()))
        == fullgraph
    )
    assert not private.compiling_whole()


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("writer", ["torch", "numpy"])
def test_a_copy_on_write_is_a_copy(written, writer):
    original = torch.zeros(3, device="cpu")
    pair = [original, private.copy_on_write(original)]
    (pair[written] if writer == "torch" else pair[written].numpy())[0] = 1
    assert (pair[written][0], pair[1 - written][0]) == (1, 0)


def test_ddp_internals():
    assert private.running_ddp() is None
    source = inspect.getsource(nn.parallel.DistributedDataParallel.__init__)
    assert "_ddp_params_and_buffers_to_ignore" in source


def test_is_observed():
    module, everywhere = nn.Identity(), nn.modules.module
    registers = [module.register_forward_hook, module.register_full_backward_pre_hook]
    for register in (*registers, everywhere.register_module_forward_pre_hook):
        with register(lambda *_: None):
            assert private.is_observed(module)
        assert not private.is_observed(module)
    module.compile()
    assert private.is_observed(module)
