"""Change a job in a way that must not change its gradient. It may be refused instead.

python -m tests.defaults.invariants 0 20000
"""

import argparse
import copy
import random
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from sidegrad import heads
from sidegrad import objectives as o

# How to build each, from the number of classes; its target; and the changes that do not apply.
BATCHWISE, ORDERED, PAIRED = {"split"}, {"tokens"}, {"split", "tokens"}
JOBS = {
    "SupCon": (lambda k: o.SupCon(), "labels", PAIRED),
    "SupCon, MLP": (lambda k: o.SupCon(head=heads.MLP(5, 6)), "labels", PAIRED),
    "NTXent": (lambda k: o.NTXent(), "labels", PAIRED),
    "maps": (lambda k: o.FeatureMapContrast(), "labels", BATCHWISE),
    "class maps": (lambda k: o.FeatureMapContrast(positives="class"), "labels", BATCHWISE),
    "CrossEntropy": (o.CrossEntropy, "labels", ORDERED),
    "CrossEntropy, Conv": (
        lambda k: o.CrossEntropy(head=heads.Conv(k, 6, norm="sample")),
        "labels",
        ORDERED,
    ),
    "CrossEntropy, BatchNorm": (lambda k: o.CrossEntropy(head=heads.Conv(k, 6)), "labels", PAIRED),
    "dense": (o.DenseCrossEntropy, "dense", set()),
    "dense, MLP": (lambda k: o.DenseCrossEntropy(head=heads.MLP(k, 6, cells=None)), "dense", set()),
    "dense, BatchNorm": (
        lambda k: o.DenseCrossEntropy(head=heads.Conv(k, 6, cells=None)),
        "dense",
        PAIRED,
    ),
    "Probe": (o.Probe, "labels", set()),
    "Hint": (lambda k: o.Hint(), "teacher", set()),
    "cosine": (lambda k: o.Hint("cosine"), "teacher", set()),
    "SoftTargets": (lambda k: o.SoftTargets(), "teacher", set()),
    "AttentionTransfer": (lambda k: o.AttentionTransfer(), "teacher", set()),
    "Relational": (lambda k: o.Relational(), "teacher", BATCHWISE),
    "sim": (lambda k: o.PredSim(k, "sim"), "labels", PAIRED),
    "predsim": (o.PredSim, "labels", {"padding", *PAIRED}),  # its classifier is sized by the length
    "Reconstruction": (lambda k: o.Reconstruction(), "images", PAIRED),
    "InfoPro": (lambda k: o.InfoPro(), "both", PAIRED),
    "PatchInfoNCE": (lambda k: o.PatchInfoNCE(1, 3, skip=0), "labels", PAIRED),
    "ForwardForward": (lambda k: o.ForwardForward(), "labels", set()),
    "ChannelCompetition": (lambda k: o.ChannelCompetition(2), "flags", set()),
    "Decorrelation": (lambda k: o.Decorrelation(0.5), "labels", BATCHWISE),
    # Its random matrix has a column for each element, in the order in which they lie.
    "DRTP": (o.DRTP, "labels", {"layout", "tokens"}),
}
LOOPS = ["checkpoint", "in place", "returned"]  # tried in every form, and past the first call
CHANGES = ["layout", "tokens", "padding", "split", "type", *LOOPS]


class Net(nn.Module):
    """Two layers at each position. The second returns its axes in `order`, as `form` makes them."""

    loop = None

    def __init__(self, inputs, width):
        super().__init__()
        self.stem, self.layer = nn.Linear(inputs, width), Layer(width)

    def forward(self, x, attention_mask=None):
        x = self.stem(x.movedim(1, -1)).tanh()
        if self.loop == "checkpoint":
            return checkpoint(self.layer, x, use_reentrant=False)
        return self.layer(x).mul_(-2) if self.loop == "in place" else self.layer(x)


class Layer(nn.Linear):
    form = "maps"

    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        if self.form in ("last", "tokens"):
            y = super().forward(x)
            return y.flatten(1, -2) if self.form == "tokens" else y
        conv = getattr(F, f"conv{x.ndim - 2}d")
        y = conv(x.movedim(-1, 1), self.weight[(..., *[None] * (x.ndim - 2))], self.bias)
        return y.movedim(0, -1).movedim(0, -1).contiguous() if self.form == "sequence" else y


