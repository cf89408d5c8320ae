"""Isolated blocks in parallel, one run of them on each rank. Start the script with `torchrun`."""

from sidegrad.distributed._pipeline import Pipeline

__all__ = ["Pipeline"]
