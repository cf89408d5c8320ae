"""Notice the run of a selected `nn.Sequential` whose layers the model calls one by one.

`checkpoint_sequential` and its like do that. It counts as a run if the layers are
called in order, each on the output of the one before.
"""

import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from sidegrad._engine.run import Run
from sidegrad._engine.site import Site
from sidegrad._engine.step import Step
from sidegrad._reach.any_module import Entry
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.modules import around, is_plain_sequential
from sidegrad._torch.private import backward_id


def may_run_in_pieces(modules: Mapping[str, nn.Module], name: str) -> bool:
    """A Sequential within nothing but Sequentials is always called whole."""
    is_whole = all(is_plain_sequential(modules[outer]) for outer in around(name))
    return is_plain_sequential(modules[name]) and not is_whole


def layers_of(module: Any) -> list[nn.Module]:
    """The layers in the order of their calls, through any inner Sequentials."""
    if not is_plain_sequential(module):
        return [module]
    return [layer for child in module for layer in layers_of(child)]


class LooseRuns:
    """Hooks on the layers of one Sequential, for the length of one step in one thread."""

    def __init__(self, site: Site, step: Step, undo: ExitStack) -> None:
        self.layers, self.site, self.step = layers_of(site.module), site, step
        self.place = threading.get_ident(), backward_id()
        self.position = 0  # of the layer that must come next
        self.latest: Any = None
        self.run: Run | None = None
        self.entry: Entry | None = None
        for layer in dict.fromkeys(self.layers):
            undo.enter_context(layer.register_forward_pre_hook(self._before, prepend=True))
            undo.enter_context(layer.register_forward_hook(self._after))

    def _is_elsewhere(self) -> bool:
        """Whether a layer runs in another thread, in a recomputation, or in a compiled graph."""
        return (
            torch.compiler.is_dynamo_compiling()
            or (threading.get_ident(), backward_id()) != self.place
        )

    def _before(self, layer: nn.Module, args: tuple[object, ...]) -> None:
        if self._is_elsewhere():
            return
        chained = len(args) == 1 and args[0] is self.latest
        if not (self.position and chained and layer is self.layers[self.position]):
            self.position, self.run = 0, None
            loose = self.site.name not in self.step.findings.running and self.step.wants(self.site)
            if loose and layer is self.layers[0] and args:
                self.run = Run(self.site, args, {})
                self.step.enter(self.run)
                self.entry = self.run.enter()

    def _after(self, layer: nn.Module, _: object, output: object) -> Any:
        if self._is_elsewhere() or self.run is None:
            return None
        self.position, self.latest = self.position + 1, output
        if self.position < len(self.layers):
            return None
        run, self.run, self.latest, self.position = self.run, None, None, 0
        with unhooked():
            run.replace_output(output)
            entry, self.entry, weight = self.entry, None, self.step.weight_of(self.site)
            run.leave(entry, self.step.tracks)
            run.note(self.step.call, weight)
            return self.step.leave(run, weight)
