"""The route of direct feedback: from the model's output straight to activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sidegrad._autograd.precision import autocast_off


def project_back(
    output: Tensor, activations: Sequence[Tensor], matrices: Sequence[Tensor]
) -> Tensor:
    """A copy of `output`. Its gradient e goes on, and each activation also gets e B."""
    projected: Tensor = _Project.apply(output, *activations, *matrices)
    return projected


class _Project(torch.autograd.Function):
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
