"""A step with each feedback rule, beside backprop and biotorch's layers."""

import importlib
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

BATCH = 128
RULES = {  # with the name of biotorch's layers for it
    "Random": (sg.feedback.Random(), "fa"),
    **{v: (sg.feedback.SignSymmetric(v), v.lower()) for v in ("uSF", "frSF", "brSF")},
    "KolenPollack": (sg.feedback.KolenPollack(), None),
    "Direct": (sg.feedback.Direct(), "dfa"),
}


def convnet(conv, linear):
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128)]:
        layers += [conv(before, after, kernel_size=3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), linear(128 * 4 * 4, 10))


def mlp(_, linear):
    layers = [part for before in (3072, 1024, 1024) for part in (linear(before, 1024), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, linear(1024, 10))


def by_biotorch(make, name):
    layers = importlib.import_module(f"biotorch.layers.{name}")
    options = {"layer_config": {"type": name}} | ({"output_dim": 10} if name == "dfa" else {})
    model = make(partial(layers.Conv2d, **options), partial(layers.Linear, **options))

    def share_error(error):
        for layer in model:
            layer.loss_gradient = error

    def watch_logits(_, __, logits):
        logits.register_hook(share_error)

    if name == "dfa":  # cheaper than its own wrapper, which differentiates the loss once more
        model.register_forward_hook(watch_logits)
    return model


def step(model, x, y):
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()


def measure(make, args):
    with args.device:
        x, y = torch.randn(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))
    models = {"backprop": make(nn.Conv2d, nn.Linear)}
    for name, (rule, theirs) in RULES.items():
        feedback = dict.fromkeys([nn.Conv2d, nn.Linear][make is mlp :], rule)
        models[name] = sg.attach(make(nn.Conv2d, nn.Linear), feedback=feedback)
        if theirs:
            models[name, "biotorch"] = by_biotorch(make, theirs)
    steps = {name: partial(step, model.to(args.device), x, y) for name, model in models.items()}
    return measuring.time_columns(
        measuring.milliseconds(steps, args.device, args.rounds, warm_up=3), "backprop"
    )


def main():
    args = measuring.flags(__doc__, rounds=60)
    warnings.filterwarnings("ignore", "Using a non-full backward hook")  # in biotorch
    measuring.keep_freed_memory()
    results = [measure(make, args) for make in (convnet, mlp)]
    rows = [["backprop (ms)", *(cell for r in results for cell in (r["backprop"][0], "-"))]]
    for name in RULES:
        keys = (name, (name, "biotorch"))
        rows.append([name, *(r.get(key, "--")[1] for r in results for key in keys)])
    header = [
        f"{model}: {who}" for model in ("Conv net", "MLP") for who in ("sidegrad", "biotorch")
    ]
    measuring.print_table(["Rule", *header], rows)
    print(measuring.provenance(args.device, "biotorch"))


if __name__ == "__main__":
    main()
