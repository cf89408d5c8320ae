"""DistributedDataParallel around a model that is attached in place does not see its heads."""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sidegrad._engine.site import Site
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Step
from sidegrad._torch import private


class Replicas(Stage):
    """Broadcasts `tensors`, and has a DDP of its own average their gradients when `outer` does."""

    def __init__(
        self,
        outer: DistributedDataParallel,
        parameters: Sequence[Tensor],
        tensors: Sequence[Tensor],
    ) -> None:
        self.outer, self.tensors = weakref.ref(outer), parameters
        self.flags = [tensor.requires_grad for tensor in parameters]
        held = {id(tensor) for tensor in (*outer.parameters(), *outer.buffers())}
        own, group = [tensor for tensor in tensors if id(tensor) not in held], outer.process_group
        for tensor in own:
            values = tensor.detach().contiguous()
            dist.broadcast(values, dist.get_global_rank(group, 0), group)
            tensor.data.copy_(values)
        trained = [tensor for tensor in own if tensor.requires_grad]
        self.inner = (
            DistributedDataParallel(_Trained(trained), process_group=group) if trained else None
        )

    def serves(self, outer: DistributedDataParallel, tensors: Sequence[Tensor]) -> bool:
        is_same = list(map(id, tensors)) == list(map(id, self.tensors))
        return (
            is_same and self.outer() is outer and self.flags == [t.requires_grad for t in tensors]
        )

    def needs_eager(self, site: Site) -> bool:
        return False

    def finish(self, step: Step) -> None:
        if self.inner is not None and (outer := self.outer()) is not None:
            with nullcontext() if outer.require_backward_grad_sync else self.inner.no_sync():
                step.losses.append(self.inner())


class _Trained(nn.Module):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self) -> Tensor:
        """A zero whose backward comes last, so that all ranks reduce in one order."""
        zero: Tensor = _Zero.apply(*self.held)
        private.run_last(zero.grad_fn)
        return zero


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.zeros_like, ctx.parameters))
