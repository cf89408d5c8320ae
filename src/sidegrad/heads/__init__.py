"""Heads for any objective that takes one. A stronger head matters most to an isolated block."""

from sidegrad.heads._later import from_later_layers
from sidegrad.heads._mlp import DGL, MLP, Conv, Pyramid

__all__ = ["DGL", "MLP", "Conv", "Pyramid", "from_later_layers"]
