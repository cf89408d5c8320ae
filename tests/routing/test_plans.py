"""A plan is decided once, and whatever changes between two calls takes effect in the second."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import sidegrad as sg
from benchmarks.common.measuring import tensor_megabytes
from sidegrad import heads
from sidegrad import objectives as o
from tests.oracles import contrast


class Job:
    def __init__(self, objective, reach):
        convs = nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 3, 3, padding=1)
        self.model, self.conv = nn.Sequential(*convs).double(), convs[2]
        self.net, self.reach = sg.attach(self.model, {"2": objective}, reach=reach), reach
        self.objective = self.net.objectives["2"]
        self.x, self.y = torch.randn(6, 2, 9, 9).double(), torch.arange(6) % 3

    def step(self):
        self.net.zero_grad()
        self.net(self.x, local_target=self.y, local_scale=1.0).sin().sum().backward()

    def expected(self):
        """By plain autograd. Only a head that is not the default one is called as a module."""
        objective, head, y = self.objective, self.objective.head, torch.as_tensor(self.y).long()
        hidden = self.model[:2](self.x)
        output = self.conv(hidden.detach() if self.reach == "layer" else hidden)
        if isinstance(head, nn.Sequential):
            rows = head(output)
        else:
            rows = F.linear(F.adaptive_avg_pool2d(output, 3).flatten(1), head.weight, head.bias)
            rows = rows * getattr(self, "hooked", 1)
        y = y.where(y != objective.ignore_index, -100)
        if isinstance(objective, o.SupCon):
            loss = contrast(rows, y, objective.temperature)
        else:
            smoothing = objective.label_smoothing
            loss = F.cross_entropy(rows, y, objective.class_weights, label_smoothing=smoothing)
        loss = loss + (self.reach != "isolated") * self.conv(hidden).sin().sum()
        trained = [p for p in self.net.parameters() if p.requires_grad]
        return trained, torch.autograd.grad(loss, trained)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def hook(job, register):
    job.hooked = 3
    return register(lambda module, _, rows: 3 * rows if module is job.objective.head else None)


def own_head(job):
    job.objective.head = nn.Sequential(nn.Flatten(), nn.Linear(243, 3).double())


def new_parameter(module):
    module.weight = nn.Parameter(2 * module.weight.detach())


CHANGES = {
    "nothing": lambda job: None,
    "stride": lambda job: setattr(job.conv, "stride", (2, 2)),
    "padding": lambda job: setattr(job.conv, "padding", (0, 2)),
    "dilation": lambda job: setattr(job.conv, "dilation", (2, 1)),
    "padding mode": lambda job: setattr(job.conv, "padding_mode", "circular"),
    "no bias": lambda job: setattr(job.conv, "bias", None),
    "layer's weight": lambda job: new_parameter(job.conv),
    "parametrization": lambda job: parametrize.register_parametrization(
        job.conv, "weight", Doubled()
    ),
    "frozen weight": lambda job: job.conv.weight.requires_grad_(False),
    "head's weight": lambda job: new_parameter(job.objective.head),
    "frozen head": lambda job: job.objective.requires_grad_(False),
    "own head": own_head,
    "hook": lambda job: hook(job, job.objective.head.register_forward_hook),
    "global hook": lambda job: hook(job, nn.modules.module.register_module_forward_hook),
    "temperature": lambda job: setattr(job.objective, "temperature", 0.7),
    "smoothing": lambda job: setattr(job.objective, "label_smoothing", 0.2),
    "class weights": lambda job: setattr(job.objective, "class_weights", torch.rand(3).double()),
    "ignored class": lambda job: setattr(job.objective, "ignore_index", 1),
    "labels in place": lambda job: job.y.copy_(job.y // 2),
    "labels as a list": lambda job: setattr(job, "y", job.y.tolist()),
    "labels as bytes": lambda job: setattr(job, "y", job.y.byte()),
    "small maps": lambda job: setattr(job, "x", job.x[:, :, :2, :3]),
    "batch": lambda job: vars(job).update(x=job.x[:5], y=job.y[:5]),
    "layout": lambda job: job.net.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("build", [o.SupCon, lambda: o.CrossEntropy(3)])
def test_a_change_between_two_calls(build, reach, change):
    job = Job(build(), reach)
    for _ in range(3):
        job.step()
    handle = CHANGES[change](job)
    try:
        job.step()
        trained, expected = job.expected()
    finally:
        if change == "global hook":
            handle.remove()
    torch.testing.assert_close([p.grad for p in trained], list(expected))


def test_labels_are_checked_again_when_their_form_changes():
    job = Job(o.CrossEntropy(3), "layer")
    for _ in range(3):
        job.step()
    with pytest.raises(ValueError, match=r'(?s)Expected 6 integer labels.*"2".*\(6, 3, 9, 9\)'):
        job.net(job.x, local_target=job.y[:4])


def test_a_dilation_that_changes_within_one_call():
    class Trident(nn.Sequential):
        def forward(self, x):
            for size in (1, 2):
                self[0].dilation = self[0].padding = (size, size)
                x = self[0](x)
            return x

    model, x = Trident(nn.Conv2d(2, 2, 3)), torch.randn(2, 2, 5, 5)
    torch.testing.assert_close(sg.attach(model, {"0": lambda y, _: y.sum()})(x), model(x))


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


def warm_step(model, objective, x, y, **options):
    net = sg.attach(model, {nn.Conv2d: objective}, **options)

    def step():
        net(x, local_target=y, local_scale=1.0).mean().backward()

    for _ in range(3):
        step()
        torch.optim.SGD(net.parameters(), 0).step()
    return step


@pytest.mark.parametrize("reach", ["layer", "upstream"])
@pytest.mark.parametrize(("objective", "most"), [(o.CrossEntropy(4), 80), (o.SupCon(), 150)])
def test_python_calls_for_each_term(objective, most, reach):
    x, y, counts = torch.randn(32, 16, 16, 16), torch.arange(32) % 4, []
    for depth in (4, 8):
        model = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(depth)))
        counts.append(python_calls(warm_step(model, objective, x, y, reach=reach)))
    assert (counts[1] - counts[0]) / 4 <= most


def peak(objective, y):
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    x = torch.randn(8, 16, 32, 32)
    return tensor_megabytes(warm_step(nn.Sequential(*layers), objective, x, y))


@pytest.mark.parametrize("head", [heads.Conv, heads.Pyramid])
def test_a_head_with_batch_norm_keeps_no_activations(head):
    y = torch.arange(8) % 4
    ours, stateless = (peak(o.CrossEntropy(head=head(4, norm=n)), y) for n in ("batch", "sample"))
    assert ours < 1.35 * stateless


def test_class_weights_are_no_state():
    y = torch.randint(19, (8, 32, 32))
    ours, plain = (peak(o.DenseCrossEntropy(19, class_weights=w), y) for w in ([1] * 19, None))
    assert ours < 1.05 * plain


def test_masked_generation_keeps_no_activations():
    class Kept(o.MaskedGeneration):
        needs_forward = True

    target = torch.randn(8, 16, 32, 32)
    assert peak(o.MaskedGeneration(), target) < 0.55 * peak(Kept(), target)


def test_an_optimizer_for_each_parameter_takes_linear_work():
    def calls(depth):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth)))
        net = sg.attach(model, {nn.Linear: lambda y, _: y.sum()})
        optimizers = {p: torch.optim.SGD([p], 0) for p in net.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            parameter.grad = None

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        return [python_calls(lambda: net(torch.ones(2)).sum().backward()) for _ in range(3)][-1]

    assert calls(100) < 10.5 * calls(10)


def test_an_objective_with_buffers_may_use_a_tensor_of_the_models_graph():
    class Comparing(nn.BatchNorm1d):
        def forward(self, output, _):
            return (super().forward(output) * kept[-1]).sin().mean()

    model, kept = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64)).double(), []
    model[0].register_forward_hook(lambda *io: kept.append(io[2]))
    plain, objective = copy.deepcopy((model, Comparing(64).double()))
    net, x = sg.attach(model, {"1": copy.deepcopy(objective)}), torch.randn(512, 4).double()
    net(x).sum().backward()
    (plain(x).sum() + objective(plain[1](kept[-1].detach()), None)).backward()
    grads = [[p.grad for p in each.parameters()] for each in (net, nn.Sequential(plain, objective))]
    torch.testing.assert_close(*grads)


def test_time_steps_with_a_readout_take_linear_work():
    class Leaky(nn.Linear):
        def forward(self, x):
            self.potential = 0.9 * getattr(self, "potential", 0) + super().forward(x)
            return self.potential.sigmoid()

    class Net(nn.Sequential):
        def forward(self, sequence):
            return sum(map(super().forward, sequence))

    model, reach = Net(Leaky(4, 4), nn.Linear(4, 4)), sg.Isolated(skips="detach")
    net = sg.attach(model, {"0": lambda y, _: y.sum()}, reach=reach)
    net(torch.randn(2, 3, 4))
    short, long = (python_calls(lambda n=n: net(torch.randn(n, 3, 4))) for n in (20, 200))
    assert long < 10.5 * short
