"""The records that `plan.py` builds, and a site keeps."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sidegrad._protocol import Formula, Traits
from sidegrad._reach.conv_linear import BackwardWeight, Wiring
from sidegrad._reach.operators import ConvOp
from sidegrad._reach.torch_layers import StockRoute
from sidegrad._torch.snapshots import Snapshot


class Route(NamedTuple):
    """How a selected module is run."""

    stock: StockRoute | None  # if it is a conv or linear layer with torch's own forward
    op: ConvOp | None
    splits: bool  # whether that layer gives a second output, for reach="layer"
    confines: bool  # whether reach="layer" takes a nested pass instead
    replaces_weight: bool
    backward_weight: BackwardWeight | None = None  # in place of the rule's own


class Plan(NamedTuple):
    """How an objective is evaluated."""

    traits: Traits
    tensors: Sequence[Tensor] = ()  # its parameters and buffers, with those of any rules in it
    trained: Sequence[Tensor] = ()
    size: int = 0  # the elements of `tensors`
    device: torch.device | None = None  # of all of them
    has_state: bool = False
    needs_forward: bool = False
    may_wait: bool = False  # whether the objective itself allows evaluating it in backward
    scheduled: tuple[Sequence[nn.Module], Sequence[str]] = (), ()  # owners, and their attributes
    shrink: Callable[[Tensor, Any], tuple[Tensor, Any]] | None = None
    pooling: Wiring | None = None  # with which a conv would do that itself
    # For a built-in alone: the forms of input that it has checked, and its formula for each.
    checked: dict[Hashable, None] | None = None
    formulas: dict[Hashable, Formula | None] | None = None
    snapshot: Snapshot | None = None  # None if this plan must not be used again
