"""Another layer of the model as a target."""

from dataclasses import dataclass

from torch import nn

from sidegrad._engine.sources import Source
from sidegrad._protocol import Pick, check_pick
from sidegrad._text import describe, label, nearest


class Layer(Source):
    """The output of another module of the model, which may run earlier or later.

    `""` is the model itself. `pick` chooses from an output that is not a tensor. If the module
    runs as often as the selected layer, run k gets its output k.

        swap_views=True   each of two `Views` gets the output for the other one
        detach=False      with reach="upstream", that module gets the loss's gradient too

    >>> import torch, sidegrad as sg
    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    >>> sg.attach(model, {"0": nn.MSELoss()}, target=Layer("1"))(torch.ones(2)).sum().backward()
    """

    def __init__(
        self, name: str, *, pick: Pick | None = None, swap_views: bool = False, detach: bool = True
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Expected a module's name, found {describe(name)}.")
        check_pick(pick, "The pick of a Layer")
        self.name, self.pick, self.swap_views, self.detach = name, pick, swap_views, detach

    def bind(self, name: str, model: nn.Module) -> Source:
        module_of(model, self.name, f"{label(name)} takes its target from {label(self.name)}")
        return _BoundLayer(self.name, self.pick, self.swap_views, self.detach)

    def __str__(self) -> str:
        return label(self.name)


@dataclass(frozen=True)
class _BoundLayer(Source):
    layer: str = ""
    pick: Pick | None = None
    _swaps_views: bool = False
    _detaches: bool = True

    def __str__(self) -> str:
        return label(self.layer)


def module_of(model: nn.Module, name: str, need: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = nearest(name, dict(model.named_modules(remove_duplicate=False)))
        raise ValueError(f"{need}, which does not exist. Nearest names: {names}.") from None
