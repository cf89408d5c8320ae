"""Train isolated blocks with no labels and no task loss, then score them with a linear probe."""

import torch

import sidegrad as sg
from recipes.fashion import loop, probing
from recipes.fashion.isolated_supcon import build_model

BATCH = 128


def view(images):
    """A shifted copy with another contrast and some noise."""
    contrast = 0.5 + torch.rand(len(images), 1, 1, 1, device=images.device)
    return loop.jittered(images, 3) * contrast + 0.2 * torch.randn_like(images)


def main():
    args, data, held_out = loop.parse(__doc__, epochs=5, images=30_000, rate=3e-3)
    torch.manual_seed(args.seed)
    encoder = build_model()[:-1].to(args.device)

    def report(name):
        probing.calibrate(encoder, data[0])
        accuracy = probing.accuracy(probing.with_probe(encoder, *data), *held_out)
        print(f"{name:10} {args.split} accuracy {accuracy:.2f}%")

    report("control")
    net = sg.attach(encoder, {"[012]": sg.objectives.NTXent(0.2)}, reach="isolated")
    optimizer = torch.optim.Adam(net.parameters())
    total = loop.steps(args, data, BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.rate, total)

    def loss(images, _):
        return net(torch.cat([view(images), view(images)]), return_local_loss=True)[1]

    loop.fit("self-supervised", args, net, optimizer, schedule, data, BATCH, loss)
    report("NT-Xent")
