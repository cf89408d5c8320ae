"""The rule that projects the gradient at the network's output straight to an activation."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Step
from sidegrad._reach.rule import Rule
from sidegrad._text import describe
from sidegrad._torch import graph, trees
from sidegrad._torch.compiling import uncompiled, while_tracing
from sidegrad._torch.cutting import cut
from sidegrad._torch.group_norm import fix_group_norms
from sidegrad._torch.precision import autocast_off, carriers
from sidegrad._torch.randomness import xavier_uniform
from sidegrad._torch.sizing import SIZE_FIRST, fill, has_no_size, unsized_buffer


class _Projection(Stage):
    """Detaches a step's activations, and gives them their gradient at its end."""

    def __init__(self) -> None:
        self.activations: list[tuple[Site, Direct, Tensor]] = []
        self.mended: set[Any] = set()

    def needs_eager(self, site: Site) -> bool:
        return isinstance(site.rule, Direct)

    def before(self, step: Step, run: Run) -> None:
        if run.route.stock is not None and isinstance(rule := run.site.rule, Direct):
            run.map_arguments(partial(self._divert, run.site, rule))

    def after(self, step: Step, run: Run, loss: LocalLoss | None) -> None:
        site = run.site
        mend_group_norms(run.local, self.mended)
        if site.reach == "isolated" and self.activations:
            raise RuntimeError(
                f"{self.activations[0][0].label} gets Direct feedback from the task, but runs "
                f"before the cut after {site.label}, which keeps the task's gradient out. Use "
                "another rule there, or the objective DRTP."
            )
        if run.route.stock is None and site.reach != "isolated" and isinstance(site.rule, Direct):
            picked = site.picked(run.output)
            diverted = self._divert(site, site.rule, picked)
            run.replace_output(trees.replaced(run.output, [picked], [diverted]))

    def end_view(self, step: Step, output: Any) -> Any:
        if not self.activations:
            return output
        found = carriers(trees.tensors(output))
        if len(found) != 1:
            raise TypeError(
                f"{self.activations[0][0].label}: Direct feedback needs one differentiable tensor "
                f"in the model's output, found {len(found)} in {describe(output)}. Attach to a "
                "module that returns the logits alone."
            )
        mend_group_norms(logits := found[0], self.mended)
        for _, rule, activation in self.activations:
            while_tracing(_size, rule, activation, logits)
        matrices = [rule._ask(rule._projection, logits, a) for _, rule, a in self.activations]
        projected = _Project.apply(logits, *(a for _, _, a in self.activations), *matrices)
        self.activations = []
        return trees.replaced(output, [logits], [projected])

    def _divert(self, site: Site, rule: "Direct", activation: Tensor) -> Tensor:
        if activation.requires_grad:
            self.activations.append((site, rule, activation))
            mend_group_norms(activation, self.mended)
        else:
            while_tracing(_size, rule, activation)
            rule._rest(activation)
        return cut(activation)


def mend_group_norms(tensor: Tensor | None, mended: set[Any]) -> None:
    """Those behind `tensor`. The compiler leaves this out."""
    if tensor is not None:
        fix_group_norms(nodes := graph.walk([tensor.grad_fn], stop=mended))
        mended.update(nodes)


def _size(rule: Any, activation: Any, output: Any = None) -> None:
    if output is None:
        rule()._rest(activation())
    else:
        rule()._projection(output(), activation())


class Direct(Rule):
    """Direct feedback alignment (Nøkland 2016): an activation gets e B in place of its gradient.

    e is the gradient at the model's output, and B is fixed and Xavier uniform. On a conv or linear
    layer the activation is the input, as with the other rules. On any other module it is the
    output. The first `batch_dims` axes of e and of the activation correspond, and B maps between
    the rest: pass 2 for one projection per token. B gets its size in the first call.
    """

    backward_weight: Tensor
    _replaces_weight = False
    _stage = _Projection

    def __init__(self, *, batch_dims: int = 1, seed: int | None = None) -> None:
        super().__init__(seed=seed)
        self.register_buffer("backward_weight", unsized_buffer())
        self.batch_dims = _checks.count(batch_dims, "batch_dims")

    def _projection(self, output: Tensor, activation: Tensor) -> Tensor:
        """B, as (features of `output`, features of `activation`)."""
        axes = self.batch_dims
        if output.ndim < axes or output.shape[:axes] != activation.shape[:axes]:
            raise ValueError(
                f"Expected the model's output and the activation to share their first {axes} axes, "
                f"found {tuple(output.shape)} and {tuple(activation.shape)}. Return the logits of "
                "a batch from the model, and check batch_dims."
            )
        shape = (output.shape[axes:].numel(), activation.shape[axes:].numel())
        if has_no_size(self.backward_weight) or self.backward_weight.numel() == 0:
            self._draw(shape, activation)
        elif self.backward_weight.shape != shape:
            raise ValueError(
                f"Direct was sized to map {tuple(self.backward_weight.shape)} features, found "
                f"{shape}. Keep the shapes fixed, or count the varying axes in batch_dims."
            )
        return self.backward_weight

    def _rest(self, activation: Tensor) -> None:
        """Note an activation that needs no gradient, and so no matrix yet."""
        if has_no_size(self.backward_weight):
            self._draw((0, 0), activation)

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, int], like: Tensor) -> None:
        if not has_no_size(matrix := self.backward_weight):
            self.backward_weight = unsized_buffer(matrix.dtype, matrix.device)
        fill(self.backward_weight, xavier_uniform(shape, self._generator()), like)


class _Project(torch.autograd.Function):
    """A copy of the output. Its gradient e goes on, and each activation also gets e B."""

    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, *activations_and_matrices: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        count = len(inputs) // 2
        ctx.forms = [(tensor.shape, tensor.dtype) for tensor in inputs[1 : 1 + count]]
        ctx.matrices = inputs[1 + count :]  # not saved: DDP rewrites buffers at every forward
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, e: Tensor | None) -> tuple[Tensor | None, ...]:
        if e is None:
            return (None,) * len(ctx.needs_input_grad)
        with autocast_off(e):
            grads = [
                (e.reshape(-1, len(matrix)).to(matrix) @ matrix).view(shape).to(dtype)
                for matrix, (shape, dtype) in zip(ctx.matrices, ctx.forms, strict=True)
            ]
        return e, *grads, *[None] * len(grads)
