"""SoftHebb (Journé et al. 2023): three convs learn without labels, and then a linear classifier."""

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from recipes.published import loop

# For each conv: its inverse temperature, and its learning rate.
RULES = {"0.1": (1.0, 0.08), "1.1": (0.65, 0.005), "2.1": (0.25, 0.01)}
HALVINGS = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)  # of the classifier's learning rate


class Triangle(nn.Module):
    """`pool(relu(u - mean) ** power)`. A max-pool may come before the power, which saves work."""

    def __init__(self, power, pool):
        super().__init__()
        self.power, self.pool = power, pool

    def forward(self, maps):
        return self.pool((maps - maps.mean(1, keepdim=True)).relu_()) ** self.power


def block(before, after, kernel, power, pool):
    conv = nn.Conv2d(before, after, kernel, 1, kernel // 2, bias=False, padding_mode="reflect")
    nn.init.normal_(conv.weight, std=25 / (before * kernel**2) ** 0.5)
    return nn.Sequential(nn.BatchNorm2d(before, affine=False), conv, Triangle(power, pool))


def build(widths=(96, 384, 1536)):
    """Each conv's learning rate is the weight of its objective."""
    model = nn.Sequential(
        block(3, widths[0], 5, 0.7, nn.MaxPool2d(4, 2, 1)),
        block(*widths[:2], 3, 1.4, nn.MaxPool2d(4, 2, 1)),
        block(*widths[1:], 3, 1, nn.AvgPool2d(2)),
    )
    objectives = {
        name: sg.objectives.Hebbian("soft", temperature=1 / inverse, normalize=True, norm_power=0.5)
        for name, (inverse, _) in RULES.items()
    }
    rates = {name: rate for name, (_, rate) in RULES.items()}
    return sg.attach(model, objectives, weight=rates, reach="isolated")


def train_convs(args, split):
    net = build().to(args.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    for _ in loop.epochs(args, "convs", 1, [net]):
        for x, _ in loop.batches(split, 10):
            with loop.autocast(args):
                _, local_loss = net(channels_last(x), return_local_loss=True)
            optimizer.zero_grad()
            local_loss.backward()
            optimizer.step()
    return net.remove().eval()


def channels_last(images):
    return images.contiguous(memory_format=torch.channels_last)


def train(args, splits):
    images = splits.whole_train
    model = train_convs(args, images)

    def features(x):
        return model(channels_last(x)).flatten(1)

    with torch.no_grad(), loop.autocast(args):
        cached = torch.cat([features(x / 255) for x in images.images.split(100)])
    classifier = nn.Sequential(nn.Dropout(0.5), nn.Linear(cached.shape[1], 10)).to(args.device)
    nn.init.uniform_(classifier[1].weight, 0, 0.11)
    optimizer = torch.optim.Adam(classifier.parameters(), fused=True)
    for epoch in loop.epochs(args, "classifier", args.epochs, [classifier, optimizer]):
        halvings = sum(epoch >= int(share * args.epochs) for share in HALVINGS)
        optimizer.param_groups[0]["lr"] = 1e-3 / 2**halvings
        for picked in torch.randperm(len(cached), device=args.device).split(64):
            loss = F.cross_entropy(classifier(cached[picked].float()), images.labels[picked])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    classifier.eval()
    return loop.evaluate(args, lambda x: classifier(features(x)), splits.test)[1]


def main():
    loop.reproduce(__doc__, {"softhebb": train}, {"softhebb": 80.3}, epochs=50)
