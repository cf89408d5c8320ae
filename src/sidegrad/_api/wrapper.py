"""The module that `attach` returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._api.forwarding import Forwarding, yielding
from sidegrad._api.loading import STATE_FORMAT, refuse_misfits, undone_on_error
from sidegrad._api.mappings import Weight, Weights
from sidegrad._api.running import Runner
from sidegrad._api.selection import select
from sidegrad._isolation.stepping import ONE_OPTIMIZER
from sidegrad._protocol import Objective, state_of
from sidegrad._step.balance import Balance, Share
from sidegrad._step.log import Latest
from sidegrad._step.predictions import Predictions
from sidegrad._step.scale import Scale
from sidegrad._text import label, table
from sidegrad._torch import private
from sidegrad._torch.sizing import INITIALIZE


class Attached(
    Runner, Forwarding, private.NoDataParallel, private.ChecksDistribution, private.Converts
):
    """A model together with its local objectives. Build it with `sidegrad.attach`.

    `model` is the model itself, which stays ordinary when called directly. `objectives`,
    `weights` and `feedback` are mappings by layer name. The repr is a table of what is where.
    Other public attributes, such as `config` or `generate`, are read from the model.
    """

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.register_load_state_dict_pre_hook(refuse_misfits)

    def forward(
        self,
        *args: Any,
        local_target: Any = None,
        local_scale: Scale | None = None,
        return_local_loss: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Call the model with `args` and `kwargs`; the objectives get `local_target`.

        By default this returns the model's output, and a backward through it injects the local
        gradients, times `local_scale`. Pass there whatever factor you apply to the task's loss.

        With `return_local_loss=True` it returns `(output, local_loss)` and injects nothing. Add
        that weighted sum to your loss.
        """
        self._check_attached()
        if return_local_loss and local_scale is not None:
            raise ValueError(
                "local_scale applies to injection only, found it with return_local_loss=True. "
                "Leave it out, and scale the returned loss together with yours."
            )
        return self._forward(self._call(args, kwargs, local_target), local_scale, return_local_loss)

    @yielding
    def predict(self, *args: Any, local_target: Any = None, **kwargs: Any) -> dict[str | None, Any]:
        """One forward, without grad. Maps None to the model's output, and layers to their heads'.

        A layer appears if its objective has a method `predict(output)`, whatever its weight.
        """
        self._check_attached()
        names = {name: 1.0 for name, each in self.objectives.items() if hasattr(each, "predict")}
        call = self._call(args, kwargs, local_target)
        with torch.no_grad():
            return self._step(call, names, [Predictions(self._sourcing, call)], Latest())  # type: ignore[no-any-return]

    @yielding
    def initialize(self, *args: Any, local_target: Any = None, **kwargs: Any) -> None:
        """Size every head and feedback matrix by one trial call, whatever the weights.

        It also builds `optimizers`. Nothing else changes: not buffers, gradients, logged losses or
        any random state.
        """
        self._check_attached()
        for option in ("local_scale", "return_local_loss"):
            kwargs.pop(option, None)
        self._initialize(self._call(args, kwargs, local_target))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, but a state that does not fit leaves the net as it was."""
        with undone_on_error(self, state_dict, assign):
            return super().load_state_dict(state_dict, strict, assign)

    @property
    def weights(self) -> Weights:
        """Each objective's weight. Assign to an entry for a schedule; zero skips the objective.

        Assigning to `weights` itself sets all of them to one value, or those of a mapping's keys.
        """
        return self._weights

    @weights.setter
    def weights(self, weight: Weight | Mapping[Any, Weight]) -> None:
        layers = {site.name: site.module for site in self._sites if site.reach is not None}
        if isinstance(weight, Mapping):
            self._weights.update(select(layers, weight, "layer with an objective"))
        else:
            self._weights.update(dict.fromkeys(layers, weight))

    @yielding  # type: ignore[prop-decorator]
    @property
    def balance(self) -> dict[str, Balance]:
        """How `g` and the local gradient compared, in the last run of each layer with a `Share`."""
        return self._latest.balances()

    @property
    def losses(self) -> dict[str, Tensor]:
        """The latest step's local losses, unweighted and detached. Injection logs in backward."""
        return self._latest.by_layer()

    def block_parameters(self) -> dict[str | None, list[nn.Parameter]]:
        """The parameters of each isolated block, heads included, by the name of its last layer.

        The key None holds the rest. A shared parameter is listed once, under its first block.
        Blocks are read from the graph, so the net must have been called with grad enabled.
        """
        for name in (name for name in self._plan.cuts if name not in self._plan.parameters):
            raise RuntimeError(
                f"The block that ends at {label(name)} is known only from a call's graph. Call "
                "the net once with grad enabled; no backward is needed."
            )
        return self._plan.groups(self, self.objectives)

    @yielding  # type: ignore[prop-decorator]
    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """The optimizers of blocks that have their own, after `initialize` or the first step."""
        return self._plan.optimizers

    def remove(self) -> nn.Module:
        """Restore the model and return it. The wrapper cannot be called afterwards."""
        for tap in self._taps:
            tap.uninstall()
        self._taps.clear()
        self._removed = True
        return self.model

    def _followers(self) -> list[nn.Module]:
        return list({s._model: None for s in self._sourcing.sources if s._model is not None})

    def _before_ddp(self) -> None:
        for name in self._plan.stepping():
            raise RuntimeError(
                f"{label(name)} has an optimizer that steps in forward, before "
                f"DistributedDataParallel could average its gradients. {ONE_OPTIMIZER}"
            )
        for kind, parts in (("head", self.objectives), ("feedback matrix", self.feedback)):
            for name, part in parts.items():
                if any(map(is_lazy, state_of(part))):
                    raise RuntimeError(
                        f"The {kind} of {label(name)} has no size yet, so DistributedDataParallel "
                        f"cannot share it. {INITIALIZE} once before you wrap it."
                    )

    def _check_attached(self) -> None:
        if self._removed:
            raise RuntimeError("This wrapper was removed. Call the model itself, or attach again.")

    def __copy__(self) -> "Attached":
        raise TypeError("Two wrappers cannot share one model's layers. Use copy.deepcopy(net).")

    def get_extra_state(self) -> Tensor:
        """The format version. A tensor, so that the state holds nothing but tensors."""
        return torch.tensor(STATE_FORMAT)

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to keep: the format has been checked by now."""

    def __repr__(self) -> str:
        rows = [("layer", "objective", "weight", "reach", "feedback")]
        for site in (site for site in self._sites if site.reach or site.rule is not None):
            local = ("-", "-", "-")
            if site.reach is not None:
                w = self._weights[site.name]
                weight = f"share {w.fraction:g}" if isinstance(w, Share) else f"{w:g}"
                local = (_title(self.objectives[site.name]), weight, site.reach)
            rule = "-" if site.rule is None else _title(site.rule)
            rows.append((site.name or "(model)", *local, rule))
        removed = ", removed" if self._removed else ""
        return f"Attached({type(self.model).__name__}{removed})\n{table(rows)}"


def _title(objective: Objective) -> str:
    if isinstance(objective, nn.Module):
        return f"{type(objective).__name__}({' '.join(objective.extra_repr().split())})"
    return getattr(objective, "__name__", type(objective).__name__)
