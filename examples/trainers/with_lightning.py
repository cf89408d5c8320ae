"""Lightning scales the loss by itself, so the local loss is returned and added to it."""

import lightning
import torch
import torch.nn.functional as F
from small_task import ACCUMULATE, RATE, batches, build_net, parser, report
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build_net()

    def training_step(self, batch):
        x, y = batch
        logits, local_loss = self.net(x, local_target=y, return_local_loss=True)
        self.log_dict(self.net.losses)
        return F.cross_entropy(logits, y) + local_loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def main():
    args, module = parser(__doc__).parse_args(), Classifier()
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
    report(trainer.callback_metrics)
    if args.save:
        torch.save(module.net.state_dict(), args.save)


if __name__ == "__main__":
    main()
