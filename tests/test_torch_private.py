"""Pins the private torch names in use, so that a new torch fails here first."""

import threading

import pytest
import torch
import torch.distributed.fsdp
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from sidegrad._compiled import frames, outputs, tracing
from sidegrad._compiled.overwriting import keep_overwritten_inputs
from sidegrad._torch import compiling, private
from tests.compiling import Counting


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


def test_the_kinds_of_backward_pass():
    (x, w), seen = (torch.ones((), requires_grad=True) for _ in range(2)), []
    y, node = (x * w).sin(), get_gradient_edge(w).node
    y.register_hook(
        lambda _: seen.append((private.is_plain_backward(), private.will_accumulate(node)))
    )
    for inputs in (None, [w], [x]):
        y.backward(inputs=inputs, retain_graph=True)
    torch.autograd.grad(y, w)
    assert seen == [(True, True), (False, True), (False, False), (False, None)]


def test_a_callback_can_wait_for_later_ones():
    x, order = torch.ones((), requires_grad=True), []
    y = x.sin()
    y.register_hook(
        lambda _: private.after_backward(lambda: private.after_backward(lambda: order.append(2)))
    )
    x.register_hook(lambda _: private.after_backward(lambda: order.append(1)))
    y.backward()
    assert order == [1, 2]


def test_sizes():
    dense = torch.tensor([[0.0, -2.0], [1.0, 0.0]])
    assert private.sizes([dense, dense.to_sparse(), 0 * dense]) == [3, 3, 0]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_a_scaler_shows_its_factor_and_its_steps(enabled, fused):
    w, scaler, seen = (
        nn.Parameter(torch.ones(())),
        torch.amp.GradScaler("cpu", 4, enabled=enabled),
        [],
    )
    optimizer = torch.optim.SGD([w], fused=fused)
    optimizer.register_step_pre_hook(lambda *_: seen.append(private.stepping_scaler() is scaler))
    assert private.scaler_factor(scaler) == (4 if enabled else None)
    scaler.scale(w).backward()
    scaler.step(optimizer), scaler.update(2.0), optimizer.step()
    assert (seen, private.scaler_factor(scaler)) == ([enabled, False], 2 if enabled else None)


def test_packed_tensors_and_foreign_checkpoints():
    x, seen = torch.ones((), requires_grad=True), []
    packed = checkpoint(
        lambda x: seen.append(private.in_foreign_checkpoint()) or x.sin(), x, use_reentrant=False
    )
    assert (seen, private.in_foreign_checkpoint()) == ([True], False)
    assert [private.has_packed_tensors([y.grad_fn]) for y in (packed, x.sin())] == [True, False]


def test_aliases():
    x = torch.ones(2)
    assert [private.is_alias(x, y) for y in (x[:1], x.detach(), x.clone())] == [True, True, False]


def test_what_a_module_holds():
    norm = nn.BatchNorm1d(2)
    model = nn.Sequential(norm, nn.Linear(2, 2))
    assert private.registries(norm) == [
        dict(norm.named_parameters()),
        dict(norm.named_buffers()),
        {},
    ]
    assert (private.child(model, "0"), private.child(model, "2")) == (norm, None)
    assert list(map(private.is_batch_norm, model)) == [True, False]


def test_compiled_and_sharded_modules():
    plain, in_place = nn.Linear(1, 1), nn.Linear(1, 1)
    in_place.compile()
    found = [private.is_compiled([m]) for m in (plain, in_place, torch.compile(nn.Linear(1, 1)))]
    assert found == [False, True, True]
    sharded = type("Sharded", (torch.distributed.fsdp.FSDPModule, nn.Linear), {})
    assert not private.is_fsdp_unit(plain)
    plain.__class__ = sharded
    assert private.is_fsdp_unit(plain)


def test_conversions_come_by_the_module():
    class Keeping(private.Converts):
        def _converted(self, tensor, convert):
            return tensor

    (module := Keeping()).layer = nn.Linear(1, 1)
    assert nn.Sequential(module).double()[0].layer.weight.dtype == torch.float32


def test_a_subclass_can_be_passed_by():
    class Refusing(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: pytest.fail("It was asked."))

    assert private.without_subclass(torch.sum, torch.ones(2).as_subclass(Refusing)).item() == 2


def test_parts_that_can_be_written_to_one_by_one():
    x = torch.ones(4, requires_grad=True)
    first, second = private.split_for_writing(x.clone(), [1, 3])
    (first.exp_().sum() + second.mul_(2).sum()).backward()
    assert x.grad.tolist() == pytest.approx([torch.e, 2, 2, 2])


def test_checks_and_forward_hooks_in_a_graph():
    layer = nn.Identity()

    def function(x):
        before, layer._forward_hooks = layer._forward_hooks, {-1: lambda _, __, output: 2 * output}
        private.check(x > 0, "It is negative.", may_wait=False)
        output, layer._forward_hooks = layer(x), before
        return output

    compiled = torch.compile(function, backend=Counting(), fullgraph=True)
    assert (compiled(torch.ones(())), private.is_observed(layer)) == (2, False)
    with pytest.raises(RuntimeError, match="It is negative"):
        compiled(-torch.ones(()))


