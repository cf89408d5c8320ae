"""`Isolated`: the options of one cut."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from sidegrad import _checks
from sidegrad._text import describe


@dataclass(frozen=True)
class Isolated:
    """A reach that cuts the graph after the module. `"isolated"` means `Isolated()`.

        window=n         the objective trains its own block and the n - 1 before it; so does the
                         task's loss, whose own block is what follows the last cut
        skips="detach"   a tensor that goes around the cut keeps its value, and carries no gradient
        optimizer=f      `f(parameters)` builds the block's optimizer, which steps in each call in
                         train mode, as soon as the block's gradient is complete

    >>> import sidegrad as sg
    >>> layer, sgd = nn.Linear(1, 1), lambda parameters: torch.optim.SGD(parameters, lr=1)
    >>> _ = nn.init.zeros_(layer.bias)
    >>> _ = sg.attach(layer, lambda y, _: y.sum(), reach=Isolated(optimizer=sgd))(torch.ones(1))
    >>> layer.bias.item(), layer.bias.grad
    (-1.0, None)
    """

    window: int = 1
    skips: Literal["error", "detach"] = "error"
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None

    def __post_init__(self) -> None:
        _checks.count(self.window, "window")
        _checks.one_of(self.skips, ("error", "detach"), "skips")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                f"Expected optimizer as a function of a block's parameters, found "
                f"{describe(self.optimizer)}. Write functools.partial(torch.optim.Adam, lr=1e-3)."
            )
