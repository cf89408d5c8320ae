"""The module that `attach` returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._attach.call import Call, InjectingCall, ReturningCall
from sidegrad._attach.log import CallLog, Latest
from sidegrad._attach.mappings import Objectives, Weights
from sidegrad._attach.site import Site
from sidegrad._attach.tap import Current, Tap
from sidegrad._routing.injection import Scale, checked_scale
from sidegrad._routing.objective import Objective, Term
from sidegrad._torch_private import NoDataParallel

STATE_FORMAT = 1


class Attached(NoDataParallel):
    """A model together with its local objectives. Build it with `sidegrad.attach`.

    `model` is the model itself, which stays ordinary when called directly. `objectives` and
    `weights` are mappings by layer name. The repr is a table of what is attached where.
    """

    def __init__(
        self,
        model: nn.Module,
        sites: list[Site],
        objectives: Mapping[str, Objective],
        weights: Weights,
    ) -> None:
        super().__init__()
        self.training = model.training
        self.model = model
        self.objectives = Objectives(objectives)
        self._weights = weights
        self._sites = sites
        self._removed = False
        # In eval mode these run one fused kernel, and call no child unless a hook is registered.
        selected = {site.module for site in sites}
        self._fusing = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.TransformerEncoderLayer)
            and not selected.isdisjoint(list(layer.modules())[1:])
        ]
        self._install()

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
        call = self._begin(local_target, local_scale, return_local_loss)
        hooks = [
            layer.register_forward_pre_hook(lambda *_: None)
            for layer in self._fusing
            if call is not None and not layer.training
        ]
        self._current.calls.append(call)
        try:
            output = self.model(*args, **kwargs)
        finally:
            self._current.calls.pop()
            for hook in hooks:
                hook.remove()
        return output if call is None else call.finish(output)

    @property
    def weights(self) -> Weights:
        """Each objective's weight. Assign to an entry for a schedule; zero skips the objective."""
        return self._weights

    @property
    def losses(self) -> dict[str, Tensor]:
        """The latest step's local losses, unweighted and detached. Injection logs in backward."""
        return self._latest.by_layer()

    def remove(self) -> nn.Module:
        """Restore the model and return it. The wrapper cannot be called afterwards."""
        for tap in self._taps:
            tap.uninstall()
        self._taps.clear()
        self._removed = True
        return self.model

    def _begin(self, target: Any, scale: Scale | None, returning: bool) -> Call | None:
        if self._removed:
            raise RuntimeError("This wrapper was removed. Call the model itself, or attach again.")
        if returning and scale is not None:
            raise ValueError(
                "local_scale applies to injection only, found it with return_local_loss=True. "
                "Leave it out, and scale the returned loss together with yours."
            )
        scale = checked_scale(scale)
        if not returning and not torch.is_grad_enabled():
            return None
        terms = {
            site.name: Term(site.label, self.objectives[site.name], target, weight)
            for site in self._sites
            if (weight := self._weights[site.name]) != 0
        }
        log = CallLog(self._latest)
        return ReturningCall(terms, log) if returning else InjectingCall(terms, log, scale)

    def _install(self) -> None:
        self._current, self._latest = Current(), Latest()
        self._taps = [] if self._removed else [Tap(site, self._current) for site in self._sites]
        for tap in self._taps:
            tap.install()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {k: v for k, v in state.items() if k not in ("_current", "_latest", "_taps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._install()

    def __copy__(self) -> "Attached":
        raise TypeError("Two wrappers cannot share one model's layers. Use copy.deepcopy(net).")

    def get_extra_state(self) -> Tensor:
        """The format version. A tensor, so that the state holds nothing but tensors."""
        return torch.tensor(STATE_FORMAT)

    def set_extra_state(self, state: Tensor) -> None:
        """Refuse an unknown format. torch calls this before it loads any parameter."""
        if int(state) != STATE_FORMAT:
            raise ValueError(
                f"Expected a state of format {STATE_FORMAT}, found format {int(state)}. "
                "Upgrade sidegrad to load it."
            )

    def __repr__(self) -> str:
        rows = [("layer", "objective", "weight", "reach", "feedback")]
        for site in self._sites:
            objective, weight = _title(self.objectives[site.name]), self._weights[site.name]
            rows.append((site.name or "(model)", objective, f"{weight:g}", site.reach, "-"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        removed = ", removed" if self._removed else ""
        return "\n".join([f"Attached({type(self.model).__name__}{removed})", *lines])


def _title(objective: Objective) -> str:
    if isinstance(objective, nn.Module):
        return f"{type(objective).__name__}({' '.join(objective.extra_repr().split())})"
    return getattr(objective, "__name__", type(objective).__name__)
