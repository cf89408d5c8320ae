"""Accelerate scales the loss by itself, so the local loss is returned and added to it."""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import sidegrad as sg

ACCUMULATE, RATE = 2, 0.05


def batches():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (8, 32), generator=generator)
    inputs = torch.randn(8, 32, 16, generator=generator) + torch.eye(4, 16)[labels]
    return list(zip(inputs, labels, strict=True))


def build_net():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    )
    net = sg.attach(model, {"[02]": sg.objectives.SupCon()}, weight=0.5)
    x, y = batches()[0]
    net.initialize(x, local_target=y)  # sizes the heads, which DDP and trainers need
    return net


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="write the trained wrapper's state here")
    args, net = parser.parse_args(), build_net()
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=ACCUMULATE)
    prepared, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), RATE), DataLoader(batches(), batch_size=None)
    )
    for x, y in loader:
        with accelerator.accumulate(prepared):
            logits, local_loss = prepared(x, local_target=y, return_local_loss=True)
            accelerator.backward(F.cross_entropy(logits, y) + local_loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and accelerator.is_main_process:
            print({name: round(float(value), 3) for name, value in net.metrics().items()})
    if args.save:
        accelerator.save(net.state_dict(), args.save)


if __name__ == "__main__":
    main()
