"""Accelerate scales the loss by itself, so the local loss is returned and added to it."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from small_task import ACCUMULATE, RATE, batches, build_net, parser, report
from torch.utils.data import DataLoader


def main():
    args, net = parser(__doc__).parse_args(), build_net()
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
            report(net.losses)
    if args.save:
        accelerator.save(net.state_dict(), args.save)


if __name__ == "__main__":
    main()
