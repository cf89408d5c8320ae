"""Where an objective's target or mask comes from. Pass one to `attach` as `target` or `mask`."""

from sidegrad._engine.sources import LocalTarget, Source
from sidegrad.targets._arguments import Argument, PerRun
from sidegrad.targets._layer import Layer
from sidegrad.targets._teacher import Teacher

__all__ = ["Argument", "Layer", "LocalTarget", "PerRun", "Source", "Teacher"]
