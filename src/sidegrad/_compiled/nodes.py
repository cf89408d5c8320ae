"""The engine's own autograd nodes, in a compiled graph.

torch traces an `allow_in_graph` function by running it, and then its backward. So the compiled
gradients come from the code that an eager call runs.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._compiled.frames import ddp_divides_graphs
from sidegrad._compiled.tracing import break_unless_repeatable, pass_tag
from sidegrad._engine.call import Call
from sidegrad._engine.share import Join, Joint, Parts, Share, is_among
from sidegrad._reach.any_module import Confine, Confinement, MarkEntry
from sidegrad._torch import private, trees
from sidegrad._torch.compiling import break_graph
from sidegrad._torch.precision import can_have_gradient


def enter(arguments: object) -> Any:
    if private.running_ddp() is not None and ddp_divides_graphs():  # perhaps in the module
        break_graph('Under DDP, reach="layer" on a whole module needs fullgraph=False.')
    return _enter_in_graph([t for t in trees.tensors(arguments) if can_have_gradient(t)])


def confined(
    site: object,
    ran: nn.Module,
    has_buffers: bool,
    entry: Any,
    output: Tensor,
    parameters: list[Tensor],
) -> Any:
    break_unless_repeatable(entry, parameters)
    return _leave_in_graph(entry, output, parameters)


@torch.compiler.allow_in_graph
def _enter_in_graph(inputs: list[Tensor]) -> Any:
    return MarkEntry.apply(*inputs, *map(private.base, inputs))


@torch.compiler.allow_in_graph
def _leave_in_graph(entry: Tensor, output: Tensor, parameters: list[Tensor]) -> Any:
    module = Confinement("a compiled module", None, [])
    return Confine.apply(module, 1, entry, output, *parameters)[0]


def joined(run: Any, share: Share, local: Tensor, call: Call) -> tuple[Any, Tensor, Any]:
    outputs, given = trees.tensors(run.output), trees.tensors((run.args, run.kwargs))
    balance, is_packed = run.site.state.balance, run.unpack is not None
    options = share.conflict, balance.new_ones(()) * share.fraction, balance
    found = _join_in_graph(*options, run.sources, is_packed, local, outputs, given)
    if call.tracks:
        for before, after in zip((*outputs, local), found, strict=True):
            pass_tag(before, after)
    return trees.replaced(run.output, outputs, found[:-1]), found[-1], _InGraph(balance)


class _InGraph:
    """Represents a joint that is in a compiled graph."""

    held = ()

    def __init__(self, balance: Tensor) -> None:
        self.balance = balance


@torch.compiler.allow_in_graph
def _join_in_graph(
    conflict: str,
    fraction: Tensor,
    balance: Tensor,
    picked: list[Tensor],
    is_packed: bool,
    local: Tensor,
    outputs: list[Tensor],
    given: list[Tensor],
) -> list[Tensor]:
    """An error here breaks the graph."""
    parts = Parts(outputs, picked, is_packed, "A layer")
    if any(is_among(whole, given) for whole in parts.holders(outputs)):
        raise TypeError("A Share on an output that is also the input needs fullgraph=False.")
    joint = Joint("A layer", conflict, fraction, parts, balance)
    found = Join.apply(joint, *parts.holders(outputs), local)
    # The compiler would rebuild an alias without its node.
    *aliases, local = map(Tensor.clone, found)
    return [*trees.replaced([*outputs], parts.holders(outputs), aliases), local]
