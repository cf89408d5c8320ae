"""One small model on every route, and the same routes in plain float64 autograd."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg

ROUTES = ["layer", "module", "upstream", "isolated", "feedback", "direct"]
ROUTES += ["share", "teacher", "later"]
WAYS = ["injected", "returned"]
WEIGHT = 0.7


class Model(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 1)
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        inner = nn.Conv2d(4, 4, 1, bias=False)
        self.block = nn.Sequential(inner, norm(4), nn.SiLU(inplace=True))
        self.last = nn.Linear(36, 3)

    def convolve(self, x):
        return F.silu(self.conv(x), inplace=True)

    def forward(self, x, labels=None):
        x = self.convolve(self.stem(x).tanh())
        logits = self.last(self.block(x).flatten(1))
        return logits if labels is None else F.cross_entropy(logits, labels)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(36, 3)

    def forward(self, output, target):
        logits = self.linear(output.flatten(1))
        if not isinstance(target, tuple):
            return F.cross_entropy(logits, (target + 1) % 3)
        goal = target[1].to(logits.dtype)
        return 5 * F.mse_loss(output if goal.ndim > 2 else logits, goal) + self(output, target[0])


def site(route):
    return "block" if route in ("module", "upstream", "isolated", "share") else "conv"


def weight_for(route, number):
    return sg.Share(number) if route == "share" else number


def options_for(route, teacher):
    """The reach and the target."""
    source = {"teacher": sg.targets.Teacher(teacher), "later": sg.targets.Layer("last")}.get(route)
    reach = {"upstream": "upstream", "share": "upstream", "isolated": "isolated"}.get(
        route, "layer"
    )
    return {"reach": reach, "target": source and (None, source)}


def batch(seed, dtype=torch.float64, size=6):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 2, 3, 3, generator=generator, device="cpu")
    y = torch.randint(3, (size,), generator=generator, device="cpu")
    return x.to(torch.get_default_device(), dtype), y.to(torch.get_default_device())


def build(route, dtype=torch.float64, norm=nn.BatchNorm2d, edit=None, **more):
    """The wrapper, sized, and its oracle. `edit` changes the model before attaching."""
    torch.manual_seed(0)
    model, head = Model(norm).to(dtype), Head().to(dtype)
    bare = copy.deepcopy(model)
    feedback = {
        "feedback": {"conv": sg.feedback.Random(), "last": sg.feedback.KolenPollack()},
        "direct": {"last": sg.feedback.Direct(), "conv": sg.feedback.Direct()},
    }.get(route)
    teacher = Model(norm).to(dtype)
    options = options_for(route, teacher) | {"weight": weight_for(route, WEIGHT)}
    if edit is not None:
        edit(model)
    net = sg.attach(model, {site(route): head}, feedback=feedback, **options, **more)
    if route == "direct":
        loss_of(net, "returned", *batch(0, dtype))
    matrices = {name: rule.backward_weight for name, rule in net.feedback.items()}
    return net, Oracle(route, bare, head, matrices, copy.deepcopy(teacher).double())


def loss_of(net, way, x, y, factor=1.0, **options):
    """The loss to call backward on, times `factor`."""
    if way == "injected":
        options = options or {"local_scale": factor}
        return F.cross_entropy(net(x, local_target=y, **options), y) * factor
    logits, local = net(x, local_target=y, return_local_loss=True)
    return (F.cross_entropy(logits, y) + local) * factor


def own_loss_of(model, way, x, y):
    """The same from a model that is attached in place, and computes the task's loss itself."""
    if way == "injected":
        return model(x, y, local_target=y, local_scale=sg.ModelLoss())
    return sum(model(x, y, local_target=y, return_local_loss=True))


class Oracle(nn.Module):
    """Its parameters are in the wrapper's order. Nothing in it uses sidegrad."""

    def __init__(self, route, model, head, matrices, teacher):
        super().__init__()
        self.route, self.weight, self.ranks = route, WEIGHT, 1
        self.taught = lambda x: teacher.conv(teacher.stem(x).tanh()).detach()
        self.model, self.head = model.double(), copy.deepcopy(head).double()
        self.matrices = {
            name: matrix.detach().double().clone() for name, matrix in matrices.items()
        }
        if route == "feedback":
            self.learned = nn.ParameterList([self.matrices.pop("last")])

    def forward(self, x, y):
        """The task's loss plus the weighted local loss."""
        m, route, x = self.model, self.route, x.double()
        a = m.stem(x).tanh()
        z = m.conv(a.detach() if route in ("feedback", "direct") else a)
        if route == "feedback":  # a term of value zero carries the gradient through B
            z = z + F.conv2d(a - a.detach(), self.matrices["conv"], padding=1)
        b = m.block(F.silu(z))
        if site(route) == "conv":
            features = m.conv(a.detach())
        else:
            features = m.block(F.silu(z).detach()) if route == "module" else b
        b = b.flatten(1)
        logits = m.last(b.detach() if route in ("isolated", "feedback", "direct") else b)
        if route == "feedback":
            (learned,) = self.learned
            logits = logits + F.linear(b - b.detach(), learned.detach())
            logits = logits + F.linear(b.detach(), learned - learned.detach())
        if route == "direct":
            for name, activation in (("conv", a.flatten(1)), ("last", b)):
                logits = logits + F.linear(activation - activation.detach(), self.matrices[name])
        goal = {"teacher": self.taught(x), "later": logits.detach()}.get(route)
        local, task = (
            self.head(features, y if goal is None else (y, goal)),
            F.cross_entropy(logits, y),
        )
        self.logged = local.detach()
        if route != "share":
            return task + self.weight * local
        g, u = (torch.autograd.grad(t, features, retain_graph=True)[0] for t in (task, local))
        parts = zip(g.chunk(self.ranks), u.chunk(self.ranks), strict=True)
        h = torch.cat([self.weight * g.norm() * u / u.norm() for g, u in parts])
        return task + self.head(features.detach(), y) + (features * h).sum()


def assert_close(found, expected, tolerance=1e-10):
    """Compare tensor by tensor, relative to each one's norm."""
    for i, (ours, right) in enumerate(zip(found, expected, strict=True)):
        ours = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
        error = (ours.double() - right).norm()
        assert error <= tolerance * right.norm(), f"tensor {i} is off by {error / right.norm():.2g}"


def assert_same_gradients(net, oracle, tolerance=1e-10):
    assert_close(*([p.grad for p in each.parameters()] for each in (net, oracle)), tolerance)


def assert_logged(net, oracle, tolerance=1e-10):
    assert_close(net.losses.values(), [oracle.logged], tolerance)
