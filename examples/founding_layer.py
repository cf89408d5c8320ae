"""Feature-map contrast on Conv2d(96, 128, 5), at full size, checked against plain autograd."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg

TEMPERATURE = 0.1


def plain_contrast(maps):
    """The formula, one sample's anchors at a time. Checkpoints keep its memory small."""
    z = F.normalize(maps.flatten(2), dim=2)
    samples, channels, _ = z.shape
    itself = torch.eye(channels, dtype=torch.bool, device=z.device)

    def anchors_of(sample, z):
        scores = torch.einsum("ad,scd->sac", z[sample], z) / TEMPERATURE
        pull = scores[sample][~itself].mean()
        scores[sample].masked_fill_(itself, -torch.inf)
        return scores.logsumexp((0, 2)).mean() - pull

    return sum(checkpoint(anchors_of, s, z, use_reentrant=False) for s in range(samples)) / samples


def task_loss(output):
    return F.softplus(output).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--small", action="store_true", help="a batch of 10, and not of 100")
    args = parser.parse_args()
    device = args.device
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # the check is at float32's precision
    layer = nn.Conv2d(96, 128, 5, device=device)
    x = torch.randn(10 if args.small else 100, 96, 8, 8, device=device, requires_grad=True)
    exact_layer, exact_x = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()

    net = sg.attach(layer, sg.objectives.FeatureMapContrast(TEMPERATURE))
    task_loss(net(x)).backward()

    local_loss = plain_contrast(exact_layer(exact_x.detach()))
    (task_loss(exact_layer(exact_x)) + local_loss).backward()

    print(net, "\n\nRelative error against plain autograd in float64:")
    for name, found, expected in [
        ("local loss", net.losses[""], local_loss.detach()),
        ("weight gradient (task + local)", layer.weight.grad, exact_layer.weight.grad),
        ("bias gradient (task + local)", layer.bias.grad, exact_layer.bias.grad),
        ("input gradient (task alone)", x.grad, exact_x.grad),
    ]:
        error = ((found - expected).norm() / expected.norm()).item()
        print(f"  {name:32}{error:.1e}")
        if not error < 1e-5:
            raise SystemExit(f"The {name} is off.")


if __name__ == "__main__":
    main()
