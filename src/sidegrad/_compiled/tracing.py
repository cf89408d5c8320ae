"""Look at the graph that torch.compile is tracing, and act outside it, by private names.

Each function imports those by itself, so that eager use needs none of them.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from sidegrad._torch.axis_tags import UNKNOWN, copy_tags, mark_output, note, set_tag, tag_of

_WRITERS = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow")


def traced() -> Any:
    """What torch has traced so far: the graph, its subgraphs, and the backend that will get it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


@torch.compiler.assume_constant_result
def follow_side_effects() -> None:
    """Call this after the user's code has been traced, before assigning to any attribute.

    To trace `register_hook`, torch 2.13 replaces its table of side effects. Objects that it has
    met before go on writing to the old table, and their assignments are lost.
    """
    table = traced().side_effects
    for tracker in table.id_to_variable.values():
        attributes = getattr(vars(tracker).get("dict_vt"), "items", None)
        if hasattr(attributes, "side_effects"):
            attributes.side_effects = table  # type: ignore[union-attr]


def changing(number: float) -> Tensor | None:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    is_static = has_static_value(number)
    return None if is_static else torch.ones((), dtype=torch.float64, device="cpu") * number


def may_start_eagerly(function: Any) -> bool:
    """While torch traces: whether it is compiling `function` once more, and allows a break."""
    from torch._guards import CompileContext

    top, known = traced().root_tx, CompileContext.current_compile_id()
    is_whole = top.one_graph or getattr(top, "error_on_graph_break", False)
    return (
        top.f_code is function.__code__ and not is_whole and bool(known and known.frame_compile_id)
    )


def while_tracing(function: Callable[..., Any], *args: object) -> None:
    """A tensor keeps its tag. If the call fails, tracing goes on."""
    from torch._dynamo.comptime import comptime

    comptime(_call_now)


def break_unless_repeatable(start: Tensor, parameters: list[Tensor]) -> None:
    """Break the graph unless it takes two backward passes, back to `start` and `parameters`."""
    from torch._dynamo.comptime import comptime

    comptime(_check_repeatable)


def _check_repeatable(context: Any) -> None:
    parameters = [each.realize().as_proxy().node for each in _tracker(context, "parameters").items]
    uses = [user for parameter in parameters for user in parameter.users]
    node = min([_tracker(context, "start").as_proxy().node, *uses]).prev
    while (node := node.next).op != "root":
        name = getattr(node.target, "__name__", "")
        if name == "autograd_function_apply":
            backward = traced().nn_modules[node.args[1].target]
            name = "writes" if any(map(_writes, backward.graph.nodes)) else name
        if name in ("writes", "tag_activation_checkpoint"):
            context.graph_break(
                'With reach="layer", a module that holds a checkpoint, or a Function whose '
                "backward works in place, needs fullgraph=False."
            )


def _writes(node: Any) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    in_place = name.endswith(("_", "mutation")) or name in _WRITERS or "out" in node.kwargs
    return bool(in_place or getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _call_now(context: Any) -> None:
    function, args = (_tracker(context, name) for name in ("function", "args"))
    _tag_graph(context.graph())
    with suppress(Exception):  # the graph then breaks, and the eager call meets any real error
        function.get_function()(*(partial(_real, each) for each in args.items))


def mark(tensor: Tensor, sequence_first: bool, input: Tensor | None, layer: str = "") -> None:
    from torch._dynamo.comptime import comptime

    comptime(_mark)


def _mark(context: Any) -> None:
    _tag_graph(context.graph())
    form = _tracker(context, "tensor").as_proxy().node.meta["example_value"]
    mark_output(
        form, *(_real(_tracker(context, name)) for name in ("sequence_first", "input", "layer"))
    )


def pass_tag(source: Tensor, result: Tensor) -> None:
    """While torch traces: `result` has the axes of `source`, whatever else its operator took."""
    from torch._dynamo.comptime import comptime

    comptime(_pass_tag)


def _pass_tag(context: Any) -> None:
    _tag_graph(context.graph())
    nodes = (_tracker(context, name).as_proxy().node for name in ("source", "result"))
    source, result = map(_example, nodes)
    set_tag(result, tag_of(source) or UNKNOWN)


def _tag_graph(graph: Any) -> None:
    """Tag the values of the nodes that have come since the last time."""
    new = list(takewhile(lambda node: "age" not in node.meta, reversed(graph.nodes)))[::-1]
    for node in new:
        node.meta["age"] = age = node.prev.meta.get("age", 0) + 1
        result = node.meta.get("example_value")
        if node.op == "placeholder" and isinstance(result, Tensor):
            set_tag(result, tag_of(getattr(node.meta.get("grapharg"), "example", result)))
        elif node.op in ("call_function", "call_method"):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _example)
            name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
            note(name, args, kwargs, result, age)
            _tag_through(node, result)


def _tag_through(node: Any, result: Any) -> None:
    """A Function or a checkpoint has a graph of its own, whose last values are its results."""
    bodies = [arg for arg in node.args if getattr(arg, "op", None) == "get_attr"]
    body = traced().nn_modules.get(bodies[0].target) if bodies else None
    if isinstance(body, torch.fx.GraphModule):
        body.graph._root.meta["age"] = node.meta["age"]
        _tag_graph(body.graph)
        inner = [
            t
            for t in map(_example, body.graph.output_node().all_input_nodes)
            if isinstance(t, Tensor)
        ]
        for tensor in result if isinstance(result, tuple | list) else [result]:
            alike = [t for t in inner if str(t.shape) == str(getattr(tensor, "shape", ""))]
            set_tag(tensor, tag_of(alike[0]) if alike else None)


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _tracker(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _real(tracker: Any) -> Any:
    from torch._dynamo import variables

    tracker = tracker.realize()
    if isinstance(tracker, variables.TensorVariable):
        form = tracker.as_proxy().node.meta["example_value"]
        shape = [size if isinstance(size, int) else size.node.hint for size in form.shape]
        zeros = torch.zeros((), dtype=form.dtype, device=form.device).expand(shape)
        copy_tags(form, zeros)
        return zeros
    if isinstance(tracker, variables.tensor.SymNodeVariable):
        return tracker.sym_num.node.hint
    if isinstance(tracker, variables.BaseListVariable):
        kind, items = tracker.python_type(), map(_real, tracker.items)
        return getattr(kind, "_make", kind)(items)
    if isinstance(tracker, variables.UserDefinedTupleVariable):
        inner = vars(tracker).get("_base_vt") or vars(tracker)["_tuple_vt"]
        kind = tracker.python_type()
        return getattr(kind, "_make", kind)(_real(inner))
    if isinstance(tracker, variables.ConstDictVariable):
        return {_real(key.vt): _real(value) for key, value in tracker.items.items()}
    if isinstance(tracker, variables.UserDefinedObjectVariable):
        return tracker.value
    return tracker.as_python_constant()
