"""What a step checks of its layers and masks."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from sidegrad._engine.call import Call, RunIndex
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site
from sidegrad._engine.sources import Source, key_of
from sidegrad._masks import flags_of, padding_for
from sidegrad._text import add_context, label
from sidegrad._torch import private, trees
from sidegrad._torch.capture import is_capturing
from sidegrad._torch.modules import remember
from sidegrad.integrations._transformers import FUSED_OUTPUT

SENDS_NOTHING = (
    'so with reach="layer" its objective would send the model no gradient. Pass reach="upstream", '
    "or select its parent module. To measure the layer without training it, use "
    "sg.objectives.Probe."
)


class Pending(Protocol):
    """What the checks read of a local loss."""

    site: Site
    versions: Sequence[tuple[Tensor, int]]


class Ended(Protocol):
    """What the checks read of a step whose model has returned."""

    sites: list[Site]
    calls: Sequence[Call]
    runs: list[dict[str, int]]
    totals: dict[str, int]

    @property
    def pending(self) -> Mapping[int, Pending]: ...

    def weight_of(self, site: Site) -> object: ...


def refuse_no_grad(site: Site) -> None:
    raise RuntimeError(
        f"{site.label} ran without grad, so its {site.purpose} would be lost. If it is inside a "
        f"checkpoint, pass use_reentrant=False. If it is under no_grad(), {_how_to_skip(site)}."
    )


def refuse_share_of_layer(site: Site) -> None:
    if site.needs.wants_layer:
        raise ValueError(
            f"{site.label} has a Share, which scales the gradient at its output, but its "
            "objective has a parameter `layer`, and so may send gradients straight to the "
            "weights. Pass weight=1.0 for this layer."
        )
    if not all(source._detaches for source in site.sources):
        raise ValueError(
            f"{site.label} has a Share, which scales the gradient at its output alone, and a "
            "target with detach=False. Pass weight=1.0 for this layer."
        )


def refuse_useless(run: Run, call: Call, injects: bool) -> None:
    """Refuse an objective whose input needs no gradient, unless that is plainly meant."""
    site = run.site
    if not run.had_grad or private.transforms_active():
        return
    if site.needs.sends_nothing and not site.needs.wants_layer:
        return
    site.refuse_adapters()
    if not any(p.requires_grad for p in site.model.parameters()):  # the model is frozen as a whole
        if run.is_cut_off and not injects:
            raise RuntimeError(
                f'The net is frozen, so with reach="layer" the loss of {site.label} would send no '
                'gradient to the input that requires one. Pass reach="upstream" to attach.'
            )
        return
    if run.is_cut_off:
        raise RuntimeError(f"{site.label} has no parameter to train, {SENDS_NOTHING}")
    heads = site.objective.parameters() if isinstance(site.objective, nn.Module) else ()
    targets = trees.tensors(call.read(site.inputs.target))
    if not any(tensor.requires_grad for tensor in (*heads, *targets)):
        raise RuntimeError(
            f"The objective of {site.label} trains nothing: every parameter that it reaches is "
            f'frozen, and it has no head. Unfreeze them, or set net.weights["{site.name}"] = 0 '
            'until you do. With reach="upstream" it also trains earlier layers. To measure the '
            "layer, use sg.objectives.Probe."
        )


def check_sites(step: Ended) -> str:
    """Returns a layer, if any, within whose objective a loss halves its one run into two views."""
    stacked = ""
    for site in step.sites:
        site.refuse_adapters()
        if site.name not in step.totals and not site.place.may_skip:
            if site.rule is not None or step.weight_of(site) is not None:
                _refuse_absent(site)
        elif site.needs.hides_views and step.weight_of(site) is not None:
            _refuse_hidden_views(site, step.totals.get(site.name, 0))
            stacked = site.label
    return stacked


def _refuse_absent(site: Site) -> None:
    site.refuse_replaced()
    what = "an objective" if site.rule is None else "a feedback rule"
    if site.place.is_output_layer:
        raise RuntimeError(f"{site.label} has {what} but never ran in this call. {FUSED_OUTPUT}")
    raise RuntimeError(
        f"{site.label} has {what} but never ran in this call. If the model "
        "drops it at random, pass may_skip=True to attach. If its parent uses its weights "
        "directly, as MultiheadAttention does with out_proj, select the parent. If you "
        f"compiled the model, attach before that. Otherwise {_how_to_skip(site)}."
    )


def _how_to_skip(site: Site) -> str:
    if site.changes_task_gradient:
        return "leave it out of the selection"
    return f'set net.weights["{site.name}"] = 0 or select another module'


def _refuse_hidden_views(site: Site, runs: int) -> None:
    if runs > 1:
        raise RuntimeError(
            f"{site.label} ran {runs} times, but its objective gets each run by itself, and a loss "
            "within it would take the halves of that for two views. Give your objective "
            "joins_runs = True, and pass the tuple of outputs on. If each run holds two stacked "
            "views, give the inner loss views=2."
        )


def refuse_new_logits(outputs: list[tuple[Site, Any]], returned: list[Tensor]) -> None:
    """`outputs` are those of layers with a default head for logits, or weak references to them."""
    for site, held in outputs:
        output = held if isinstance(held, Tensor) else held()
        if any(output is tensor for tensor in returned):
            for head in site.needs.logit_heads:
                head.refuse_model_output(site.label)


def refuse_unfit_targets(step: Ended) -> None:
    """Refuse a target that has not one value for each run, or is no longer as it was."""
    for site in step.sites:
        if site.sources and step.weight_of(site) is not None:
            _refuse_other_counts(site, step)
    for loss in step.pending.values():
        for tensor, version in loss.versions:
            if private.version(tensor) != version:
                raise RuntimeError(
                    f"{loss.site.label}: its target or its mask was changed in place while the "
                    "model ran. Pass a copy, as in local_target=y.clone()."
                )


def check_swaps(site: Site, calls: Sequence[Call]) -> None:
    """A source with `swap_views` pairs the samples of two views."""
    for source in site.sources:
        if source._swaps_views and len(calls) != 2:
            raise ValueError(
                f"{site.label} takes {source} with swap_views=True, which needs two views, found "
                f"{len(calls)}. Call net(sg.Views(a, b))."
            )
        if source._swaps_views and (sizes := calls[0].unequal_sizes):
            raise ValueError(
                f"{site.label} takes {source} with swap_views=True, which needs views of the same "
                f"samples, found the batch sizes {sizes}. Leave out swap_views."
            )


def refuse_missing(site: Site, call: Call, index: RunIndex) -> None:
    """Refuse a run whose loss is needed now, if its target or its mask is not there."""
    if (source := call.missing(site.sources, index)) is None:
        return
    runs = f"at least {source._index(index) + 1}"
    raise _other_count(site, source, len(call.runs_of(source)), runs)


def _too_late(site: Site, source: Source) -> RuntimeError:
    return RuntimeError(
        f"{site.label} is isolated, and used the first output of {source} for several of its runs, "
        "but that then ran again. Call the two in the same order each time."
    )


def _refuse_other_counts(site: Site, step: Ended) -> None:
    for call, runs in zip(step.calls, step.runs, strict=True):
        whole = RunIndex(runs.get(site.name, 0), step.totals.get(site.name, 0))
        if not whole.in_view:
            continue
        for source in site.sources:
            count, wanted = len(call.runs_of(source)), source._index(whole)
            if not count and source.layer is not None:
                raise RuntimeError(
                    f"{site.label} takes its target from {label(source.layer)}, which never ran in "
                    "this call. Name a module that the model calls."
                )
            if count != wanted and not source._serves_all(count):
                raise _other_count(site, source, count, str(wanted))
            if count > 1 and key_of(source) in call.reused:  # each run came too late for its own
                raise _too_late(site, source)
            source._check_runs(site.label, wanted)


def _other_count(site: Site, source: Source, count: int, runs: str) -> RuntimeError:
    ran = "once" if runs == "1" else f"{runs} times"
    if not source._serves_all(1):
        return RuntimeError(
            f"{site.label} ran {ran}, but takes {source}, which has {count} items. Pass "
            "one for each run, counted over all views."
        )
    return RuntimeError(
        f"{site.label} ran {ran}, but takes its target from {source}, which ran {count} times. "
        "Name a module that runs equally often, or once, such as its parent."
    )


def mask_for(site: Site, mask: Any, output: object) -> dict[str, Any]:
    """The keyword `mask`, if the site's mask applies to this output."""
    if site.inputs.mask_is_optional and mask is not None:
        mask = padding_for(mask, trees.tensors(output), site.label)
    try:
        for part in trees.tensors(mask):
            flags_of(part, may_wait=not site.state.has_checked_mask and not is_capturing(part))
    except ValueError as error:
        add_context(error, f"It is the mask of {site.label}, from {site.inputs.mask}.")
        raise
    remember(site.state, "has_checked_mask", mask is not None)
    return {} if mask is None and site.inputs.mask_is_optional else {"mask": mask}
