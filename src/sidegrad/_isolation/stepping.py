"""Let each block's own optimizer step as soon as the block's gradient is complete."""

from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor, nn

from sidegrad._engine.scale import Scaling
from sidegrad._isolation.partition import Partition
from sidegrad._reach.merging import sum_of
from sidegrad._text import label
from sidegrad._toolkit.growing import add_new_parameters
from sidegrad._torch import private
from sidegrad._torch.precision import autocast_dtype

ONE_OPTIMIZER = "remove optimizer= from sg.Isolated, and use one optimizer for all blocks."


class Purpose(Enum):
    """What a call is made for."""

    TRAINING = auto()
    EVALUATION = auto()
    TRIAL = auto()  # it refuses what training would, and steps nothing


class Stepping:
    """One step's gradients on their way to the optimizers."""

    def __init__(self, partition: Partition, purpose: Purpose, scale: Scaling) -> None:
        self.partition, self.purpose, self.names = partition, purpose, set(partition.stepping())
        # Each parameter's layer, and that one's run.
        self.owners: dict[int, tuple[str | None, Hashable]] = {}
        self.pending: dict[str, dict[int, tuple[Tensor, Tensor]]] = {}
        self.factor = 1.0 if scale.factor is None else scale.factor
        if purpose is Purpose.EVALUATION:
            return
        if scale.model_loss is not None:  # no scaler multiplies a gradient that is used in forward
            if any(cut.window > 1 for cut in partition.cuts.values()):
                raise self._refusal(
                    partition.stepping()[0], "a ModelLoss with window > 1. Use window=1"
                )
        elif scale.has_scaler or isinstance(self.factor, Tensor):
            raise self._refusal(
                partition.stepping()[0],
                "a GradScaler, or a tensor as local_scale. Use bfloat16, and a Python float",
            )

    def steps(self, name: str) -> bool:
        return self.purpose is Purpose.TRAINING and name in self.names

    def claim(self, name: str | None, run: Hashable, parameters: Iterable[Tensor]) -> None:
        """Note what a block trains. With None, it is what follows the last cut."""
        for parameter in parameters:
            first, first_run = self.owners.setdefault(id(parameter), (name, run))
            if first == name and first_run != run and name in self.names:
                raise RuntimeError(
                    f"{label(name)} runs more than once, and its own optimizer steps after each "
                    "run. With window > 1, a later backward would then use the changed weights. "
                    f"Use window=1. Or {ONE_OPTIMIZER}"
                )
            if first is not None and first != name and (stepping := self.names & {first, name}):
                other = "what follows the last cut" if name is None else f"that of {label(name)}"
                raise RuntimeError(
                    f"The block of {label(first)} shares a parameter of shape "
                    f"{tuple(parameter.shape)} with {other}, so the optimizer of "
                    f"{label(min(stepping))} would step it too early, or twice. "
                    f"Instead, {ONE_OPTIMIZER}"
                )

    def check(self, name: str, output: Tensor) -> None:
        """Refuse what would make the step at this cut wrong."""
        if self.purpose is not Purpose.EVALUATION and name in self.names:
            if private.saving_is_hooked():
                raise self._refusal(
                    name,
                    "a checkpoint around it, since that would recompute with the new weights. "
                    "Move the checkpoint inside the block",
                )
            if torch.float16 in (output.dtype, autocast_dtype(output)):
                raise self._refusal(name, "float16. Use bfloat16")

    def refuse_eval_mode(self, name: str, carrier: Tensor) -> None:
        """Make a backward raise that would bring this block gradients which no step uses."""
        is_off = not isinstance(self.factor, Tensor) and self.factor == 0
        if self.purpose is Purpose.EVALUATION and name in self.names and not is_off:
            carrier.register_hook(partial(_refuse_eval_mode, name))

    def absorb(
        self, ends: Sequence[Tensor], grads: Sequence[Tensor | None], *, scaled: bool
    ) -> list[Tensor | None]:
        """Keep the gradients that belong to a block's own optimizer. Returns the others."""
        left = list(grads)
        for i, (end, grad) in enumerate(zip(ends, grads, strict=True)):
            name, _ = self.owners.get(id(end), (None, None))
            if grad is not None and name is not None and self.steps(name):
                grad = grad if scaled or self.factor == 1 else grad * self.factor
                kept = self.pending.setdefault(name, {})
                kept[id(end)] = end, sum_of(kept.get(id(end), (None, None))[1], grad)  # type: ignore[assignment]
                left[i] = None
        return left

    def step(self, name: str) -> None:
        if not (kept := self.pending.pop(name, None)):
            return
        parameters = [parameter for parameter, _ in kept.values()]
        if name not in self.partition.optimizers:  # the block was frozen or skipped until now
            self.partition.build_optimizers({name: parameters})  # type: ignore[dict-item]
        optimizer = self.partition.optimizers[name]
        if not {id(p) for group in optimizer.param_groups for p in group["params"]} >= kept.keys():
            add_new_parameters(optimizer, nn.ParameterList(parameters))
        optimizer.zero_grad()
        is_finite = _is_finite([grad for _, grad in kept.values()])
        if is_finite.is_cpu and not is_finite:
            return
        while kept:
            parameter, grad = kept.popitem()[1]
            if not is_finite.is_cpu:  # skipping the step would need a host sync
                grad = grad.where(is_finite.to(grad.device), 0) if not grad.is_sparse else grad
            if (
                private.is_hooked(parameter)
                or grad.is_sparse
                or grad.stride() != parameter.stride()
            ):
                parameter.backward(grad)  # runs its hooks, and gives it the parameter's layout
            else:  # an optimizer may write to it, and one tensor may be the gradient of two
                shared = any(private.base(grad) is private.base(g) for _, g in kept.values())
                parameter.grad = grad.clone() if shared else grad
        optimizer.step()
        optimizer.zero_grad()
        torch.clear_autocast_cache()

    def _refusal(self, name: str, what: str) -> RuntimeError:
        return RuntimeError(
            f"{label(name)} has its own optimizer, which does not support {what}. Or "
            f"{ONE_OPTIMIZER}"
        )


def _refuse_eval_mode(name: str, grad: Tensor | None) -> None:
    if grad is not None:
        raise RuntimeError(
            f"{label(name)} has its own optimizer, which steps only in train mode, so this "
            "backward in eval mode would not train it. Call net.train(). To freeze BatchNorm "
            "alone, then call eval() on each BatchNorm layer of the model."
        )


def _is_finite(grads: list[Tensor]) -> Tensor:
    """One bad batch must not ruin the weights before the user has seen a loss."""
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    return torch.nn.utils.get_total_norm(values, torch.inf).isfinite()
