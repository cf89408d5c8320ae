"""The module that `attach` returns."""

from collections.abc import Callable, Mapping
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._api.loading import STATE_FORMAT, refuse_bare_keys, refuse_misfits, undone_on_error
from sidegrad._api.mappings import Weights
from sidegrad._api.running import Runner
from sidegrad._api.selection import select
from sidegrad._api.shortening import shortened
from sidegrad._api.stages import Predictions
from sidegrad._api.tap import Bypass
from sidegrad._compiled.tracing import may_start_eagerly, while_tracing
from sidegrad._engine.call import Call
from sidegrad._engine.current import Serving
from sidegrad._engine.log import Latest
from sidegrad._engine.scale import Scale
from sidegrad._engine.share import Balance, Share, Weight, balance_of
from sidegrad._engine.site import Site
from sidegrad._protocol import Objective, count_of, state_of
from sidegrad._text import label, nearest, table
from sidegrad._torch import private
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.sizing import INITIALIZE
from sidegrad.integrations._deepspeed import refuse_zero_3
from sidegrad.integrations._timm import RENAMING
from sidegrad.integrations._transformers import REPLACED_FORWARD, without_adapters

_EAGER = "net.predict and net.initialize run outside compiled graphs. Use fullgraph=False."


class Attached(Runner, private.NoDataParallel, private.ChecksDistribution):
    """A model together with its local objectives. Build it with `sidegrad.attach`.

    `model` is the model itself. Without `inplace`, it stays ordinary when called directly.
    `objectives`, `weights` and `feedback` are mappings by layer name. The repr is a table.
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
        local_portions: Mapping[str, Any] | None = None,
        local_arguments: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call the model with `args` and `kwargs`; the objectives get `local_target`.

        If an argument is `Views`, the model runs on each, and its output is a tuple.

        By default this returns the model's output, and a backward through it injects the local
        gradients, times `local_scale`. Without that, an optimizer step may use one such backward.
        It is a number, a tensor, a `GradScaler`, or a tuple of those, whose items are multiplied.
        For a model that returns its own loss, it may be a `ModelLoss`.

        With `return_local_loss=True` it returns `(output, local_loss)` and adds no gradient itself.
        Add that weighted sum to your loss.

        `local_portions` multiplies each layer's gradient by this batch's portion of an accumulated
        step, which is its share of what `count_local` gives. `local_arguments` are keywords that
        `Argument` may read, but that the model does not get.
        """
        self._check_attached()
        if "_is_reached" in self.__dict__:
            self._is_reached = True
        if return_local_loss and local_scale is not None:
            raise ValueError(
                "local_scale applies to injection only, found it with return_local_loss=True. "
                "Leave it out, and scale the returned loss together with yours."
            )
        if torch.compiler.is_dynamo_compiling():
            # After a graph break, torch reuses the code for any wrapper that passes the guards so
            # far. So the guards must cover everything that can cause a break.
            is_training = torch.is_grad_enabled() or return_local_loss
            while_tracing(_before_tracing, self, is_training)
            _ = self._signature == "", is_training and self._has_new_heads()
        given = local_target, local_arguments, local_portions
        return self._forward(args, kwargs, given, not return_local_loss, local_scale)

    @uncompiled(_EAGER)
    def predict(self, *args: Any, local_target: Any = None, **kwargs: Any) -> dict[str | None, Any]:
        """One forward, without grad. Maps None to the model's output, and layers to their heads'.

        A layer appears if its objective has a method `predict(output)`, whatever its weight. If
        several terms of a `WeightedSum` predict, each has the key `<layer>/<term>`, and the layer's
        own key has the first. With `Views`, each value is a tuple.
        """
        self._check_attached()
        call, predictions = Call(args, kwargs, local_target), Predictions()
        with torch.no_grad():
            self._step(call, [predictions], Latest(), weights={}, at_hand=True)
        views = predictions.views
        if self._split(call)[0].view is None:
            return views[0]
        return {name: tuple([view.get(name) for view in views]) for name in views[0]}

    def train_only(self, name: Any) -> None:
        """Train only the isolated block that ends at the layer `name`. None ends that.

        `name` is a key as in `attach`, and may select several blocks that follow each other. A
        loss also trains the earlier blocks in its window. Those before them run in eval mode and
        without grad, and later ones do not run. A call returns the last block's prediction, or
        else its output. Any backward through that trains the blocks by their own objectives alone.
        """
        self._check_attached()
        if name is None:
            self._greedy = None
            return
        layers = {site.name: site.module for site in self._sites if site.reach is not None}
        names = list(select(layers, {name: None}, "layer with an objective"))
        if others := [each for each in names if each not in self._partition.cuts]:
            raise ValueError(
                f"train_only needs the last layer of an isolated block, and {label(others[0])} is "
                'not isolated. Attach it with reach="isolated".'
            )
        self._greedy = names

    def cut_at(self, name: str) -> nn.Module:
        """A copy of the model that runs as far as that layer, and returns its head's prediction.

        It takes the model's arguments, has nothing of the wrapper in it, and passes `torch.export`.
        """
        return shortened(self._site(name))

    def metrics(self) -> dict[str, Tensor]:
        """The latest call's losses and weights, as detached scalars for a logger. Call it after
        backward.

        The keys are `loss/<layer>` and `weight/<layer>`. A `Share` has `share/<layer>` in place of
        the weight, and `balance/<layer>/<field>`. A `WeightedSum` adds `loss/<layer>/<term>`. The
        model itself is the layer `model`. After a call under `no_grad` it is empty.
        """
        found = {f"loss/{name or 'model'}": loss for name, loss in self.losses.items()}
        if not self._latest.is_bare:
            for name, weight in self._weights.items():
                kind, value = (
                    ("share", weight.fraction) if isinstance(weight, Share) else ("weight", weight)
                )
                found[f"{kind}/{name or 'model'}"] = torch.as_tensor(value).detach().float()
        for name in self.losses:
            terms = getattr(self.objectives[name], "_term_losses", ())
            found |= {f"loss/{name or 'model'}/{i}": loss for i, loss in enumerate(terms)}
        for name, balance in self.balance.items():
            found |= {f"balance/{name or 'model'}/{k}": v for k, v in balance._asdict().items()}
        return {key: value.clone() for key, value in found.items()}  # a replay would overwrite them

    def _site(self, name: str) -> Site:
        sites = {site.name: site for site in self._sites if site.objective is not None}
        if name not in sites:
            raise ValueError(
                f"Expected the name of a layer with an objective, found {name!r}. Nearest names: "
                f"{nearest(str(name), sites)}."
            )
        return sites[name]

    def count_local(self, *args: Any, local_target: Any = None, **kwargs: Any) -> dict[str, Any]:
        """How many things each loss would be a mean over, in this call. The model does not run.

        None means the samples. An objective with several terms gives a list.
        """
        call = self._split(Call(args, kwargs, local_target))[0]
        call.fetch_at_hand(self.local_sources)
        return {
            s.name: count_of(s.objective, call.read(s.inputs.target), _mask_of(s, call))
            for s in self._sites
            if s.objective is not None
        }

    @uncompiled(_EAGER)
    def initialize(self, *args: Any, local_target: Any = None, **kwargs: Any) -> None:
        """Initialize every head and feedback matrix by one trial call, whatever the weights.

        It also builds `optimizers`. Nothing else changes: not buffers, gradients, logged losses or
        any random state.
        """
        self._check_attached()
        for option in ("local_scale", "return_local_loss", "local_portions"):
            kwargs.pop(option, None)
        self._initialize(Call(args, kwargs, local_target, kwargs.pop("local_arguments", None)))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, but a state that does not fit leaves the net as it was."""
        refuse_bare_keys(self.model, state_dict)
        self._loop.sums.forget_weights()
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

    @property
    def balance(self) -> dict[str, Balance]:
        """How `g` and the local gradient compared, in the last run of each layer with a `Share`."""
        logged = self._latest.balances.items()
        return {
            name: balance_of(values, scale.value) for name, (values, scale) in logged if len(values)
        }

    @property
    def losses(self) -> dict[str, Tensor]:
        """The latest call's local losses, unweighted and detached. Injection logs in backward."""
        return self._latest.by_layer()

    def block_parameters(self) -> dict[str | None, list[nn.Parameter]]:
        """The parameters of each isolated block, heads included, by the name of its last layer.

        The key None holds the rest. A shared parameter is listed once, under its first block.
        Blocks are read from the graph, so the net must have been called with grad enabled.
        """
        if unknown := [n for n in self._partition.cuts if n not in self._partition.parameters]:
            raise RuntimeError(
                f"The block that ends at {label(unknown[0])} is known only from the graph of a "
                f"call that runs it with grad. {INITIALIZE} first, which runs all blocks."
            )
        return self._partition.groups(self, self.objectives)

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """The optimizers of blocks that have their own, after `initialize` or the first step."""
        return self._partition.optimizers

    @property
    def steps_in_forward(self) -> list[str]:
        """The layers whose blocks have an optimizer of their own, or are to get one."""
        return self._partition.stepping()

    def remove(self) -> nn.Module:
        """Restore the model and return it. The wrapper cannot be called afterwards."""
        self._attachment.end("was removed")
        return self.model

    def _after_converting(self) -> None:
        self._weights._follow_model()
        self._make_handle()

    def __getattr__(self, name: str) -> Any:
        """Public names go on to the model, except for its parameters, buffers and modules."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "model":
                raise
            held = any(name in registry for registry in private.registries(self.model))
            if held or not hasattr(self.model, name):
                raise
        value = getattr(self.model, name)
        if not isinstance(value, MethodType):
            return value

        @wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            with Serving(self._current, Bypass(name)):
                result = value(*args, **kwargs)
            return RENAMING[name](result) if name in RENAMING else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        model = private.child(self, "model") if "_attachment" in vars(self) else None
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if model is not None and not is_own:
            refuse_zero_3(name)
            held = any(name in each for each in (vars(model), *private.registries(model)))
            fixes = ["net.weights for the objectives"] * (name == "weight")
            if fixes := fixes + [f"net.model.{name} for the model"] * held:
                raise AttributeError(
                    f"Assigning to net.{name} would change nothing. Set {', or '.join(fixes)}."
                )
        super().__setattr__(name, value)
        if name == "forward" and model is not None:
            if "_is_reached" not in vars(self):
                self.register_forward_hook(_refuse_unreached)
            self._is_reached = False

    def _get_name(self) -> str:
        """Trainers read this to learn what kind of model they have."""
        return str(without_adapters(self.model)._get_name())

    def _before_ddp(self) -> None:
        self._refuse_own_optimizers()
        for kind, parts in (("head", self.objectives), ("feedback matrix", self.feedback)):
            for name, part in parts.items():
                if any(map(is_lazy, state_of(part))):
                    raise RuntimeError(
                        f"The {kind} of {label(name)} is not initialized yet, so "
                        f"DistributedDataParallel cannot broadcast it. {INITIALIZE} once before "
                        "you wrap it."
                    )

    def _check_attached(self) -> None:
        if self._attachment.ended:
            raise RuntimeError(
                f"This wrapper {self._attachment.ended}. Call the model itself, or use the wrapper "
                "of another attach. For two objectives on one layer, use "
                "sg.objectives.WeightedSum((1, first), (1, second))."
            )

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
                weight = f"share {float(w.fraction):g}" if isinstance(w, Share) else f"{float(w):g}"
                local = (_title(self.objectives[site.name]), weight, site.reach)
            rule = "-" if site.rule is None else _title(site.rule)
            rows.append((site.name or "(model)", *local, rule))
        removed = ", removed" if self._attachment.ended else ""
        return f"Attached({type(self.model).__name__}{removed})\n{table(rows)}"


def _before_tracing(net: Callable[[], Attached], is_training: Callable[[], bool]) -> None:
    """Heads are initialized during tracing, unless an eager call lets torch reuse a graph."""
    if is_training() and not may_start_eagerly(Attached.forward):
        for site in net()._sites:
            if site.state.weight is not None:
                site.state.note_call(has_run=False)


def _refuse_unreached(net: Attached, *_: Any) -> None:
    """Trainers wrap a model's forward, which is fine, or put their own in its place."""
    is_reached = net._is_reached or net._loop.was_captured  # then a replay does its work
    if not is_reached and torch.is_grad_enabled() and len(net.objectives):
        raise RuntimeError(
            "Something has replaced the wrapper's forward with one that goes straight to the "
            f"model, so the objective of {label(next(iter(net.objectives)))} never runs. "
            f"{REPLACED_FORWARD}"
        )


def _mask_of(site: Site, call: Call) -> Any:
    _, mask, is_optional = site.inputs
    applies = mask is not None and (site.state.has_checked_mask or not is_optional)
    return call.read(mask) if applies else None


def _title(objective: Objective) -> str:
    if isinstance(objective, nn.Module):
        return f"{type(objective).__name__}({' '.join(objective.extra_repr().split())})"
    return getattr(objective, "__name__", type(objective).__name__)
