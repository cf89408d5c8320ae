"""Score a model, or the best linear classifier on its features."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def outputs(model, images):
    return torch.cat([model.eval()(x) for x in images.split(500)])


def accuracy(model, images, labels):
    return 100 * (outputs(model, images).argmax(1) == labels).float().mean().item()


@torch.no_grad()
def calibrate(encoder, images):
    """Give an untrained encoder's BatchNorm layers the statistics of the data."""
    torch.optim.swa_utils.update_bn(images.split(500), encoder)


def with_probe(encoder, images, labels):
    """`encoder`, frozen, followed by a linear classifier that L-BFGS trains to convergence."""
    features = outputs(encoder, images)
    mean = features.mean(0)
    features -= mean
    probe = nn.Linear(features.shape[1], 10, device=features.device)
    optimizer = torch.optim.LBFGS(
        probe.parameters(), max_iter=500, history_size=20, line_search_fn="strong_wolfe"
    )

    def loss():
        optimizer.zero_grad()
        penalty = probe.weight.square().sum() / (2 * len(labels))  # a unit Gaussian prior
        value = F.cross_entropy(probe(features), labels) + penalty
        value.backward()
        return value

    optimizer.step(loss)
    with torch.no_grad():
        probe.bias -= probe.weight @ mean
    return nn.Sequential(encoder, probe)
