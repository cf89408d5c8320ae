"""Train random programs with sidegrad, and compare them with the oracle.

python -m tests.programs.checking 0 100000
python -m tests.programs.checking 0 2000 --compiled
python -m tests.programs.checking 0 5000 --runs
python -m tests.standin tests/programs/checking.py 0 10000 --devices gpu:0 gpu:1 cpu
"""

import argparse
import random
import re
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from unittest.mock import patch

import torch

import sidegrad as sg
from tests.programs.changes import changed
from tests.programs.drawing import Program
from tests.programs.oracle import Oracle

IN_PLACE = "modified by an inplace operation"
IDLE = re.compile(
    r'Error: .*?(?:layer "([^"]*)"|the model itself) (?:has no param|trains nothing|would send no)'
)
CLOSE = {"rtol": 1e-7, "atol": 1e-9, "check_device": False}
# Sizes from which another path is taken. A program's tensors have 36 elements.
THRESHOLDS = {
    "sidegrad._torch.private._SMALL": (0, 2**13),
    "sidegrad._engine.early._LARGE": (0, 2**15),
    "sidegrad._engine.injection._SHARED": (0, 2**12, 2**21),
}


def check(seed, devices, compiled=False, runs=False):
    """Returns "exact", "refused" or "invalid", and fails if a gradient or a refusal is wrong."""
    r = random.Random(-seed - 1)
    with ExitStack() as undo:
        for name, values in THRESHOLDS.items():
            undo.enter_context(patch(name, r.choice(values)))
        return _check(seed, devices, compiled, runs)


def _check(seed, devices, compiled, runs, idle=()):
    ours, plain = (Program(seed, devices, compiled, runs) for _ in range(2))
    rules = {name: getattr(sg.feedback, rule)() for name, rule in ours.rules.items()}
    for name in idle:
        ours.weights[name] = plain.weights[name] = 0.0
    error = None
    try:
        net = sg.attach(
            ours.model,
            ours.objectives,
            weight=ours.weights,
            reach=ours.reaches,
            feedback=rules,
            inplace=ours.is_in_place,
        )
        if not compiled and seed % 3:
            _train_while_changed(net, ours)
        called = net.model if ours.is_in_place else net
        together = compiled and seed % 2 and ours.calls > 1
        _train(
            _compiled(called, net.model, seed) if compiled and not together else called,
            ours,
            together,
        )
    except (RuntimeError, ValueError):  # in torch 2.11, a traceback would keep a checkpoint's hooks
        error = RuntimeError(traceback.format_exc())
    if found := IDLE.search(str(error)):  # as a user would, switch that objective off
        return _check(seed, devices, compiled, runs, (*idle, found[1] or ""))
    matrices = {name: _twin(rule.backward_weight) for name, rule in net.feedback.items()}
    oracle = Oracle(plain, matrices)
    try:
        oracle.step()
    except RuntimeError as raised:
        if IN_PLACE not in str(raised):
            raise
        return "invalid"  # plain autograd refuses it too
    if error is not None:
        if oracle.bypasses and "Error: A skip connection bypasses the cut" in str(error):
            return "refused"
        if "different isolated blocks" in str(error) and _joins_across_cuts(plain):
            return "refused"
        if IN_PLACE in str(error) and _is_invalid_when_bare(Program(seed, devices, compiled, runs)):
            return "invalid"  # our backward visits that part, though it sends no gradient there
        if compiled and IN_PLACE in str(error) and "CopyBackwards" in str(error):
            return "refused by torch"  # a graph starts with an in-place op that needs its input
        if compiled and _fails_when_bare(Program(seed, devices, compiled, runs), error):
            return "refused by torch"
        raise error

    found = _tensors(ours, [rule.backward_weight for rule in net.feedback.values()])
    for own, twin in zip(found, _tensors(plain, matrices.values()), strict=True):
        zeros = torch.zeros_like(twin)
        grad = zeros if own.grad is None else own.grad
        torch.testing.assert_close(grad, zeros + oracle.grads[twin], **CLOSE)
    torch.testing.assert_close(net.losses, oracle.losses, **CLOSE)
    return "exact"


