"""Lightning divides the loss for accumulation, and may scale it. `local_scale` gets both."""

import argparse

import lightning
import torch
import torch.nn.functional as F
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


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build_net()

    def training_step(self, batch):
        x, y = batch
        scaler = getattr(self.trainer.precision_plugin, "scaler", None) or 1.0
        scale = scaler, 1 / self.trainer.accumulate_grad_batches
        return F.cross_entropy(self.net(x, local_target=y, local_scale=scale), y)

    def on_after_backward(self):
        """An injected loss is evaluated in backward, so `training_step` cannot log it yet."""
        self.log_dict(self.net.metrics())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="write the trained wrapper's state here")
    args, module = parser.parse_args(), Classifier()
    trainer = lightning.Trainer(
        max_epochs=1,
        devices=1,
        precision="bf16-mixed",
        accumulate_grad_batches=ACCUMULATE,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(batches(), batch_size=None))
    print({name: round(float(value), 3) for name, value in trainer.callback_metrics.items()})
    if args.save:
        torch.save(module.net.state_dict(), args.save)


if __name__ == "__main__":
    main()
