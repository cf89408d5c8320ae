"""Forward-Forward: each layer learns to be more active when the input carries its true label."""

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from recipes.fashion import loop

BATCH, WIDTH = 128, 500


def labelled(images, labels):
    return torch.cat([images.flatten(1), 10 * F.one_hot(labels, 10)], 1)


@torch.no_grad()
def predict(model, images):
    """The label that gives the highest goodness, summed over the layers."""
    goodness = torch.zeros(len(images), 10, device=images.device)
    for label in range(10):
        x = labelled(images, torch.full((len(images),), label, device=images.device))
        for layer in model:
            x = layer(x)
            goodness[:, label] += x.square().sum(1)
    return goodness.argmax(1)


def main():
    args, data, (images, labels) = loop.parse(__doc__, epochs=10, rate=1e-3)
    torch.manual_seed(args.seed)
    layers = [
        nn.Sequential(nn.RMSNorm(n, elementwise_affine=False), nn.Linear(n, WIDTH), nn.ReLU())
        for n in (28 * 28 + 10, WIDTH)
    ]
    model = nn.Sequential(*layers).to(args.device)
    net = sg.attach(model, {"?": sg.objectives.ForwardForward()}, reach="isolated")
    optimizer = torch.optim.Adam(net.parameters())
    total = loop.steps(args, data, BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.rate, total)

    def loss(images, labels):
        wrong = (labels + torch.randint_like(labels, 1, 10)) % 10
        batch = torch.cat([labelled(images, labels), labelled(images, wrong)])
        positive = torch.arange(len(batch)) < len(images)
        return net(batch, local_target=positive, return_local_loss=True)[1]

    loop.fit("forward-forward", args, net, optimizer, schedule, data, BATCH, loss)
    accuracy = 100 * (predict(model, images) == labels).float().mean()
    print(f"Forward-Forward {args.split} accuracy {accuracy:.2f}%")
