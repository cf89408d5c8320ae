"""Keep torch.compile from recomputing a value out of a tensor that its graph has overwritten.

Its backward may read a graph's input again, though the forward has since changed that in place
(PyTorch pull request 197039). A queue of negatives or a running centre then gives a wrong gradient,
with no error. So such an input first gets its own values, from an operator that is not recomputed.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from sidegrad._compiled.tracing import traced


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


torch.library.custom_op("sidegrad::kept", _copy, mutates_args=()).register_fake(torch.empty_like)


def keep_overwritten_inputs() -> None:
    """Fix the graph that is being traced, as far as it has come."""
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        from torch._dynamo.comptime import comptime

        comptime(_mend)


def _mend(context: Any) -> None:
    graph, tracer = context.graph(), traced().current_tracer
    forms = {n: t for n in graph.nodes if isinstance(t := n.meta.get("example_value"), Tensor)}
    inputs = [node for node in forms if node.op == "placeholder"]
    first = dict(zip(inputs, tracer._input_versions_at_beginning, strict=True))
    forms = {n: t for n, t in forms.items() if type(t) is FakeTensor and t.layout == torch.strided}
    versions: dict[int, list[int]] = {}  # by storage, since a write through `.data` counts apart
    for node, form in forms.items():
        before, now = versions.setdefault(_storage(form), [0, 0])
        versions[_storage(form)] = [max(before, first.get(node, 0)), max(now, form._version)]
    for node in inputs:
        if node not in forms or forms[node].requires_grad or node.meta.get("is_kept"):
            continue
        before, now = versions[_storage(forms[node])]
        if now > before and (len(node.users) > 1 or any(user.users for user in node.users)):
            with graph.inserting_before(min(node.users)):
                kept = graph.call_function(torch.ops.sidegrad.kept.default, (node,))
                restored = graph.call_method("copy_", (node, kept))
            kept.meta["example_value"] = restored.meta["example_value"] = forms[node]
            node.meta["is_kept"] = True


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