def _train_while_changed(net, program):
    """An earlier step with other settings. Nothing that it decided may hold for the next."""
    for matrix in (rule.backward_weight for rule in net.feedback.values()):
        if torch.nn.parameter.is_lazy(matrix):  # its size would depend on what is frozen
            return
    with changed(program), suppress(RuntimeError):
        _train(net, program, together=False)
    for tensor in (*program.inputs, *net.parameters()):
        tensor.grad = None
    for objective in program.objectives.values():
        if objective.memory is not None:
            objective.memory.value = torch.zeros_like(objective.memory.value)
    program.shared.leaked.clear()


def _joins_across_cuts(program):
    """Whether a layer with a joined loss runs more than once on an input, and is no cut."""
    counts = Counter()
    for name, objective in program.objectives.items():
        if hasattr(objective, "joins_runs") and program.reaches[name] != "isolated":
            program.modules[name].register_forward_hook(lambda *_, name=name: counts.update([name]))
    with torch.no_grad():
        program.model(program.inputs[0].clone())
    return max(counts.values(), default=0) > 1


def _is_invalid_when_bare(program):
    """Whether plain autograd refuses the model itself, with nothing detached."""
    for module in program.modules.values():
        module.steps = [s for s in getattr(module, "steps", ()) if s != ("edit", "detach")]
    x = program.inputs[0].detach().requires_grad_()
    try:
        program.task(program.model(x.clone())).backward()
    except RuntimeError as error:
        return IN_PLACE in str(error)
    return False


def _compiled(net, model, seed):
    """The whole net, or each of its parts by itself."""
    torch.compiler.reset()
    if seed % 4:
        return torch.compile(net, backend="aot_eager")
    for part in model.parts:
        part.compile(backend="aot_eager")
    return net


def _fails_when_bare(program, error):
    """Whether torch raises that error for the compiled model itself."""
    model = _compiled(program.model, program.model, program.seed)
    try:
        sum(program.task(model(x.clone())) for x in program.inputs).backward()
    except RuntimeError as bare:
        return str(bare)[:60] in str(error)
    return False


def _train(net, program, together):
    """If `together`, one compiled function makes all the calls."""

    def call(inputs, target):
        x = sg.Views(*[x.clone() for x in inputs]) if program.has_views else inputs[0].clone()
        if program.way == "injected":
            output, local_loss = net(x, local_scale=program.scale, local_target=target), 0
        else:
            output, local_loss = net(x, return_local_loss=True, local_target=target)
        return sum(map(program.task, output if program.has_views else [output])) + local_loss

    def calls(inputs, targets):
        if program.has_views:
            return [call(inputs, targets[0])]
        return [call([x], target) for x, target in zip(inputs, targets, strict=True)]

    if together:
        torch.compiler.reset()
        calls = torch.compile(calls, backend="aot_eager")
    program.reseed()
    loss = torch.zeros((), dtype=torch.float64, device=program.model.place, requires_grad=True)
    loss = sum(calls(program.inputs, list(map(program.target, range(program.calls)))), loss)
    for left in reversed(range(program.backwards)):
        (program.scale * loss).backward(retain_graph=left > 0)


def _twin(matrix):
    return matrix.detach().clone().requires_grad_(matrix.requires_grad)


def _tensors(program, matrices):
    heads = [p for objective in program.objectives.values() for p in objective.parameters()]
    return [*program.inputs, *program.model.parameters(), *heads, *matrices]


def _gist(error):
    lines = str(error).splitlines() or [repr(error)]
    return ([line for line in lines if "Error: " in line] or lines)[-1][:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--runs", action="store_true", help="with views and joined runs")
    args, outcomes = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    for seed in range(args.first, args.first + args.count):
        try:
            outcomes[check(seed, args.devices, args.compiled, args.runs)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(f"Seed {seed}: {_gist(error)}", flush=True)
    print(dict(outcomes))
    raise SystemExit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main()
