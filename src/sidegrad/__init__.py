"""Layer-local objectives for unedited PyTorch models."""

from sidegrad import functional, objectives
from sidegrad._attach.attach import attach
from sidegrad._attach.wrapper import Attached

__all__ = ["Attached", "attach", "functional", "objectives"]
