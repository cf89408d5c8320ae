"""What the compiler traces in place of some of the engine's functions.

So an eager call never asks whether torch is compiling.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sidegrad import _layout, _protocol, _text
from sidegrad._compiled import nodes, tracing
from sidegrad._engine import local_loss, log, plan, run, scale, share, term
from sidegrad._engine.decisions import Plan
from sidegrad._kernels import contrast
from sidegrad._protocol import follows_autocast, preparer_of, state_of, traits_of
from sidegrad._reach import any_module, conv_linear, intercepting
from sidegrad._torch import (
    axis_tags,
    capture,
    compiling,
    cutting,
    extra_passes,
    modules,
    private,
    trees,
)
from sidegrad._torch.sizing import has_no_size
from sidegrad._torch.trial import trial
from sidegrad.feedback import _direct
from sidegrad.targets import _teacher

F = TypeVar("F", bound=Callable[..., Any])


def instead_of(original: Callable[..., Any]) -> Callable[[F], F]:
    """`original` must then never be compiled by itself, which would trace its own code."""

    def register(substitute: F) -> F:
        compiling.traced_or_eager(original)
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(substitute)
        return substitute

    return register


def _gives(original: Callable[..., Any], value: object = None) -> None:
    instead_of(original)(lambda *args: value)


_gives(private.backward_id)
_gives(private.is_fsdp_unit, False)  # a unit runs between graphs, and so its parent does
_gives(capture.is_capturing, False)
_gives(capture.is_capturing_on, False)
_gives(modules.remember)
_gives(trees._identity)  # torch would guard on the identity of an object whose `id` is read
_gives(scale.is_one, False)
_gives(_direct.mend_group_norms)
_gives(_teacher.check_runs)
_gives(local_loss.run_next_to)

instead_of(compiling.while_tracing)(tracing.while_tracing)
instead_of(compiling.changing)(tracing.changing)
instead_of(axis_tags.mark_output)(tracing.mark)
instead_of(any_module.enter)(nodes.enter)
instead_of(any_module.confined)(nodes.confined)
instead_of(share.joined)(nodes.joined)

# The compiler decides what to copy and to save, and would lose the node of an alias.
instead_of(private.copy_on_write)(lambda tensor: tensor.clone())
instead_of(cutting.twin)(lambda tensor: tensor.clone())
instead_of(private.split_for_writing)(lambda flat, sizes: [t.clone() for t in flat.split(sizes)])
instead_of(extra_passes.unhooked)(lambda: nullcontext())
instead_of(log.losses_of_checkpoint)(lambda owner: (None, {}))

# A graph's guards take the place of a plan's signature.
instead_of(plan.route_of)(lambda site: plan.new_route(site))
instead_of(plan.plan_of)(lambda site, rules: Plan(traits_of(site.objective)))

instead_of(_protocol.keywords_of)(lambda function: _protocol.keywords_by_signature(function))
instead_of(run.as_it_is)(lambda picked: picked.clone())
instead_of(intercepting.intercepting)(lambda module: nullcontext())
instead_of(conv_linear.split)(lambda *args: conv_linear.Split.apply(*args))
instead_of(contrast.apply_loss)(lambda *args: contrast._Loss.apply(*args))
instead_of(private.check)(lambda holds, message, may_wait: torch._assert_async(holds, message))
instead_of(scale.filled)(lambda like, value: torch.ones_like(like) * value)
instead_of(private.saving_is_hooked)(lambda: _is_hooked_now())


@torch.compiler.assume_constant_result
def _is_hooked_now() -> bool:
    return private.saving_is_hooked()


@instead_of(run.call_forward)
def _call_forward(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    tracing.follow_side_effects()
    return output


@instead_of(private.contents)
def _contents(*roots: nn.Module) -> tuple[list[nn.Module], list[Tensor], list[Tensor]]:
    """No buffers, since to look at one that has no size yet would pin that."""
    found = [module for root in roots for module in root.modules()]
    return found, [p for root in roots for p in root.parameters()], []


@instead_of(trees.distinct)
def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    found: list[Tensor] = []
    for tensor in tensors:
        if not any(tensor is other for other in found):
            found.append(tensor)
    return found


@instead_of(trees.replaced)
def _replaced(tree: object, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    def partner(tensor: Tensor) -> Tensor:
        for before, after in zip(old, new, strict=True):
            if tensor is before:
                return after
        return tensor

    return trees.map_tensors(partner, tree)


@instead_of(trees._is_rebuilt_from_fields)
def _is_dict_and_dataclass(node: Any) -> bool:
    """torch 2.11 can trace such an output of a model only through its fields."""
    return isinstance(node, dict) and hasattr(type(node), "__dataclass_fields__")


@instead_of(_text.add_context)
def _break_with_message(error: Exception, context: str) -> None:
    """The eager call raises the error again. `fullgraph=True` shows this text."""
    compiling.break_graph(f"{error.args[0] if error.args else ''}\n{context}")


@instead_of(_layout.axes_for)
def _axes_for(part: _layout.WithAxes, tensor: Tensor, role: str) -> Any:
    tracing.while_tracing(_note_axes_now, part, tensor, role)
    return getattr(part, f"_{role}_axes_{tensor.ndim}", None)


def _note_axes_now(*inputs: Callable[[], Any]) -> None:
    _layout.note_axes(*(each() for each in inputs))


@instead_of(term.size_heads)
def _size_heads(found: term.Term, output: object, layer_input: Tensor | None) -> None:
    inputs = found.objective, output, found.target, found.keywords, layer_input
    tracing.while_tracing(_size_heads_now, *inputs)


def _size_heads_now(*inputs: Callable[[], Any]) -> None:
    """Initialize the heads on zeros. torch.compile cannot trace that, and would break the graph."""
    objective = inputs[0]()
    if not any(map(has_no_size, state_of(objective))):
        return
    output, target, keywords, layer_input = (each() for each in inputs[1:])
    found = term.Term(None, objective, target, keywords, None, None, follows_autocast(objective))  # type: ignore[arg-type]
    with axis_tags.Tracking(), trial([objective], output) as output:
        if (prepare := preparer_of(objective)) is not None:
            prepare(output, target)
        if any(map(has_no_size, state_of(objective))):
            term.call_objective(found, objective, output, None, (target,), keywords, layer_input)


@instead_of(_teacher.teach_with_hooks)
def _teach_to_the_end(
    first: Any, call: object, output: object, peers: object, hooks: _teacher.Hooks
) -> None:
    """torch cannot trace an exception that leaves a module, but it removes dead code later.

    Of a module's hooks, it can trace only a change of the whole dict.
    """
    undo = []
    for module, hook in hooks[::-1]:
        undo.append((module, before := module._forward_hooks))
        module._forward_hooks = {-len(undo): hook, **before}
    first._teach(call, output)
    for module, before in undo[::-1]:
        module._forward_hooks = before or OrderedDict()  # torch would make it a plain dict
