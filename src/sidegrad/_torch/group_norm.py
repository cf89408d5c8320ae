"""Work around a crash in torch 2.13.

On the CPU, GroupNorm's backward kernel for channels_last writes the input's gradient even when
nobody asked for it. Cuts and local passes make that case common. With grad mode on, torch takes a
formula in plain operations, which is safe.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sidegrad._torch import graph
from sidegrad._torch.private import input_gradient_is_wanted

Grads = tuple[Tensor | None, ...]

GROUP_NORM = "NativeGroupNormBackward0"  # the class name of its node
_MENDED = "sidegrad.mended"  # in a node's metadata


def fix_group_norms(nodes: Iterable[Node]) -> None:
    """Make the GroupNorms among `nodes` safe in any backward pass."""
    for node in nodes:
        if type(node).__name__ == GROUP_NORM and _MENDED not in graph.notes(node):
            detour = graph.notes(node)[_MENDED] = _Detour()
            node.register_prehook(detour.enter)
            node.register_hook(detour.leave)


class _Detour:
    taken = False

    def enter(self, grads: Grads) -> None:
        grad = grads[0]
        at_risk = grad is not None and grad.is_cpu and grad.ndim > 3 and not torch.is_grad_enabled()
        self.taken = at_risk and not input_gradient_is_wanted()
        if self.taken:
            torch.set_grad_enabled(True)

    def leave(self, results: Grads, _: object) -> Grads | None:
        if not self.taken:
            return None
        torch.set_grad_enabled(False)
        return tuple(None if result is None else result.detach() for result in results)
