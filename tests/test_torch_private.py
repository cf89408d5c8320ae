"""Pins the private torch names in use, so that a new torch fails here first."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sidegrad._torch import compiling, private, tracing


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


def test_nodes_are_numbered_in_order():
    x = torch.ones((), requires_grad=True)
    first, between, second = x.sin(), private.next_node_number(), x.cos()
    assert private.node_number(first.grad_fn) < between <= private.node_number(second.grad_fn)
    assert not private.is_hooked(x)
    x.register_post_accumulate_grad_hook(lambda _: None)
    assert private.is_hooked(x)


def test_a_node_can_take_an_earlier_place():
    x, order = torch.ones((), requires_grad=True), []
    first, second, third = x.sin(), x.cos(), x.exp()
    for name, each in {"first": first, "second": second, "third": third}.items():
        each.register_hook(lambda _, name=name: order.append(name))
    private.run_next_to(third.grad_fn, first.grad_fn)
    torch.stack([first, second, third]).sum().backward()
    assert order[0] == "second"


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


def test_data_parallel_asks_before_it_replicates():
    assert len(nn.parallel.replicate(nn.Identity(), [0, 1])) == 2
    with pytest.raises(TypeError, match=r"does not support nn\.DataParallel"):
        nn.parallel.replicate(private.NoDataParallel(), [0, 1])


def test_quick_forms_agree_with_torch():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    x, unused = (torch.ones(2**14, requires_grad=True) for _ in range(2))
    y = private.quick_apply(Twice)(private.writable_alias(x).mul_(5))
    found = private.run_backward([y], [x, unused], [torch.ones_like(y)], False, False)
    assert (y[0], found[0][0], found[1]) == (10, 15, None)
    assert torch.autograd.is_multithreading_enabled()

    shared = nn.BatchNorm1d(2, track_running_stats=True)
    model = nn.Sequential(nn.Sequential(shared, nn.Linear(2, 2, bias=False)), shared)
    theirs = model.modules(), model.parameters(), model.buffers()
    for ours, right in zip(private.contents(model), theirs, strict=True):
        assert sorted(map(id, ours)) == sorted(map(id, right))


def test_a_tensor_that_has_left_a_transform_is_unwrapped():
    x, left = torch.ones(()), []
    torch.func.grad(lambda x: left.append(x) or x)(x)
    assert left[0] is not x
    assert private.unwrapped(left[0]) is x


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


def test_an_entry_point_is_traced_whole_or_finds_the_compiler_waiting():
    @compiling.entry_point
    def entry(x, breaks):
        if torch.compiler.is_dynamo_compiling():
            if breaks:
                compiling.break_graph("")
            return x + 1
        compiler = compiling.set_compiler(None)
        compiling.set_compiler(compiler)
        return x + (2 if compiler is None else 3)

    torch.compiler.reset()
    compiled, x = torch.compile(lambda x, b: entry(x, b), backend="eager"), torch.zeros(())
    assert (compiled(x, False), entry(x, False), compiled(x, True)) == (1, 2, 3)


def test_a_call_while_tracing_gets_zeros_and_runs_once():
    seen = []

    def note(values):
        seen.append(values())

    def function(x):
        tracing.while_tracing(note, {"x": [x + 1], "n": 2})
        return x * 2

    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    compiled(torch.ones(3)), compiled(torch.ones(3))
    torch.testing.assert_close(seen, [{"x": [torch.zeros(3)], "n": 2}])


@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("writer", ["torch", "numpy"])
def test_a_copy_on_write_is_a_copy(written, writer):
    original = torch.zeros(2**14, device="cpu")
    pair = [original, private.copy_on_write(original)]
    (pair[written] if writer == "torch" else pair[written].numpy())[0] = 1
    assert (pair[written][0], pair[1 - written][0]) == (1, 0)


def test_is_observed():
    module, everywhere = nn.Identity(), nn.modules.module
    registers = [module.register_forward_hook, module.register_full_backward_pre_hook]
    for register in (*registers, everywhere.register_module_forward_pre_hook):
        with register(lambda *_: None):
            assert private.is_observed(module)
        assert not private.is_observed(module)
    module.compile()
    assert private.is_observed(module)
