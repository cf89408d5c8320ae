"""Does an added loss pay? Fashion-MNIST with 50 labelled images of each class.

Each method's option is chosen on validation images, and then tested with every seed. Finished runs
are kept, so the same command resumes.
"""

import statistics

import torch
from matplotlib.figure import Figure
from torch import nn

import sidegrad as sg
from recipes.fashion import few_labels, probing, studies
from recipes.fashion.few_labels import SHARE, conv_net, taught
from sidegrad import objectives as o
from sidegrad.targets import Layer

RATES, LOGIT_WEIGHTS = (0.002, 0.004, 0.008, 0.016), (0.3, 1, 3, 10)
WEIGHTS, SHARES = (0.01, 0.1, 1, 10, 100, 1000), (0.1, 0.3, 1, 3)
FORMS = {
    "default form": {},
    'positives="class"': {"positives": "class"},
    "positives_inside_log": {"positives_inside_log": True},
    "no positives in the denominator": {"positives_in_denominator": False},
}


class Transformer(nn.Module):
    """Three layers on the 49 patches of an image."""

    def __init__(self, width=48):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 4, 4)
        self.places = nn.Parameter(0.02 * torch.randn(49, width))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, **options) for _ in range(3))
        self.layers, self.norm = nn.Sequential(*layers), nn.LayerNorm(width)
        self.classifier = nn.Linear(width, 10)

    def forward(self, images):
        tokens = self.layers(self.patches(images).flatten(2).mT + self.places)
        return self.classifier(self.norm(tokens).mean(1))


class Study(studies.Study):
    rate = 0.004

    def teacher(self):
        """Twice as wide as the student, and trained on all training images."""
        torch.manual_seed(0)
        model, path = conv_net(32).to(self.args.device), self.folder / "teacher.pt"
        if not path.is_file():
            steps = 3 * self.args.steps
            few_labels.fit(sg.attach(model), self.train, steps, batch=64, views=1, pixels=1)
            torch.save(model.state_dict(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        model.load_state_dict(torch.load(path, self.args.device))
        print(
            f"The teacher's test accuracy is {probing.accuracy(model, *self.held_out[1]):.1f}%.\n"
        )
        return model

    def report(self, name, build, options, is_rate=False):
        """Print the best option's accuracies. Returns it, and those of each seed."""

        def rate(option):
            return option if is_rate else self.rate

        def train(option, seed):
            net, data = build(option).to(self.args.device), few_labels.some_of(self.train, 50, seed)
            model = few_labels.fit(net, data, self.args.steps, rate(option))
            return [probing.accuracy(model, *part) for part in self.held_out]

        best, scores = self.tuned(name, train, options, lambda option: f"{option} {rate(option)}")
        cells = " | ".join(map(studies.spread, zip(*scores, strict=True)))
        print(f"| {name} | {best} | {cells} |", flush=True)
        return best, scores

    def baseline(self, name, build):
        """Every method uses the plain model's best learning rate."""
        print("| Method | Option | Validation (%) | Test (%) |\n| --- | --- | --- | --- |")
        self.rate, scores = self.report(name, lambda _: sg.attach(build()), RATES, is_rate=True)
        return scores


def distilling(study):
    teacher = study.teacher()
    lines = {"no teacher": study.baseline("no teacher", conv_net)}
    weight, lines["logits"] = study.report(
        "logits", lambda w: taught(conv_net(), teacher, logits=w), (*LOGIT_WEIGHTS, 30, 100)
    )

    def hinted(hints, logits=None):
        return taught(conv_net(), teacher, hints=hints, logits=logits)

    fixed = {w: study.report("hints at weight", hinted, [w])[1] for w in WEIGHTS}
    shared = {
        s: study.report("hints at share", lambda s: hinted(sg.Share(s)), [s])[1] for s in SHARES
    }
    _, lines["logits and hints"] = study.report(
        f"logits at {weight}, and hints at share", lambda s: hinted(sg.Share(s), weight), SHARES
    )
    plot({"fixed weight": fixed, "share of the task's gradient": shared}, lines, study.args.plot)


def plot(panels, lines, path):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        tests = torch.tensor(list(runs.values()), device="cpu")[..., 1]
        axes.errorbar(list(runs), tests.mean(1), tests.std(1), marker="o", label="hints")
        for i, (name, scores) in enumerate(lines.items(), start=1):
            mean = statistics.mean(test for _, test in scores)
            axes.axhline(mean, color=f"C{i}", linestyle="--", label=name)
        axes.set(xscale="log", xlabel=title)
    figure.axes[0].set_ylabel("test accuracy (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=100)


def transformer(study):
    teacher = study.teacher()
    layers = {"layers.0": "stage2", "layers.1": "stage3", "layers.2": "stage3"}

    def student(**weights):
        return taught(Transformer(), teacher, layers=layers, **weights)

    study.baseline("transformer, no teacher", Transformer)
    weight, _ = study.report("transformer, logits", lambda w: student(logits=w), LOGIT_WEIGHTS)
    study.report("transformer, hints at share", lambda s: student(hints=sg.Share(s)), [SHARE])
    name = f"transformer, logits at {weight}, and hints at share"
    study.report(name, lambda s: student(hints=sg.Share(s), logits=weight), [SHARE])


def without_teacher(study):
    def from_itself(share):
        terms = (1, o.CrossEntropy(10), 0), (1, o.SoftTargets(), 1), (1, o.Hint(), 2)
        options = {"target": (None, Layer(""), Layer("stage4")), "weight": sg.Share(share)}
        return sg.attach(
            conv_net(), {"stage[123]": o.WeightedSum(*terms)}, reach="upstream", **options
        )

    def contrastive(share):
        conv = nn.LazyConv2d(32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()
        head = nn.Sequential(*conv, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 128))
        objectives = {"stage?": o.NTXent(0.5, head)}
        return sg.attach(conv_net(), objectives, weight=sg.Share(share), reach="upstream")

    study.baseline("no teacher", conv_net)
    study.report("self-distillation at share", from_itself, (0.03, 0.1, 0.3, 1))
    study.report("contrastive deep supervision at share", contrastive, (0.03, 0.1, 0.3, 1))


def founding(study):
    study.baseline("no teacher", conv_net)
    for name, form in FORMS.items():

        def build(share, form=form):
            objectives = {"stage[12].0": o.FeatureMapContrast(**form)}
            return sg.attach(conv_net(), objectives, weight=sg.Share(share))

        study.report(f"{name}, at share", build, (0.03, 0.3))


JOBS = {"distilling": distilling, "transformer": transformer}
JOBS |= {"without-teacher": without_teacher, "founding": founding}


def main():
    flags = studies.parser(__doc__, "distilling", steps=800)
    flags.add_argument("job", choices=JOBS)
    study = Study(flags)
    JOBS[study.args.job](study)
