"""Run a model only as far as one of its layers."""

import copy
from typing import Any

import torch
from torch import nn

from sidegrad._api.tap import own_forward
from sidegrad._engine.call import Call
from sidegrad._engine.site import Site
from sidegrad._engine.sources import Source, Sources, each_of
from sidegrad._masks import padding_for
from sidegrad._protocol import (
    Pick,
    call_in_precision,
    keywords_of,
    part_of,
    predictors_of,
    state_of,
)
from sidegrad._text import label
from sidegrad._torch import private, trees
from sidegrad._torch.modules import is_plain_sequential
from sidegrad._torch.sizing import INITIALIZE, has_no_size


class Reached(Exception):
    """Ends the model's forward."""

    def __init__(self, output: Any) -> None:
        self.output = output


def stop(module: nn.Module, inputs: object, output: object) -> None:
    """A forward hook."""
    raise Reached(output)


def shortened(site: Site) -> nn.Module:
    objective: Any = site.objective
    if not predictors_of(objective):
        raise TypeError(
            f"The objective of {site.label} has no method predict, so cut_at has no head to end "
            "the model with. Attach sg.objectives.CrossEntropy or Probe to this layer, or add "
            "predict(output) to your objective."
        )
    if any(map(has_no_size, state_of(objective))) or site.has_yet_to_run():
        raise RuntimeError(f"The head of {site.label} is not initialized yet. {INITIALIZE} first.")
    is_masked = site.inputs.mask is not None and "mask" in keywords_of(objective.predict)
    mask = site.inputs.mask if is_masked else None
    if any(source.layer is not None or source.models for source in each_of(mask)):
        raise ValueError(
            f"The mask of {site.label} comes from {mask}, which the cut model cannot read. Take it "
            "from an argument of the model, or use net.predict."
        )
    model, head = copy.deepcopy((site.model, objective))
    _drop_later(model, site.name)
    for module in (module for module in model.modules() if own_forward(module) is None):
        vars(module).pop("forward", None)  # where a tap was
    return CutModel(model, site.name, head, site.pick, mask, site.inputs.mask_is_optional)


class CutModel(nn.Module):
    """`model` as far as the layer `name`, and then the prediction of `head`."""

    def __init__(
        self,
        model: nn.Module,
        name: str,
        head: Any,
        pick: Pick | None,
        mask: Sources,
        optional: bool,
    ) -> None:
        super().__init__()
        self.training, self.model, self.head = model.training, model, head
        self.name, self.pick, self.mask, self.mask_is_optional = name, pick, mask, optional
        self.traced: list[Any] = []
        model.get_submodule(name).register_forward_hook(self._note, prepend=True)

    def forward(self, *args: object, **kwargs: object) -> Any:
        call, keywords = Call(args, kwargs, None), {}
        if self.mask is not None:
            call.fetch_at_hand(each_of(self.mask))
            if (mask := call.read(self.mask)) is not None:
                keywords["mask"] = mask
            elif not self.mask_is_optional:
                raise TypeError(
                    f'The head of layer "{self.name}" needs its mask, from {self.mask}.'
                )
        output = part_of(self._output(args, kwargs), self.pick)
        if self.mask_is_optional and keywords:
            mask = padding_for(keywords["mask"], trees.tensors(output), label(self.name))
            keywords = {} if mask is None else keywords
        if keywords and isinstance(self.mask, Source):
            self.mask._check_meaning(call, label(self.name))
        return call_in_precision(self.head, self.head.predict, output, **keywords)

    def _output(self, args: Any, kwargs: Any) -> Any:
        try:
            self.model(*args, **kwargs)
        except Reached as early:
            return early.output
        if not self.traced:
            raise RuntimeError(f'The model did not call layer "{self.name}", which the head needs.')
        output, self.traced[:] = self.traced[0], []
        return output

    def _note(self, module: nn.Module, inputs: object, output: object) -> None:
        """torch.export cannot trace an exception that leaves a module, so only keep the output."""
        if not torch.compiler.is_compiling():
            raise Reached(output)
        self.traced.append(trees.map_tensors(torch.clone, output))


def _drop_later(model: nn.Module, name: str) -> None:
    """Only a Sequential that is surely called whole shows, without a run, what comes later."""
    if name:
        for key in name.split("."):
            if not is_plain_sequential(model):
                return
            keys = list(private.registries(model)[-1])
            for later in keys[keys.index(key) + 1 :]:
                delattr(model, later)
            model = model.get_submodule(key)
