"""The losses over views, from their formulas."""

from itertools import combinations

import torch
import torch.nn.functional as F

from sidegrad import objectives as o
from tests import oracles

LABELS = [0, 1, 0, 2]


def ntxent(views):
    return oracles.contrast(torch.cat(views), [*range(len(views[0]))] * len(views), 0.1)


def supcon(views):
    return oracles.contrast(torch.cat(views), LABELS * len(views), 0.1)


def over_pairs(loss):
    return lambda views: torch.stack([loss(*pair) for pair in combinations(views, 2)]).mean()


@over_pairs
def vicreg(a, b):
    narrow = sum((1 - (z.var(0) + 1e-4).sqrt()).relu().mean() for z in (a, b)) / 2
    repeated = sum((c := z.T.cov()).square().sum() - c.diag().square().sum() for z in (a, b))
    return 25 * F.mse_loss(a, b) + 25 * narrow + repeated / a.shape[1]


@over_pairs
def barlow(a, b):
    a, b = (F.batch_norm(z, None, None, training=True) for z in (a, b))
    errors = (a.T @ b / len(a) - torch.eye(a.shape[1])).square()
    return errors.diag().sum() + 0.005 * (errors.sum() - errors.diag().sum())


LOSSES = {o.NTXent: ntxent, o.SupCon: supcon, o.VICReg: vicreg, o.BarlowTwins: barlow}
