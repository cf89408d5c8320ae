"""The activations of one call that take direct feedback."""

from typing import Any

import torch
from torch import Tensor

from sidegrad._attach.site import Site
from sidegrad._autograd import graph, trees
from sidegrad._autograd.group_norm import mend
from sidegrad._autograd.precision import carriers
from sidegrad._routing.cutting import cut
from sidegrad._routing.direct import project_back
from sidegrad._text import describe
from sidegrad.feedback import Direct


class Diversion:
    def __init__(self) -> None:
        self.activations: list[tuple[Site, Direct, Tensor]] = []

    def divert(self, site: Site, rule: Direct, activation: Tensor) -> Tensor:
        """Cut `activation` from what follows. `connect` gives it its gradient."""
        if activation.requires_grad:
            self.activations.append((site, rule, activation))
        else:
            rule._rest(activation)
        return cut(activation)

    def refuse_cut(self, isolated: Site) -> None:
        if self.activations:
            raise RuntimeError(
                f"{self.activations[0][0].label} takes Direct feedback from the task, but runs "
                f"before the cut after {isolated.label}, which keeps the task's gradient out. Use "
                "another rule there, or the objective DRTP."
            )

    def connect(self, output: Any) -> Any:
        """Make the gradient at the model's output reach the activations."""
        if not self.activations:
            return output
        found = carriers(trees.tensors(output))
        if len(found) != 1:
            raise TypeError(
                f"{self.activations[0][0].label}: Direct feedback needs one differentiable tensor "
                f"in the model's output, found {len(found)} in {describe(output)}. Attach to a "
                "module that returns the logits alone."
            )
        (logits,) = found
        _mend_behind([logits, *(activation for _, _, activation in self.activations)])
        matrices = [
            site.ask_rule(rule._projection, logits, a) for site, rule, a in self.activations
        ]
        projected = project_back(logits, [a for _, _, a in self.activations], matrices)
        return trees.replaced(output, [logits], [projected])


def _mend_behind(tensors: list[Tensor]) -> None:
    if not torch.compiler.is_compiling():
        mend(graph.walk(tensor.grad_fn for tensor in tensors))
