"""A residual net of 8 blocks on Fashion-MNIST: backprop beside several ways of local learning.

Each method's rate is chosen on validation images, and then tested with every seed. Finished runs
are kept, so the same command resumes.
"""

import time
from collections import OrderedDict

import few_labels
import probing
import studies
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import sidegrad as sg

BATCH, WIDTH, RATES = 64, 16, (0.005, 0.02)
NAMES = [f"block{i}" for i in range(1, 9)]


def conv_norm(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = conv_norm(WIDTH, WIDTH), conv_norm(WIDTH, WIDTH)

    def forward(self, x):
        return F.relu(x + self.second(F.relu(self.first(x), inplace=True)), inplace=True)


def build_model():
    layers = {"stem": nn.Sequential(conv_norm(1, WIDTH, 2), nn.ReLU(inplace=True))}
    layers |= {name: Residual() for name in NAMES}
    layers["head"] = nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(9 * WIDTH, 10))
    return nn.Sequential(OrderedDict(layers))


def isolated(strong=False, window=1):
    """The last block learns from the task's loss, together with the model's own head."""
    model = build_model()
    objectives = {name: sg.objectives.CrossEntropy(10) for name in NAMES[:-1]}
    if strong:
        heads = sg.heads.from_later_layers(model, NAMES, 10, torch.ones(2, 1, 28, 28), depth=1)
        objectives = {name: sg.objectives.CrossEntropy(head=heads[name]) for name in heads}
    return sg.attach(model, objectives, reach=sg.Isolated(window))


def frozen():
    model = build_model()
    model[:-1].requires_grad_(False)
    return sg.attach(model)


METHODS = {
    "backprop": lambda: sg.attach(build_model()),
    "isolated, default head": isolated,
    "isolated, heads from later layers": lambda: isolated(strong=True),
    "window of 2, default head": lambda: isolated(window=2),
    "frozen control": frozen,
}


def peak_megabytes(net, x, y):
    """The most that a step's tensors add to what was there before it, by torch's profiler."""
    net.initialize(x, local_target=y)
    with torch.profiler.profile(profile_memory=True) as profile:
        F.cross_entropy(net(x, local_target=y), y).backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor([0, *changes], device="cpu").cumsum(0).max().item() / 1e6


def main():
    study = studies.Study(studies.parser(__doc__, "local_learning", steps=1000))
    args, points = study.args, {}
    print("| Method | Rate | Validation (%) | Test (%) | Peak memory (MB) | Time (s) |")
    print("| --- " * 6 + "|")
    for name, build in METHODS.items():

        def train(rate, seed, build=build):
            start, net = time.process_time(), build().to(args.device)
            model = few_labels.fit(
                net, study.train, args.steps, rate, batch=BATCH, views=1, pixels=1
            )
            seconds = time.process_time() - start
            return [*(probing.accuracy(model, *part) for part in study.held_out), seconds]

        rate, scores = study.tuned(name, train, RATES)
        validation, test, seconds = zip(*scores, strict=True)
        memory = peak_megabytes(build().to(args.device), *(t[:BATCH].clone() for t in study.train))
        points[name] = memory, torch.tensor(test, device="cpu")
        cells = [*map(studies.spread, (validation, test)), f"{memory:.1f}", f"{min(seconds):.0f}"]
        print(f"| {name} | {rate} | {' | '.join(cells)} |", flush=True)

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, (memory, test) in points.items():
        axes.errorbar(memory, test.mean(), test.std(), marker="o", label=name)
    axes.set(xlabel="peak memory of a step (MB)", ylabel="test accuracy (%)", xlim=(0, None))
    axes.legend()
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
