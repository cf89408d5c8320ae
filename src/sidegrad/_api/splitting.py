"""`split`: find where a model can be cut, and choose cuts that share its memory evenly."""

from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._text import describe
from sidegrad._torch import graph, private, trees
from sidegrad._torch.trial import trial


class _Place(NamedTuple):
    """The moment after a module has run."""

    name: str
    time: int  # the number of the next autograd node
    edges: set[graph.Edge]  # of its outputs
    memory: int  # the bytes saved for backward so far


def split(model: nn.Module, blocks: int, *args: object, **kwargs: object) -> list[str]:
    """The names of `blocks - 1` modules to cut after, from a trial of `model(*args, **kwargs)`.

    No skip connection crosses them, each block has parameters to train, and the memory that the
    blocks keep for backward is as even as it can be. The last block is left to the task's loss.

    >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(5)))
    >>> split(model, 3, torch.ones(2, 4))
    ['0', '2']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module as the model, found {describe(model)}.")
    _checks.count(blocks, "blocks")
    places, output, total = _traced(model, args, kwargs)
    nodes = graph.walk([tensor.grad_fn for tensor in trees.tensors(output)[:1]])
    places, trained = _uncrossed(places, nodes), _first_uses(nodes)
    # How many parameters were used before each place. A block must have at least one.
    counts = [0, *np.searchsorted(trained, [place.time for place in places]), len(trained)]
    possible = {c: p.name for c, p in zip(counts[1:], places, strict=False) if 0 < c < len(trained)}
    if blocks > len(possible) + 1:
        listed = ", ".join(f'"{name}"' for name in possible.values())
        where = f"It can be cut after {listed}." if possible else "It has no place for a cut."
        raise ValueError(
            f"The model can be split into at most {len(possible) + 1} blocks that have parameters "
            f"and that no skip connection crosses, found blocks={blocks}. {where} To cut "
            'elsewhere, name the modules yourself, with reach=sg.Isolated(skips="detach").'
        )
    memory = np.array([0, *(place.memory for place in places), total], dtype=float)
    depths = np.array([0, *(place.name.count(".") for place in places), 0])
    return [places[i - 1].name for i in _evenly(memory, np.array(counts), depths, blocks)]


def _traced(model: nn.Module, args: object, kwargs: object) -> tuple[list[_Place], Any, int]:
    places: list[_Place] = []
    own = {p.untyped_storage() for p in model.parameters() if not nn.parameter.is_lazy(p)}
    saved: dict[Any, None] = {}
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        if storage is not None and storage not in own and storage not in saved:
            saved[storage], total = None, total + storage.nbytes()

    def note(name: str, module: nn.Module, _: Any, output: Any) -> None:
        edges = {graph.edge_of(t) for t in trees.tensors(output) if t.grad_fn is not None}
        places.append(_Place(name, private.next_node_number(), edges, total))

    with ExitStack() as undo:
        args, kwargs = undo.enter_context(trial([model], (args, kwargs)))
        for name, module in list(model.named_modules())[1:]:
            undo.enter_context(module.register_forward_hook(partial(note, name)))
        undo.enter_context(
            torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0))
        )
        output = model(*args, **kwargs)
    runs = Counter(place.name for place in places)
    return [place for place in places if runs[place.name] == 1], output, total


def _uncrossed(places: list[_Place], nodes: list[Any]) -> list[_Place]:
    """The places where all that later nodes read is the module's output. Outer modules win ties."""
    last_reads: dict[Any, int] = {}
    for node in nodes:
        for edge in node.next_functions:
            if edge[0] is not None and edge[0].next_functions:
                last_reads[edge] = max(last_reads.get(edge, 0), private.node_number(node))
    made = np.sort([private.node_number(node) for node, _ in last_reads])
    read = np.sort(list(last_reads.values()))
    found = {}
    for place in places:
        crossing = np.searchsorted(made, place.time) - np.searchsorted(read, place.time)
        if 0 < crossing == sum(last_reads.get(edge, -1) >= place.time for edge in place.edges):
            found[place.time] = place
    return list(found.values())


def _first_uses(nodes: list[Any]) -> list[int]:
    """When each parameter was first used, in order."""
    first: dict[Any, int] = {}
    for node in nodes:
        for to, _ in node.next_functions:
            if to is not None and graph.leaf_of(to) is not None:
                first[to] = min(first.get(to, 2**63), private.node_number(node))
    return sorted(first.values())


def _evenly(memory: Any, counts: Any, depths: Any, blocks: int) -> list[int]:
    """The places that make the largest block smallest, and then the sum of squares."""
    ends = np.searchsorted(counts, counts)  # a block that ends at a place begins before this one

    def reachable(largest: int) -> list[Any]:
        """Where each number of blocks can end."""
        starts, found = np.searchsorted(memory, memory - largest), [np.arange(len(memory)) == 0]
        for _ in range(blocks):
            sums = np.concatenate([[0], found[-1].cumsum()])
            found.append(sums[ends] > sums[starts])
        return found

    largest = bisect_left(range(int(memory[-1]) + 1), True, key=lambda n: reachable(n)[-1][-1])
    before, best, steps = np.array([0]), np.zeros(1), []
    for done, reached in enumerate(reachable(largest)[1:], start=1):
        here = np.flatnonzero(reached & (memory[-1] - memory <= largest * (blocks - done)))
        sizes = memory[here] - memory[before, None]
        fits = (sizes <= largest) & (counts[here] > counts[before, None])
        sums = best[:, None] + np.where(fits, sizes**2, np.inf)
        best = sums.min(0)
        choice = np.where(sums == best, depths[before, None], np.inf).argmin(0)  # the outermost
        steps.append(dict(zip(here, before[choice], strict=True)))
        before = here
    chosen = [len(memory) - 1]
    for step in steps[:0:-1]:
        chosen.append(int(step[chosen[-1]]))
    return chosen[:0:-1]
