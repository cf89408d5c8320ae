"""Built-in objectives. Any callable `(output, target) -> scalar` serves as well."""

from sidegrad.objectives._activity import Decorrelation, ForwardForward
from sidegrad.objectives._classifying import DRTP, ChannelCompetition, CrossEntropy
from sidegrad.objectives._contrastive import FeatureMapContrast, NTXent, SupCon
from sidegrad.objectives._patches import PatchInfoNCE
from sidegrad.objectives._predsim import PredSim
from sidegrad.objectives._reconstruction import InfoPro, Reconstruction
from sidegrad.objectives._sum import WeightedSum

__all__ = [
    "DRTP",
    "ChannelCompetition",
    "CrossEntropy",
    "Decorrelation",
    "FeatureMapContrast",
    "ForwardForward",
    "InfoPro",
    "NTXent",
    "PatchInfoNCE",
    "PredSim",
    "Reconstruction",
    "SupCon",
    "WeightedSum",
]
