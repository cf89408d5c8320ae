"""Every built-in objective and rule, for a batch of maps with the labels 0 and 1."""

from functools import partial

import torch

from sidegrad import feedback, heads, objectives
from sidegrad.objectives import FeatureMapContrast, SupCon


def with_images(labels):
    return torch.full(
        (len(labels), 3, 7, 7), 0.25, device=getattr(labels, "device", "meta")
    ), labels


def as_features(labels):
    """Maps that differ from sample to sample."""
    steps = torch.arange(len(labels) * 50, device=getattr(labels, "device", "meta"))
    return (steps.view(-1, 2, 5, 5) ** 2 % 7).float()


def distilling():
    kinds = objectives.Hint, objectives.AttentionTransfer, objectives.Relational
    soft = objectives.SoftTargets(head=heads.MLP(2, (), cells=None, channel_dim=1), channel_dim=1)
    terms = [*(kind(channel_dim=1) for kind in kinds), soft]
    return objectives.WeightedSum(*((1, term, as_features) for term in terms))


def dense():
    pixels = objectives.DenseCrossEntropy(7, channel_dim=1)
    head = objectives.CrossEntropy(head=heads.Conv(2, 4, channel_dim=1))
    terms = (1, objectives.Probe(2, channel_dim=1)), (1, head)
    return objectives.WeightedSum((1, pixels, as_pixels), *terms)


def segmenting():
    dice = objectives.DenseCrossEntropy(7, channel_dim=1, dice=0.5, class_weights=range(1, 8))
    terms = [(1, each, as_pixels) for each in (dice, objectives.PixelContrast(channel_dim=1))]
    return objectives.WeightedSum(*terms, (1, objectives.ChannelWise(channel_dim=1), as_features))


def as_pixels(labels):
    return as_features(labels)[:, 0].long()


OBJECTIVES = {
    "supcon": SupCon,
    "cold": lambda: SupCon(1e-3),
    "maps": FeatureMapContrast,
    "options": lambda: FeatureMapContrast(positives="class", positives_inside_log=True),
    "sampled": lambda: FeatureMapContrast(sampled_anchors=5),
    "views": objectives.NTXent,
    "classifier": lambda: objectives.CrossEntropy(2),
    "predsim": lambda: objectives.PredSim(2),
    "unsupervised": lambda: objectives.PredSim(mode="unsupervised"),
    "patches": lambda: objectives.PatchInfoNCE(2, skip=0),
    "goodness": objectives.ForwardForward,
    "competition": lambda: objectives.ChannelCompetition(3),
    "decorrelation": lambda: objectives.Decorrelation(1.0),
    "drtp": lambda: objectives.DRTP(2),
    "distilling": distilling,
    "dense": dense,
    "segmenting": segmenting,
    "generation": lambda: objectives.WeightedSum((1, objectives.MaskedGeneration(), as_features)),
    "redundancy": lambda: objectives.WeightedSum(
        (0.01, objectives.VICReg()), (0.01, objectives.BarlowTwins())
    ),
    "infopro": lambda: objectives.WeightedSum((1, objectives.InfoPro(), with_images)),
}
RULES = {
    "random": feedback.Random,
    "kolen-pollack": feedback.KolenPollack,
    "direct": feedback.Direct,
    **{name: partial(feedback.SignSymmetric, name) for name in ("uSF", "frSF", "brSF")},
}
