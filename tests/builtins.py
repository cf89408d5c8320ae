"""Every built-in objective and rule, for a batch of maps with the labels 0 and 1."""

from functools import partial

import torch

from sidegrad import feedback, objectives
from sidegrad.objectives import FeatureMapContrast, SupCon


def with_images(labels):
    return torch.full(
        (len(labels), 3, 7, 7), 0.25, device=getattr(labels, "device", "meta")
    ), labels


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
    "patches": lambda: objectives.PatchInfoNCE(2),
    "goodness": objectives.ForwardForward,
    "competition": lambda: objectives.ChannelCompetition(3),
    "decorrelation": lambda: objectives.Decorrelation(1.0),
    "drtp": lambda: objectives.DRTP(2),
    "infopro": lambda: objectives.WeightedSum((1, objectives.InfoPro(), with_images)),
}
RULES = {
    "random": feedback.Random,
    "kolen-pollack": feedback.KolenPollack,
    "direct": feedback.Direct,
    **{name: partial(feedback.SignSymmetric, name) for name in ("uSF", "frSF", "brSF")},
}
