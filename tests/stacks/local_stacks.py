"""The rows of the matrix that run in one process. Each takes a route and a way."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.compiling import Counting
from tests.stacks.routes import (
    assert_close,
    assert_logged,
    assert_same_gradients,
    batch,
    build,
    loss_of,
    own_loss_of,
    weight_for,
)

TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02}
# The other cells stop before code generation, which is slow and sees nothing of sidegrad.
INDUCTOR = [
    ("module", "injected", False),
    ("share", "injected", True),
    ("isolated", "injected", False),
]
BATCHLESS_NORM = partial(nn.GroupNorm, 2)


def autocast(dtype):
    return torch.autocast(torch.get_default_device().type, dtype)


def autocasting(dtype, route, way):
    net, oracle = build(route, torch.float32)
    x, y = batch(1, torch.float32)
    with autocast(dtype):
        loss = loss_of(net, way, x, y)
    (loss + oracle(x, y)).backward()
    assert_same_gradients(net, oracle, TOLERANCES[dtype])
    assert_logged(net, oracle, TOLERANCES[dtype])


def held_in(dtype, route, way):
    net, oracle = build(route, dtype)
    x, y = batch(1, dtype)
    (loss_of(net, way, x, y) + oracle(x, y)).backward()
    assert_same_gradients(net, oracle, TOLERANCES[dtype])


def grad_scaler(route, way):
    net, oracle = build(route, torch.float32)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    x, y = batch(1, torch.float32)
    scaler = torch.amp.GradScaler(x.device.type, 2.0**40, backoff_factor=2.0**-30)
    oracle(x, y).backward()
    before = [p.detach().double() for p in net.parameters()]
    for overflows in (True, False):
        optimizer.zero_grad()
        with autocast(torch.float16):
            loss = loss_of(net, way, x, y, local_scale=scaler)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if overflows:
            assert_close(net.parameters(), before, 0)
    assert scaler.get_scale() == 1024
    assert_same_gradients(net, oracle, TOLERANCES[torch.float16])


def accumulation(route, way):
    net, oracle = build(route)
    for seed in range(3):
        loss = loss_of(net, way, *batch(seed), factor=1 / 3)
        if seed == 0:
            net.zero_grad()  # late, as many loops have it
        (loss + oracle(*batch(seed)) / 3).backward()
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (net, oracle)]
    assert_close(norms[:1], norms[1:])
    assert_same_gradients(net, oracle)


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def checkpointing(where, route, way, reentrant=False):
    def edit(model):
        if where == "inside":
            model.block = Checkpointed(model.block, reentrant)
            model.convolve = partial(checkpoint, model.convolve, use_reentrant=reentrant)
        else:
            model.forward = partial(checkpoint, model.forward, use_reentrant=reentrant)

    net, oracle = build(route, edit=edit)
    batches = [(x.requires_grad_(reentrant), y) for x, y in (batch(1), batch(2))]
    sum(loss_of(net, way, *each) + oracle(*each) for each in batches).backward()
    assert_same_gradients(net, oracle)
    assert_logged(net, oracle)


def compiled(route, way, *, fullgraph):
    net, oracle = build(route)
    counter = Counting("inductor" if (route, way, fullgraph) in INDUCTOR else "aot_eager")
    fast = torch.compile(net, backend=counter, fullgraph=fullgraph)
    counts = []
    for step in range(4):
        oracle.weight = 0.3 + step / 7
        net.weights = weight_for(route, oracle.weight)
        net.zero_grad(), oracle.zero_grad()
        (loss_of(fast, way, *batch(step), factor=0.5) + oracle(*batch(step)) / 2).backward()
        assert_same_gradients(net, oracle)
        assert_logged(net, oracle)
        counts.append(counter.graphs)
    assert counter.missed(net) == [], counter.missed(net)
    assert counts[1] == counts[-1], f"compiled graphs after each step: {counts}"
    assert route == "isolated" or (counts[0], len(counter.runs)) == (1, 4)


def transformed(transform, route, way):
    net, oracle = build(route, norm=BATCHLESS_NORM)
    x, y = batch(1)

    def loss(parameters, x, y):
        def call(*args, **kwargs):
            return torch.func.functional_call(net, parameters, args, kwargs)

        return loss_of(call, way, x, y)

    parameters = {name: p.detach() for name, p in net.named_parameters()}
    if transform == "vmap":
        per_sample = torch.vmap(torch.func.grad(loss), (None, 0, 0))
        found = per_sample(parameters, x[:, None], y[:, None]).values()
        for i in range(len(x)):
            expected = torch.autograd.grad(oracle(x[i, None], y[i, None]), oracle.parameters())
            assert_close([grads[i] for grads in found], expected)
    else:
        found = getattr(torch.func, transform)(loss)(parameters, x, y).values()
        assert_close(found, torch.autograd.grad(oracle(x, y), oracle.parameters()))


def gradient_penalty(route, way):
    net, oracle = build(route)
    for model, loss in ((net, partial(loss_of, net, way)), (oracle, oracle)):
        x, y = batch(1)
        value = loss(x.requires_grad_(), y)
        grads = torch.autograd.grad(value, [x, *model.parameters()], create_graph=True)
        (value + sum(grad.square().sum() for grad in grads)).backward()
    assert_same_gradients(net, oracle)


def threads(route, way):
    net, oracle = build(route, norm=BATCHLESS_NORM)
    barrier, batches = threading.Barrier(2, timeout=60), [batch(1), batch(2)]

    def meet(*_):
        barrier.wait()

    for module in (net.model.stem, net.model.last):  # both calls are open all the while
        module.register_forward_hook(meet)

    def step(data):
        return torch.autograd.grad(loss_of(net, way, *data), net.parameters())

    with ThreadPoolExecutor(2) as pool:
        for found, data in zip(pool.map(step, batches), batches, strict=True):
            assert_close(found, torch.autograd.grad(oracle(*data), oracle.parameters()))


def no_leaks(route, way):
    """Nothing of a step outlives it, even with no help from the cycle collector."""
    net, oracle = build(route)
    alive, failing = weakref.WeakSet(), [None]

    def watch(_, __, output):
        alive.add(output.untyped_storage())
        if failing[0] == "forward":
            raise KeyError
        if failing[0] == "backward":
            output.register_hook(lambda _: {}[0])

    for module in (net.model.conv, net.model.block, net.model.last):
        module.register_forward_hook(watch)

    def step(backward=True):
        x, y = batch(1)
        alive.update([x.untyped_storage(), y.untyped_storage()])
        loss = loss_of(net, way, x, y)
        if backward:
            loss.backward()

    step()
    gc.collect()
    gc.disable()
    try:
        objects = len(gc.get_objects())
        for i in range(60):
            step(backward=i % 4 != 0)
            assert not alive
        assert len(gc.get_objects()) < objects + 30
    finally:
        gc.enable()
    for failing[0] in ("forward", "backward"):
        with pytest.raises(KeyError):
            step()
    failing[0] = None
    net.zero_grad()
    step()
    gc.collect()  # a traceback holds its frames in a cycle
    assert not alive
    oracle(*batch(1)).backward()
    assert_same_gradients(net, oracle)


def in_place(route, way, compile=lambda model: model):
    net, oracle = build(route, inplace=True)
    model = compile(net.model) or net.model
    for seed in range(2):
        (loss_of(model, way, *batch(seed), factor=0.5) + oracle(*batch(seed)) / 2).backward()
    assert_same_gradients(net, oracle)
    assert_logged(net, oracle)


def model_loss(route, way, backend=None, is_checkpointed=False):
    def edit(model):
        model.convolve = partial(checkpoint, model.convolve, use_reentrant=False)

    net, oracle = build(route, edit=edit if is_checkpointed else None, inplace=True)
    model = net.model if backend is None else torch.compile(net.model, backend=backend)
    for seed, factor in enumerate((1 / 3, 4096.0, 0.5)):
        (factor * (own_loss_of(model, way, *batch(seed)) + oracle(*batch(seed)))).backward()
    assert_same_gradients(net, oracle)
    torch.optim.SGD(net.parameters(), 0.1).step()


STACKS = {
    "bfloat16 autocast": partial(autocasting, torch.bfloat16),
    "float16 autocast": partial(autocasting, torch.float16),
    "GradScaler, with a skipped step": grad_scaler,
    "Accumulation and clipping": accumulation,
    "A model held in bfloat16": partial(held_in, torch.bfloat16),
    "A model held in float16": partial(held_in, torch.float16),
    "A checkpoint around the model": partial(checkpointing, "around"),
    "A checkpoint around a conv, or inside a module": partial(checkpointing, "inside"),
    "A reentrant checkpoint around the model": partial(checkpointing, "around", reentrant=True),
    "`torch.compile`": partial(compiled, fullgraph=False),
    "`torch.compile`, `fullgraph=True`": partial(compiled, fullgraph=True),
    "`torch.func.grad`": partial(transformed, "grad"),
    "`torch.func.jacrev`": partial(transformed, "jacrev"),
    "Per-sample gradients by `vmap`": partial(transformed, "vmap"),
    "A gradient penalty by `create_graph`": gradient_penalty,
    "Two threads": threads,
    "No leak after unused forwards or exceptions": no_leaks,
    "`inplace=True`": in_place,
    "`inplace=True`, `model.compile()`": partial(
        in_place, compile=partial(nn.Module.compile, backend="aot_eager")
    ),
    "`ModelLoss`, with a checkpoint": partial(model_loss, is_checkpointed=True),
    "`ModelLoss`, `torch.compile(model)`": partial(model_loss, backend="aot_eager"),
}
SLOW = [stack for stack in STACKS if "compile" in stack or "unused forwards" in stack]