def test_a_thread_can_stay_eager_by_itself():
    counter = Counting("eager")
    compiled, x = torch.compile(lambda x: x + 1, backend=counter), torch.ones(())
    with compiling.never_compiled():
        compiled(x)
        assert not counter.runs
        (thread := threading.Thread(target=compiled, args=[x])).start()
        thread.join()
    compiled(x)
    assert (compiling.CAN_COMPILE, len(counter.runs)) == (True, 2)


def test_copies_of_a_function_have_their_own_graphs():
    counter, copies = Counting("eager"), frames.Frames()

    @compiling.entry_point
    def entry(x):
        if torch.compiler.is_dynamo_compiling():
            compiling.break_graph("")
        compiler = compiling.set_compiler(None)
        try:
            return [copies.call(compiler, kind, _plus_one, x) for kind in "aab"]
        finally:
            compiling.set_compiler(compiler)

    torch.compile(lambda x: entry(x), backend=counter)(torch.ones(()))
    assert (counter.graphs, len(counter.runs)) == (2, 3)


def _plus_one(x):
    return x + 1


def test_the_settings_that_are_switched():
    assert torch._functorch.config.donated_buffer
    assert torch._dynamo.config.optimize_ddp
    assert frames.ddp_divides_graphs()
    with compiling.repeatable():
        assert not torch._functorch.config.donated_buffer
        y = torch.compile(lambda x: x.sin().sin(), backend=Counting())(
            torch.ones((), requires_grad=True)
        )
    assert type(y.grad_fn).__name__ == compiling.COMPILED
    compiling.allow_repeats(y.grad_fn)
    assert private.function_of(y.grad_fn).metadata.bw_donated_idxs == []


def test_a_number_that_changes_is_traced_as_a_variable():
    def function(x, number):
        return x + (-1 if (tensor := compiling.changing(number)) is None else tensor)

    compiled = torch.compile(function, backend=(counter := Counting()), fullgraph=True)
    assert [compiled(torch.zeros(()), n) for n in (0.5, 0.25, 0.75)] == [-1, 0.25, 0.75]
    assert counter.graphs == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_trace_knows_whether_it_is_the_first(fullgraph):
    seen = []

    def note():
        seen.append(tracing.may_start_eagerly(function))

    def function(x):
        tracing.while_tracing(note)
        return x + 1

    compiled = torch.compile(function, backend=Counting("eager"), fullgraph=fullgraph)
    compiled(torch.ones(())), compiled(torch.ones(2, 2))
    assert seen == [False, not fullgraph]


def test_a_compiled_backward_knows_which_calls_it_misses():
    def call(x):
        number = outputs.begin_call()
        y = x.sin()
        outputs.end_call(number)
        return y

    x, seen = torch.ones((), requires_grad=True), []
    _, second = torch.compile(lambda x: (call(x), call(2 * x)), backend=Counting(), fullgraph=True)(
        x
    )
    second.grad_fn.register_hook(lambda *_: seen.extend(map(outputs.is_unused, (0, 1))))
    second.backward()
    assert seen == [True, False]


def test_an_overwritten_input_and_a_checkpoint_show_in_the_graph():
    def overwriting(x, state):
        y = x * state
        state.add_(1)
        keep_overwritten_inputs()
        return y

    def checkpointed(x, w):
        y = checkpoint(torch.mul, start := x.sin(), w, use_reentrant=False)
        tracing.break_unless_repeatable(start, [w])
        return y

    graphs, x = [], torch.ones(2, requires_grad=True)
    torch.compile(overwriting, backend=lambda graph, _: graphs.append(graph) or graph)(
        x, torch.ones(2)
    )
    assert "sidegrad.kept" in graphs[0].code
    with pytest.raises(RuntimeError, match="holds a checkpoint"):
        torch.compile(checkpointed, backend="eager", fullgraph=True)(x, x.detach().requires_grad_())


def test_what_a_plan_watches():
    conv = nn.Conv2d(1, 1, 3, 2)
    assert private.conv_options(conv)[:3] == ((3, 3), (2, 2), (0, 0))
    registers = ["forward_hook", "forward_pre_hook", "full_backward_pre_hook"]
    for name in registers:
        with getattr(conv, f"register_{name}")(print):
            assert sum(map(len, private.registries_and_hooks(conv))) == 3
        with getattr(nn.modules.module, f"register_module_{name}")(print):
            assert sum(map(len, private.GLOBAL_HOOKS)) == 1
    with torch.device("cpu"):
        assert private.innermost_mode() is not None


def test_a_scalers_device_and_the_last_node():
    assert private.scaler_device(torch.amp.GradScaler("cpu")) == "cpu"
    x, order = torch.ones((), requires_grad=True), []
    first, second = x.sin(), x.cos()
    private.run_last(second.grad_fn)
    for name, tensor in (("first", first), ("second", second)):
        tensor.register_hook(lambda _, name=name: order.append(name))
    (first + second).backward()
    assert order == ["first", "second"]


def test_pooling_gradient():
    maps, grad = torch.randn(2, 2, 5, 7, requires_grad=True), torch.randn(2, 2, 3, 3)
    nn.functional.adaptive_avg_pool2d(maps, 3).backward(grad)
    torch.testing.assert_close(private.pooling_gradient(grad, maps.detach()), maps.grad)
