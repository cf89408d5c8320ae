"""An objective with all its inputs but the output, and the one function that evaluates it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from sidegrad._engine.current import HEAD, Current
from sidegrad._protocol import (
    Formula,
    Objective,
    in_type_of,
    keywords_of,
    predictors_of,
    preparer_of,
    state_of,
    wants_layer_input,
    with_portion,
)
from sidegrad._text import add_context, describe
from sidegrad._torch import graph
from sidegrad._torch.compiling import traced_or_eager
from sidegrad._torch.group_norm import fix_group_norms
from sidegrad._torch.precision import at_least_float32, autocast_dtype, autocast_to
from sidegrad._torch.private import base, transforms_active

Unpack = Callable[[Tensor], Any] | None  # gives back the several tensors that were packed into one


class Origin(Protocol):
    """What an error says of a term."""

    @property
    def label(self) -> str: ...

    @property
    def sources(self) -> Sequence[object]: ...


class Term(NamedTuple):
    origin: Origin
    objective: Objective
    target: Any  # whatever the user gives
    keywords: Mapping[str, object]  # the mask, if it has one
    autocast: torch.dtype | None  # of the call
    current: Current | None  # of the wrapper, whose model may share parts with the head
    follows_autocast: bool
    # This batch's portion of an accumulated step. A list has one for each term of a sum.
    portion: Tensor | list[Tensor] | None = None
    formula: Callable[[Tensor, Any], Tensor] | None = None  # in place of a built-in objective
    reading: object = None  # of the target, for that formula


@traced_or_eager
def evaluate(term: Term, local: Tensor, layer_input: Tensor | None, unpack: Unpack) -> Tensor:
    """The unweighted loss. Eager injection calls this in backward, and the compiler traces it."""
    keywords, portion = term.keywords, term.portion
    if isinstance(portion, list):
        keywords, portion = {**keywords, "portions": portion}, None
    loss = call_objective(
        term, term.objective, local, unpack, (term.target,), keywords, layer_input
    )
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        raise TypeError(
            f"{term.origin.label}: expected the objective to return a scalar floating-point "
            f"tensor, found {describe(loss)}. Reduce with .mean() or .sum(), and do not call "
            ".item()."
        )
    if not loss.requires_grad:
        _refuse_constant(term, local)
    loss = at_least_float32(loss.reshape(()) if loss.ndim else loss)
    return loss if portion is None else with_portion(loss, portion)


def evaluate_and_check(
    term: Term, local: Tensor, layer_input: Tensor | None, unpack: Unpack
) -> tuple[Tensor, list[Tensor]]:
    """The loss, once its graph is seen to lead to `local`, and the graph's other leaves."""
    if term.formula is not None:
        return call_objective(term, term.formula, local, None, (term.reading,), {}, None), []
    origin = base(local).grad_fn  # an in-place op on a view goes around the view's node
    loss, leaves = evaluate(term, local, layer_input, unpack), []
    if origin is None or transforms_active():  # the graph is not open to reading
        return loss, []
    seen, nodes = {None, loss.grad_fn}, [loss.grad_fn]
    for node in nodes:
        if node is origin or node is None:
            continue
        if not (edges := node.next_functions):
            if (leaf := graph.leaf_of(node)) is not None:
                leaves.append(leaf)
        elif len(edges) == 3:  # as a GroupNorm has
            fix_group_norms([node])
        for to, _ in edges:
            if to not in seen:
                seen.add(to)
                nodes.append(to)
    if origin not in seen:
        _refuse_constant(term, local)
    return loss, leaves


def prepare(term: Term, local: Tensor, layer_input: Tensor | None, unpack: Unpack) -> bool:
    """Let an objective check its inputs now, in forward. Returns whether it has such checks."""
    given = local if unpack is None else unpack(local)
    size_heads(term, given, layer_input)
    if (check := preparer_of(term.objective)) is not None:
        _explained(term, check, given, term.target)
    return check is not None


def formula_of(term: Term, local: Tensor) -> Formula | None:
    """That of a built-in, for inputs of this form."""
    plan = getattr(term.objective, "_formula", None)
    return None if plan is None else _explained(term, plan, local, term.target)


def size_heads(term: Term, output: object, layer_input: Tensor | None) -> None:
    """In an eager call, heads size themselves. The compiler must do that outside its graph."""


def shrink(term: Term, method: Any, local: Tensor) -> tuple[Term, Tensor]:
    """A smaller output on which the objective gives the same loss, and its term."""
    small, mask = _explained(term, method, local, term.keywords.get("mask"))
    return term._replace(keywords={"mask": mask}) if term.keywords else term, small


def predict(term: Term, local: Tensor, unpack: Unpack) -> dict[int, Any]:
    """The prediction of each term of a sum, by its number. Any other objective is one term."""
    methods = predictors_of(term.objective)
    mask, found = term.keywords.get("mask"), {}
    for i, method in methods.items():
        keywords = {"mask": mask} if mask is not None and "mask" in keywords_of(method) else {}
        found[i] = call_objective(term, method, local, unpack, (), keywords, None)
    return found


def call_objective(
    term: Term,
    function: Callable[..., Any],
    output: Tensor,
    unpack: Unpack,
    args: tuple[object, ...],
    keywords: Mapping[str, object],
    layer_input: Tensor | None,
) -> Any:
    """Call a method of the objective, in the precision that this asks for."""
    objective, dtype = term.objective, term.autocast
    if layer_input is not None:
        keywords = {**keywords, "layer_input": in_type_of(objective, layer_input)}
    if not term.follows_autocast:
        is_plain = output.dtype is torch.float32 and not isinstance(objective, nn.Module)
        output, dtype = output if is_plain else in_type_of(objective, output), None
    given = output if unpack is None else unpack(output)
    steps = [] if term.current is None else term.current.steps
    steps.append(HEAD)
    try:
        if dtype is None and autocast_dtype(output) is None:
            return function(given, *args, **keywords)
        with autocast_to(output, dtype):
            return function(given, *args, **keywords)
    except Exception as error:
        _explain(error, term, given)
        raise
    finally:
        steps.pop()


def _explained(term: Term, function: Callable[..., Any], output: object, other: Any) -> Any:
    try:
        return function(output, other)
    except Exception as error:
        _explain(error, term, output)
        raise


def _explain(error: Exception, term: Term, output: object) -> None:
    context = (
        f"Raised by the objective of {term.origin.label}, with output {describe(output)} and "
        f"target {describe(term.target)}."
    )
    if term.origin.sources:
        context += f" It reads {' and '.join(map(str, term.origin.sources))}."
    heads = {str(tensor.device) for tensor in state_of(term.objective)}
    if isinstance(output, Tensor) and (others := heads - {str(output.device)}):
        context += (
            f" The layer is on {output.device}, and its head on {' and '.join(others)}. "
            "Move the wrapper with net.to(device), or the objective before you attach."
        )
    add_context(error, context)


def _refuse_constant(term: Term, local: Tensor) -> None:
    if not (local.requires_grad and torch.is_grad_enabled()):
        return
    if wants_layer_input(term.objective):
        raise RuntimeError(
            f"{term.origin.label}: the objective's value does not depend on the layer's output. "
            "layer_input is detached, so a loss on it alone has no gradient. For a loss on this "
            "layer's input, select the layer before it. Otherwise remove any detach(), item() or "
            "no_grad() between the output and the loss."
        )
    raise RuntimeError(
        f"{term.origin.label}: expected the objective's value to depend on the layer's "
        "output, found no gradient path to it. Remove any detach(), item() or no_grad() "
        "between them. To skip a batch, return 0 * output.sum()."
    )
