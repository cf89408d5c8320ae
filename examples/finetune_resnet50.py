"""Fine-tune a pretrained ResNet-50 on the digits for a few steps, with SupCon on each stage."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from transformers import AutoModelForImageClassification

import sidegrad as sg


def pixels(images):
    return F.interpolate(images, 64, mode="bilinear").expand(-1, 3, -1, -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("out/resnet"), help="for the tuned model")
    args = parser.parse_args()
    torch.manual_seed(0)
    x, y = (torch.tensor(part, device=args.device) for part in load_digits(return_X_y=True))
    x = x.float().view(-1, 1, 8, 8) / 6 - 0.8
    images, labels, test_set = x[:1350], y[:1350], (x[1350:], y[1350:])
    model = AutoModelForImageClassification.from_pretrained(
        args.model, num_labels=10, ignore_mismatched_sizes=True
    )

    net = sg.attach(model, {"resnet.encoder.stages.?": sg.objectives.SupCon()}, weight=0.1)
    optimizer = torch.optim.AdamW(net.to(args.device).train().parameters(), 5e-4)
    for step in range(args.steps):
        batch = torch.randperm(len(images))[:32]
        optimizer.zero_grad()
        loss = net(pixels(images[batch]), labels=labels[batch], local_target=labels[batch]).loss
        loss.backward()
        optimizer.step()
        local = " ".join(f"{value:.2f}" for value in net.losses.values())
        print(f"step {step:2}  task loss {loss.item():.2f}  local losses {local}")

    model = net.remove().eval()
    with torch.no_grad():
        right = model(pixels(test_set[0])).logits.argmax(1) == test_set[1]
    model.save_pretrained(args.out)
    print(f"test accuracy {right.float().mean():.2%}; saved to {args.out}")


if __name__ == "__main__":
    main()