class Job:
    def __init__(self, seed):
        r = self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.name = r.choice(list(JOBS))
        self.make, self.target, unfit = JOBS[self.name]
        self.change = r.choice([change for change in CHANGES if change not in unfit])
        self.reach = r.choice(["layer", "upstream", "isolated"])
        size = (lambda: 4) if r.random() < 0.5 else partial(r.choice, [4, 6])  # often all are equal
        self.positions, self.classes = [size() for _ in range(r.choice([1, 2]))], size()
        self.model, self.teacher = Net(2, size()).double(), Net(2, size()).double()
        self.x = torch.rand(size(), 2, *self.positions, dtype=torch.float64)
        self.labels = torch.randint(self.classes, (len(self.x) // 2,)).repeat(2)
        self.dense = torch.randint(self.classes, (len(self.x), *self.positions))

    def gradient(self, forms=("maps", "maps"), padding=None, parts=1, dtype=torch.float64, loop=()):
        model, teacher = (copy.deepcopy(each).to(dtype) for each in (self.model, self.teacher))
        model.layer.form, teacher.layer.form, model.loop = *forms, loop
        if forms[0] == "linear":  # torch's own module, which takes another route
            layer, model.layer = model.layer, nn.Linear(*model.layer.weight.shape)
            model.layer.weight, model.layer.bias = layer.weight, layer.bias
        source = sg.targets.Teacher(teacher) if self.target == "teacher" else None
        x, dense, options, mask = self.x.to(dtype), self.dense, {}, None
        if padding is not None:
            sides = padding * len(self.positions)
            options["attention_mask"] = F.pad(torch.ones_like(dense), sides)
            x, dense = F.pad(x, sides, value=0.9), F.pad(dense, sides)
            mask = sg.targets.Argument("attention_mask")
        dense = dense.flatten(1) if forms[0] == "tokens" else dense
        targets = {"labels": self.labels, "flags": self.labels % 2, "dense": dense, "images": x}
        target = (x, self.labels) if self.target == "both" else targets.get(self.target, x)
        objective = {"layer": self.make(self.classes)}
        net = sg.attach(model, objective, reach=self.reach, target=source, mask=mask).to(dtype)
        pieces = (
            [(x, target)] if parts == 1 else zip(x.chunk(parts), target.chunk(parts), strict=True)
        )
        for inputs, goal in pieces if loop == () else pieces * 2:
            if loop == "returned":
                output, loss = net(inputs, local_target=goal, return_local_loss=True)
                (0 * output.sum() + loss).backward()
            else:
                output = net(inputs, local_target=goal, local_scale=1 / parts, **options)
                (0 * output.sum()).backward()
        grads = [p.grad for p in net.parameters() if p.grad is not None]
        return torch.cat([grad.flatten() for grad in grads]).double()

    def changed(self):
        r = self.random
        if self.change in ("layout", *LOOPS):
            own = ["last", "linear", "sequence", *["maps"] * (self.change != "layout")]
            forms = [r.choice(own), r.choice(["maps", "last", "sequence"])]
            return {"forms": forms} | ({"loop": self.change} if self.change in LOOPS else {})
        if self.change == "tokens":
            return {"forms": ["tokens", r.choice(["maps", "tokens"])]}
        if self.change == "padding":
            more = r.choice([1, 2])
            return {"padding": r.choice([(more, 0), (0, more)])}
        return {"parts": 2} if self.change == "split" else {"dtype": torch.float32}


def check(seed):
    """Returns "same" or "refused", and fails if the gradient has changed."""
    job = Job(seed)
    try:
        found = job.gradient(**(changed := job.changed()))
    except ValueError as error:
        assert 'layer "layer"' in str(error)  # noqa: PT017
        return f"refused: {job.name}, {job.change}"
    if job.change in LOOPS:
        expected = job.gradient(changed["forms"], loop=None)
    else:
        expected = job.gradient(padding=(0, 0) if job.change == "padding" else None)
    # A gradient that cancels to zero leaves float32's rounding.
    tolerance, floor = (1e-2, 1e-5) if job.change == "type" else (1e-8, 1e-12)
    assert found.shape == expected.shape, f"{job.name}, {job.change}: the heads differ in size"
    error = (found - expected).norm()
    assert error <= tolerance * expected.norm() + floor, f"{job.name}, {job.change}: {error:.2g}"
    return "same"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    args, outcomes = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    for seed in range(args.first, args.first + args.count):
        try:
            outcomes[check(seed)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(f"Seed {seed}: {error!r}"[:200], flush=True)
    print(dict(outcomes))
    raise SystemExit(outcomes["failed"] > 0)


if __name__ == "__main__":
    main()
