"""Built-in objectives. Any callable `(output, target) -> scalar` works as well."""

from sidegrad.objectives._activity import Decorrelation, ForwardForward
from sidegrad.objectives._channel_wise import ChannelWise
from sidegrad.objectives._classifying import DRTP, ChannelCompetition, CrossEntropy, Probe
from sidegrad.objectives._contrastive import FeatureMapContrast, NTXent, SupCon
from sidegrad.objectives._dense import DenseCrossEntropy
from sidegrad.objectives._distilling import AttentionTransfer, Hint
from sidegrad.objectives._forward_gradient import ForwardGradient
from sidegrad.objectives._hebbian import Hebbian
from sidegrad.objectives._masked_generation import MaskedGeneration
from sidegrad.objectives._patches import PatchInfoNCE
from sidegrad.objectives._pixel_contrast import PixelContrast
from sidegrad.objectives._predsim import PredSim
from sidegrad.objectives._reconstruction import InfoPro, Reconstruction
from sidegrad.objectives._redundancy import BarlowTwins, VICReg
from sidegrad.objectives._relational import Relational
from sidegrad.objectives._soft_targets import SoftTargets
from sidegrad.objectives._sum import WeightedSum

__all__ = [
    "DRTP",
    "AttentionTransfer",
    "BarlowTwins",
    "ChannelCompetition",
    "ChannelWise",
    "CrossEntropy",
    "Decorrelation",
    "DenseCrossEntropy",
    "FeatureMapContrast",
    "ForwardForward",
    "ForwardGradient",
    "Hebbian",
    "Hint",
    "InfoPro",
    "MaskedGeneration",
    "NTXent",
    "PatchInfoNCE",
    "PixelContrast",
    "PredSim",
    "Probe",
    "Reconstruction",
    "Relational",
    "SoftTargets",
    "SupCon",
    "VICReg",
    "WeightedSum",
]
