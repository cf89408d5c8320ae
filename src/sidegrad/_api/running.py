"""The part of the wrapper that puts a step together, and runs the model in it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from sidegrad._api.following import FollowsModel
from sidegrad._api.greedy import GreedyStage, greedy_for, order_of_runs
from sidegrad._api.in_place import THROUGH_MODEL, ModelTap
from sidegrad._api.mappings import ByLayer, Weights
from sidegrad._api.ranks import Replicas
from sidegrad._api.sequentials import LooseRuns
from sidegrad._api.shortening import Reached
from sidegrad._api.signature import signature_of
from sidegrad._api.stages import Idle, Sizing, Statistics
from sidegrad._api.tap import Attachment, SequenceTap, Tap, own_forward
from sidegrad._compiled import parts
from sidegrad._compiled.frames import makes_cuda_graphs
from sidegrad._compiled.traced import TracedStep
from sidegrad._engine.call import Call, Compile
from sidegrad._engine.current import Current, Serving
from sidegrad._engine.log import Latest, Log
from sidegrad._engine.scale import NO_SCALE, Scale, checked_scale
from sidegrad._engine.site import Site, bare_site
from sidegrad._engine.sources import Source
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Options, Step
from sidegrad._isolation.partition import Partition
from sidegrad._isolation.stage import Isolation
from sidegrad._isolation.stepping import Purpose
from sidegrad._loop.clearing import Clearing
from sidegrad._loop.loop import loop_of_net
from sidegrad._protocol import state_of
from sidegrad._text import label
from sidegrad._torch import private
from sidegrad._torch.axis_tags import Tracking
from sidegrad._torch.capture import can_capture
from sidegrad._torch.compiling import (
    CAN_COMPILE,
    Compiler,
    break_graph,
    entry_point,
    never_compiled,
    repeatable,
    set_compiler,
)
from sidegrad._torch.modules import around, is_plain_sequential
from sidegrad._torch.recurrent import differentiable, stock_rnns
from sidegrad._torch.sizing import has_no_size
from sidegrad._torch.trial import trial


class Mode(NamedTuple):
    """How a call meets `torch.compile`. The entry point finds that out, and nothing else asks."""

    is_traced: bool = False  # whether one graph holds the whole step
    compile: Compile | None = None  # otherwise, what compiles the model and the objectives
    is_through_model: bool = False  # whether the model was called, so that its hooks have run


EAGER = Mode()


class Runner(FollowsModel):
    def __init__(
        self,
        model: nn.Module,
        sites: list[Site],
        weights: Weights,
        partition: Partition,
        in_place: bool,
        scale: Scale | None,
    ) -> None:
        super().__init__()
        self.training = model.training
        self.model = model
        objectives = {s.name: s.objective for s in sites if s.objective is not None}
        self.objectives = ByLayer("objective", objectives)
        rules = {site.name: site.rule for site in sites if site.rule is not None}
        self.feedback = ByLayer("feedback rule", rules)
        self._partition, self._is_rehearsed = partition, not partition.stepping()
        self._weights, self._sites = weights, sites
        self._greedy: list[str] | None = None  # the layers that `train_only` has selected
        self._order: list[str] | None = None  # in which the selected modules run
        self._scale = scale  # the default of each call
        self._rnns = stock_rnns(self.modules()) if partition.cuts else []
        self._may_skip = any(site.place.may_skip for site in sites)
        # In eval mode these run one fused kernel, and call no child unless a hook is registered.
        selected = {site.module for site in sites}
        self._fusing = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.TransformerEncoderLayer)
            and not selected.isdisjoint(list(layer.modules())[1:])
        ]
        self._rule_stages = list({r._stage: None for r in rules.values() if r._stage is not None})
        self._rules = {site.module: site.rule for site in sites if site.rule is not None}
        modules = dict(model.named_modules(remove_duplicate=False))
        self._outer = list({modules[name]: None for site in sites for name in around(site.name)})
        self._loose = [site for site in sites if site.place.may_run_in_pieces]
        self._batch_is_first = all(getattr(m, "batch_first", True) for m in model.modules())
        self._signature = signature_of(model, sites, partition.cuts)
        own = set(map(id, model.parameters()))
        self._sharing = [
            n for n, o in objectives.items() if not own.isdisjoint(map(id, state_of(o)))
        ]
        self._install(in_place, ended="")

    @property
    def local_sources(self) -> list[Source]:
        """Where the targets and masks come from, besides the whole `local_target`."""
        return list({id(each): each for site in self._sites for each in site.sources}.values())

    def _followers(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> list[nn.Module]:
        for source in self.local_sources:
            source._before_converting(convert)
        return self._teachers()

    def _teachers(self) -> list[nn.Module]:
        return list({model: None for source in self.local_sources for model in source.models})

    def _roots(self) -> list[nn.Module]:
        """All that a call may run."""
        return [self.model, self.objectives, self.feedback, *self._teachers()]

    def _has_new_heads(self) -> bool:
        return any(
            site.state.weight_to_trace is not None and site.state.is_new for site in self._sites
        )

    @entry_point
    def _forward(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        given: tuple[Any, ...],
        injects: bool,
        scale: Scale | None,
    ) -> Any:
        """One graph holds the whole step, or else the step is eager and compiles the model."""
        is_through_model = self._current.steps[-1] == THROUGH_MODEL
        if is_dynamo_compiling():
            if not CAN_COMPILE:
                raise RuntimeError("sidegrad cannot compile with this torch. Upgrade sidegrad.")
            if (torch.is_grad_enabled() or not injects) and self._has_new_heads():
                break_graph(
                    "The first call runs eagerly to initialize the heads. Call net.initialize(x, "
                    "local_target=y) before you compile."
                )
            if self._partition.cuts and (torch.is_grad_enabled() or self._greedy is not None):
                break_graph(
                    f"{label(next(iter(self._partition.cuts)))} is isolated, so its backward runs "
                    "during the forward pass, outside compiled graphs. Use fullgraph=False."
                )
            if self._attachment.is_in_place and (
                self._has_hidden_heads() or self._is_left_behind()
            ):
                break_graph(
                    "sidegrad must move the heads, or average their gradients, outside compiled "
                    "graphs. Use fullgraph=False."
                )
            mode = Mode(True, None, is_through_model)
            return self._run(Call(args, kwargs, *given), mode, injects, scale)
        compiler = set_compiler(None)
        try:
            if compiler is not None and self._partition.cuts and torch.is_grad_enabled():
                self._refuse_cuda_graphs(compiler)
            if compiler is not None and not self._compiles_in_parts:
                self._prepare_for_parts()
            compile = None if compiler is None else partial(self._attachment.frames.call, compiler)
            mode = Mode(False, compile, is_through_model)
            return self._run(Call(args, kwargs, *given), mode, injects, scale)
        except RuntimeError as error:
            if is_through_model:
                self._explain_devices(error, (args, kwargs))
            raise
        finally:
            set_compiler(compiler)

    def _refuse_cuda_graphs(self, compiler: Compiler) -> None:
        if makes_cuda_graphs(compiler) and any(map(can_capture, self.model.parameters())):
            raise RuntimeError(
                f"{label(next(iter(self._partition.cuts)))} is isolated, so its backward runs "
                'between compiled graphs, and with mode="reduce-overhead" their replays would '
                "overwrite its gradients. Use the default mode, or capture the step with "
                "torch.cuda.graph."
            )

    def _run(self, call: Call, mode: Mode, injects: bool, scale: Scale | None) -> Any:
        if self._attachment.is_in_place:
            self._follow_model()
        scale = self._scale if scale is None and injects else scale
        options: dict[str, Any] = {"scale": checked_scale(scale), "loop": self._loop}
        stages: list[Stage] = []
        if not torch.is_grad_enabled() and injects and self._greedy is None:
            return self._run_without_grad(call, mode)
        ddp = private.running_ddp() if torch.is_grad_enabled() else None
        may_idle = ddp is not None and (self._may_skip or any(map(Site.is_idle, self._sites)))
        if may_idle and not ddp.find_unused_parameters:  # type: ignore[union-attr]
            stages.append(Idle(self._sites, self._partition))
        if not mode.is_traced:
            self._refuse_sharded_heads()
            self._refuse_fsdp_around_model()
            self._loop.before_call()
            if ddp is not None and self._has_hidden_heads():
                self._refuse_own_optimizers()
                if self._replicas is None and self._unsized():
                    self._initialize(call)
                stages.append(self._replicas_in(ddp))
            is_new = [s for s in self._sites if s.state.untracked and s.state.weight is not None]
            if is_new and private.is_compiled(private.modules_in(self.model)):
                self._initialize(call)  # a checkpoint's recomputation would not be eager too
        if (
            self._partition.cuts
            and self.model.training
            and torch.is_grad_enabled()
            and not self._is_rehearsed
        ):
            self._initialize(call)  # so that any error comes before the first optimizer step
        if self._greedy is not None:
            if ddp is not None and not ddp.find_unused_parameters:
                raise RuntimeError(
                    f"train_only leaves all but the block of {label(self._greedy[0])} without "
                    "gradients. Use DistributedDataParallel(net, find_unused_parameters=True)."
                )
            if self._order is None:
                order = order_of_runs(self.model, self._sites, self._current, call)
                self._order = [site.name for site in order]
            greedy = greedy_for(self._greedy, self._order, self._partition.cuts)
            stage = GreedyStage(self.model, greedy.start, greedy.end)
            skipped = {site.name for site in self._sites} - greedy.running
            trained = greedy.trained if torch.is_grad_enabled() or not injects else ()
            weights = {site.name: site.state.weight for site in self._sites if site.name in trained}
            stages = [stage, *(each for each in stages if isinstance(each, Replicas))]
            mode = mode._replace(compile=None)
            options |= {"skipped": skipped, "weights": weights}
        return self._step(call, stages, self._latest, mode, injects=injects, **options)

    def _run_without_grad(self, call: Call, mode: Mode) -> Any:
        self._latest.clear()
        if self.training and (norms := Statistics.averaging(self.objectives)):
            if mode.is_traced:
                break_graph(
                    "update_bn runs the heads outside compiled graphs. Use fullgraph=False."
                )
            return self._step(call, [Statistics(norms)], Latest(), weights={}, at_hand=True)[0]
        return self._bare(call, mode)

    def _bare(self, call: Call, mode: Mode) -> Any:
        """The model's own output, for each view."""
        calls = self._split(call)
        with Serving(self._current, None):
            outputs = [self._call_model(each, mode) for each in calls]
        return outputs[0] if calls[0].view is None else tuple(outputs)

    def _split(self, call: Call) -> list[Call]:
        return call.split(self._batch_is_first)

    def _count_runs(self, call: Call) -> None:
        """Find the layers that run once, so that their blocks can be freed without waiting."""
        known = self._partition.runs_once
        if new := [
            s for s in self._sites if s.name not in known and s.joins(call.view is not None)
        ]:
            order = order_of_runs(self.model, self._sites, self._current, call)
            known |= {site.name: order.count(site) == 1 for site in new}

    def _step(
        self,
        call: Call,
        stages: Sequence[Stage],
        latest: Latest,
        mode: Mode = EAGER,
        rules: bool = True,
        cuts: bool = True,
        at_hand: bool = False,  # whether to read the masks that predictions need
        **options: Any,
    ) -> Any:
        """A step with these stages, and those that the net's own cuts and rules need."""
        stages, calls = list(stages), self._split(call)
        if at_hand:
            for each in calls:
                each.fetch_at_hand(self.local_sources)
        if not mode.is_traced:
            self._renew_taps()
        cuts = cuts and torch.is_grad_enabled() and len(self._partition.cuts) > 0
        if cuts:
            if calls[0].view is None:
                self._count_runs(call)
            purpose = Purpose.TRAINING if self.model.training else Purpose.EVALUATION
            if latest is not self._latest:
                purpose = Purpose.TRIAL
            scale = options.get("scale", NO_SCALE)
            stages.append(Isolation(self, self._partition, call, purpose, scale))
        if torch.is_grad_enabled() and rules:
            stages += [stage() for stage in self._rule_stages]
        if mode.compile is not None:
            options["evaluate"] = partial(parts.evaluate, mode.compile)
        sees_all = any(stage.sees_all for stage in stages)
        fixed = Options(
            self._current, torch.is_grad_enabled(), private.backward_id(), sees_all, cuts, **options
        )
        inputs = self._sites, calls, Log(latest), stages, fixed
        if mode.is_traced:
            return self._take(TracedStep(self._handle, *inputs), mode)
        step = Step(*inputs)
        if not (step.tracks or cuts):
            return self._take(step, mode)
        # A block's backward runs during this call, in whatever mode the model is.
        with differentiable(self._rnns) if cuts and self._rnns else nullcontext():
            if step.tracks:
                with never_compiled(), Tracking():
                    return self._take(step, mode._replace(compile=None))
            with repeatable():  # windows and float16 take more than one backward through a block
                return self._take(step, mode)

    def _take(self, step: Step, mode: Mode) -> Any:
        for call in step.calls:
            call.fetch(mode.compile)
        outputs = []
        for call in step.calls:
            step.begin_view(call)
            with Serving(self._current, step):
                if mode.is_traced and all(layer.training for layer in self._fusing):
                    output = self._model_for(mode)(*call.args, **call.kwargs)
                else:
                    output = self._call_model_in(step, mode)
            outputs.append(step.end_view(output))
        return step.finish(outputs[0] if step.call.view is None else tuple(outputs))

    def _call_model_in(self, step: Step, mode: Mode) -> Any:
        contexts = [each for each in [stage.around() for stage in step.stages] if each is not None]
        if any(site.place.may_skip for site in self._loose) and not mode.is_traced:
            contexts.append(never_compiled())  # a graph would hide the calls of their layers
            mode = mode._replace(compile=None)
        fusing = [layer for layer in self._fusing if not layer.training]
        if not (contexts or self._loose or fusing):
            return self._call_model(step.call, mode)
        with ExitStack() as undo:
            for context in contexts:
                undo.enter_context(context)
            for layer in fusing:
                undo.enter_context(layer.register_forward_pre_hook(_nothing))
            if mode.compile is None:
                for site in reversed(self._loose):  # inner ones end first
                    LooseRuns(site, step, undo)
            try:
                return self._call_model(
                    step.call, mode._replace(compile=None) if contexts else mode
                )
            except Reached as early:
                return early.output

    def _call_model(self, call: Call, mode: Mode) -> Any:
        is_prepared = mode.is_traced or self._compiles_in_parts
        if not is_prepared and private.is_compiled(self._outer):
            self._prepare_for_parts()
        if mode.compile is None:
            return self._model_for(mode)(*call.args, **call.kwargs)
        return mode.compile(None, _call, self._model_for(mode), call.args, call.kwargs)

    def _model_for(self, mode: Mode) -> Callable[..., Any]:
        return self._attachment.taps[-1].site.forward if mode.is_through_model else self.model

    def _refuse_sharded_heads(self) -> None:
        if self._sharing and private.holds_fsdp_unit(self):
            raise RuntimeError(
                f"The head of {label(self._sharing[0])} is a part of the model, which FSDP "
                "gathers only while the model itself runs it. Pass head=copy.deepcopy(head), or "
                "use DistributedDataParallel."
            )

    def _renew_taps(self) -> None:
        """Libraries of fused kernels replace a module's forward, and with it the tap."""
        attachment = self._attachment
        for i, tap in enumerate(attachment.taps):
            forward = vars(tap.site.module).get("forward")
            is_under_ours = attachment.is_in_place and tap.site.module is self.model
            if (
                getattr(forward, "__self__", None) is not tap
                and not is_under_ours
                and tap.is_replaced()
            ):
                attachment.taps[i] = tap.renewed()

    def _prepare_for_parts(self) -> None:
        """Get ready for a model whose parts are compiled one by one."""
        names = {outer for name in self._partition.cuts for outer in around(name)}
        with_cuts = set(map(self.model.get_submodule, (*names, *self._partition.cuts)))
        attachment = self._attachment
        for name in names:
            module = self.model.get_submodule(name)
            outer = attachment.taps[-1] if attachment.is_in_place and module is self.model else None
            forward = own_forward(module) if outer is None else outer.site.state.own_forward
            if is_plain_sequential(module) and forward is None:
                present = vars(module).get("forward")
                tap = SequenceTap(bare_site(name, self.model, module), attachment, with_cuts)
                attachment.taps.insert(0, tap)
                if outer is not None:
                    outer.site.state.own_forward, vars(module)["forward"] = tap, present
        self._compiles_in_parts = True

    def _unsized(self) -> list[str]:
        held = (*self.objectives.items(), *self.feedback.items())
        return [name for name, part in held if any(map(has_no_size, state_of(part)))]

    def _initialize(self, call: Call) -> None:
        modes = [False, True] if self._may_skip else [False]  # eval mode drops no layer
        for evaluating in modes:
            names = {*self._unsized(), *self._weights._active()}
            weights = {name: 1.0 for name in self.objectives if name in names}
            weights = weights if self._is_rehearsed else dict.fromkeys(self.objectives, 1.0)
            with trial(self._roots(), (call.args, call.kwargs), evaluating) as (args, kwargs):
                copy = Call(args, kwargs, call.local_target, call.withheld)
                self._step(copy, [Sizing()], Latest(), weights=weights)
        if not self._is_rehearsed:
            self._partition.build_optimizers(self._partition.groups(self, self.objectives))
            self._is_rehearsed = True

    def _keep_only(self, modules: set[nn.Module]) -> None:
        """Forget the layers that are not among `modules`, which the model has dropped."""
        for site in (site for site in self._sites if site.module not in modules):
            for each in (self.objectives, self.feedback, self._weights):
                each._forget(site.name)
            for known in (
                self._partition.cuts,
                self._partition.parameters,
                self._partition.optimizers,
            ):
                known.pop(site.name, None)
            self._rules.pop(site.module, None)
        self._attachment.taps = [tap for tap in self._attachment.taps if tap.site.module in modules]
        self._sites = [site for site in self._sites if site.module in modules]
        self._loose = [site for site in self._loose if site.module in modules]
        self._fusing = [layer for layer in self._fusing if layer in modules]
        self._outer = [module for module in self._outer if module in modules]

    def _install(self, in_place: bool, ended: str) -> None:
        self._current, self._latest = Current(self._rules), Latest()
        self._compiles_in_parts = False
        self._replicas = None
        self._loop = loop_of_net(self, self.model, self.objectives, self.feedback)
        self._make_handle()
        attachment = Attachment(self._current, self._loop, in_place, ended)
        if not ended:
            attachment.taps = [Tap(site, attachment) for site in self._sites]
        if in_place:
            attachment.taps.append(ModelTap(self, self.model, attachment))
            self._loop.clearing = Clearing()
        self._attachment = attachment

    def _make_handle(self) -> None:
        """A compiled backward can be given tensors alone, and finds the loop through this one."""
        like = next(self.model.parameters(), None)
        with torch.inference_mode(False):
            self._handle = torch.zeros(1, device=None if like is None else like.device)
        vars(self._handle)["loop"] = weakref.ref(self._loop)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        rebuilt = ("_current", "_latest", "_loop", "_handle", "_replicas")
        state = {key: value for key, value in state.items() if key not in rebuilt}
        return state | {"_attachment": (self._attachment.is_in_place, self._attachment.ended)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._install(*vars(self).pop("_attachment"))


def _call(model: Callable[..., Any], args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
    return model(*args, **kwargs)


def _nothing(*_: object) -> None:
    pass
