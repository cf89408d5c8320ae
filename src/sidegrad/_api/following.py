"""A trainer that holds only the model does not switch, move or wrap its heads. The wrapper does."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sidegrad._api.mappings import ByLayer
from sidegrad._api.ranks import Replicas
from sidegrad._api.tap import Attachment
from sidegrad._isolation.partition import Partition
from sidegrad._isolation.stepping import ONE_OPTIMIZER
from sidegrad._protocol import Objective, state_of
from sidegrad._reach.rule import Rule
from sidegrad._text import add_context, label
from sidegrad._torch import private, trees


class FollowsModel(private.Converts):
    model: nn.Module
    objectives: ByLayer[Objective]
    feedback: ByLayer[Rule]
    _attachment: Attachment
    _partition: Partition
    _handle: torch.Tensor  # on the device where the model was, when the heads were last moved
    _replicas: Replicas | None

    def _explain_devices(self, error: RuntimeError, arguments: object) -> None:
        """A replica of `nn.DataParallel` keeps the forward that runs the first device's model."""
        own = {tensor.device for tensor in self.model.parameters()}
        if any(not t.is_cpu and t.device not in own for t in trees.tensors(arguments)):
            add_context(
                error,
                "An input is on another device than the model. If nn.DataParallel has put it "
                "there: sidegrad does not support that. Use DistributedDataParallel.",
            )

    def _follow_model(self) -> None:
        if self.training != self.model.training:
            self.training, own = self.model.training, list(self.model.modules())
            for part in (*self.objectives.modules(), *self.feedback.modules()):
                if not any(part is module for module in own):
                    part.training = self.training
        if self._is_left_behind():
            before, after = self._handle.device, next(self.model.parameters()).device
            self._apply(lambda tensor: tensor.to(after) if tensor.device == before else tensor)

    def _is_left_behind(self) -> bool:
        first = next(iter(self.model.parameters()), None)
        return first is not None and first.device != self._handle.device

    def _has_hidden_heads(self) -> bool:
        is_around = self._attachment.is_in_place and private.running_ddp() is not None
        return is_around and (len(self._partition.stepping()) > 0 or len(self._own_tensors()) > 0)

    def _own_tensors(self) -> list[torch.Tensor]:
        _, parameters, buffers = private.contents(self.objectives, self.feedback)
        return parameters + buffers

    def _replicas_in(self, ddp: DistributedDataParallel) -> Replicas:
        tensors = private.contents(self.objectives, self.feedback)[1]
        if self._replicas is None or not self._replicas.serves(ddp, tensors):
            self._replicas = Replicas(ddp, tensors, self._own_tensors())
        return self._replicas

    def _refuse_own_optimizers(self) -> None:
        if names := self._partition.stepping():
            raise RuntimeError(
                f"{label(names[0])} has its own optimizer, which does not support "
                "DistributedDataParallel: it steps before the gradients are averaged. "
                f"Instead, {ONE_OPTIMIZER}"
            )

    def _refuse_fsdp_around_model(self) -> None:
        is_sharded = self._attachment.is_in_place and private.is_sharded_by_fsdp(self.model)
        if is_sharded and not private.is_sharded_by_fsdp(self):
            for name, objective in (*self.objectives.items(), *self.feedback.items()):
                if state_of(objective):
                    raise RuntimeError(
                        "FSDP is around the model, and so would not average the gradients of the "
                        f"head of {label(name)}. Attach without inplace=True and shard the "
                        "wrapper, or use DistributedDataParallel."
                    )
