"""Heads for any objective that takes one. A stronger head matters most to an isolated block."""

from sidegrad.heads._later import from_later_layers
from sidegrad.heads._mlp import MLP, Conv

__all__ = ["MLP", "Conv", "from_later_layers"]
