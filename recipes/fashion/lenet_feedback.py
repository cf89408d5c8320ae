"""Train LeNet by backprop and with five feedback rules, on the schedule of biotorch's benchmark."""

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from recipes.fashion import loop, probing

BATCH = 64
METHODS = {
    "backprop": None,
    "FA": sg.feedback.Random(),
    "DFA": sg.feedback.Direct(),
    "uSF": sg.feedback.SignSymmetric("uSF"),
    "brSF": sg.feedback.SignSymmetric("brSF"),
    "frSF": sg.feedback.SignSymmetric("frSF"),
}
CLIPPED = ("FA", "DFA")  # without clipping they diverge at this rate, and are slow at lower ones


def build_model():
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model.to(memory_format=torch.channels_last)


def train(method, args, data):
    torch.manual_seed(args.seed)
    rule = METHODS[method]
    feedback = rule and dict.fromkeys([nn.Conv2d, nn.Linear], rule)
    net = sg.attach(build_model(), feedback=feedback).to(args.device)
    optimizer = torch.optim.SGD(net.parameters(), args.rate, 0.9, weight_decay=1e-3)

    def clip(*_):
        nn.utils.clip_grad_norm_(net.parameters(), 1)

    if method in CLIPPED:
        optimizer.register_step_pre_hook(clip)
    schedule = loop.staircase(optimizer, loop.steps(args, data, BATCH), (0.5, 0.75), 0.1)
    name = f"lenet-{method}"
    loop.fit(name, args, net, optimizer, schedule, data, BATCH, loop.classify(net))
    return net.model


def main():
    args, *splits = loop.parse(__doc__, epochs=100, methods=METHODS, rate=0.01)
    data, held_out = ((F.interpolate(x, 32, mode="bilinear"), y) for x, y in splits)
    for method in args.methods:
        error = 100 - probing.accuracy(train(method, args, data), *held_out)
        print(f"{method:10} {args.split} error {error:.2f}%")
