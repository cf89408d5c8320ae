"""Tell which calls in a compiled graph a backward pass has come through.

One graph is one autograd node, whose backward gets zeros for the outputs that no loss uses. So
where some output does not depend on a call, a hook on that node notes which outputs have gradients.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidegrad._compiled import tracing
from sidegrad._torch import graph, private

_UNUSED = "sidegrad.unused"  # in a node's metadata: the numbers of the calls that a pass misses


@torch.compiler.assume_constant_result
def begin_call() -> int:
    """While torch traces: number the call that begins here."""
    traced = tracing.traced()
    if not isinstance(traced.compiler_fn, _Backend):
        traced.compiler_fn = _Backend(traced.compiler_fn)
    traced.compiler_fn.calls.append(set(traced.root_tracer.graph.nodes))
    return len(traced.compiler_fn.calls) - 1


@torch.compiler.assume_constant_result
def end_call(number: int) -> None:
    """A call inside a checkpoint adds no node to the outer graph, and always counts as used."""
    traced = tracing.traced()
    calls = traced.compiler_fn.calls
    made = set(traced.root_tracer.graph.nodes) - calls[number]
    calls[number] = {node for node in made if node.op in ("call_function", "call_method")}


def is_unused(number: int) -> bool:
    """In a compiled backward: whether no output that depends on that call has a gradient."""
    node = private.running_node()
    return node is not None and number in graph.notes(node).get(_UNUSED, ())


class _Backend:
    def __init__(self, backend: Any) -> None:
        self.backend, self.__name__ = backend, getattr(backend, "__name__", "backend")
        self.calls: list[set[Any]] = []  # the nodes of each

    def __call__(self, module: Any, inputs: object, **options: object) -> Any:
        sources: dict[Any, set[int]] = {}  # the calls that each node depends on
        for node in module.graph.nodes:
            found = {number for number, nodes in enumerate(self.calls) if node in nodes}
            found = found.union(*map(sources.__getitem__, node.all_input_nodes))
            sources[node] = set() if node.target in ("detach", torch.detach) else found
        results = module.graph.output_node().args[0]
        known = {number for number, nodes in enumerate(self.calls) if nodes}
        forms = {i: node.meta.get("example_value") for i, node in enumerate(results) if node}
        needs = {i: sources[results[i]] for i, t in forms.items() if getattr(t, "requires_grad", 0)}
        compiled = self.backend(module, inputs, **options)
        if all(found == known for found in needs.values()):
            return compiled

        def run(*args: Any) -> Any:
            values = compiled(*args)
            slots: dict[Any, dict[int, set[int]]] = {}
            for i, found in needs.items():
                if isinstance(value := values[i], Tensor):
                    for tensor in (value, private.base(value)):
                        slots.setdefault(tensor.grad_fn, {}).setdefault(tensor.output_nr, set())
                        slots[tensor.grad_fn][tensor.output_nr] |= found
            for node in filter(None, slots):
                node.register_prehook(partial(_note_unused, known, slots[node]))
            return values

        return run


def _note_unused(known: set[int], slots: dict[int, set[int]], grads: Any) -> None:
    used = [slots.get(slot, known) for slot, grad in enumerate(grads) if grad is not None]
    graph.notes(private.running_node())[_UNUSED] = known.difference(*used)
