"""Draw a small random program: a model, what is attached to it, and how it is trained.

Every tensor has the shape `SHAPE`, so any part fits anywhere. Nothing here imports sidegrad.
"""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SHAPE = (2, 2, 3, 3)
AFFINE = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)


class _InPlaceProduct(torch.autograd.Function):
    """sin(x) * w. Like a fused kernel, its backward overwrites what it saved."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x.clone(), w)
        return x.sin() * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        for_w = (grad * x.sin()).sum((0, 1, 2))
        return x.data.cos_().mul_(w * grad), for_w


class Gain(nn.Module):
    """sin(x) * w, written in one of several ways."""

    def __init__(self, style):
        super().__init__()
        self.style, self.weight = style, nn.Parameter(torch.rand(3) + 0.5)

    def forward(self, x):
        if self.style == "fused":
            return _InPlaceProduct.apply(x, self.weight)
        if self.style == "linear":
            return F.linear(x.sin(), self.weight.diag())
        return x.sin() * self.weight


LEAVES = [
    lambda r: nn.Linear(3, 3, bias=r.random() < 0.7),
    lambda r: nn.Conv2d(2, 2, 3, padding=1, groups=r.choice([1, 2]), bias=r.random() < 0.7),
    lambda r: nn.Conv2d(2, 2, 3, padding="same", padding_mode=r.choice(["zeros", "circular"])),
    lambda r: nn.ConvTranspose2d(2, 2, 1),
    lambda r: nn.BatchNorm2d(2),
    lambda r: r.choice([nn.GroupNorm(1, 2), nn.LayerNorm(3), nn.PReLU()]),
    lambda r: r.choice([nn.Tanh(), nn.SiLU(inplace=True), nn.Dropout(0.3), nn.Identity()]),
    lambda r: Gain(r.choice(["fused", "fused", "linear", "plain"])),
]
EDITS = {
    "in place": lambda x: x.mul_(1.5),
    "in place, on a view": lambda x: (x[:, :1].mul_(-0.5), x)[1],
    "transpose": lambda x: x.mT,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "detach": lambda x: x.detach(),
    "half detached": lambda x: x + x.detach().sin(),
}


def _plain_call(module, x, checkpointed):
    if checkpointed:
        return checkpoint(lambda x: module(x.clone()), x, use_reentrant=False)
    return module(x)


class Composite(nn.Module):
    """Runs `steps`, each a verb and its argument, on one tensor and a stack of skips."""

    def __init__(self, parts, steps, shared):
        super().__init__()
        self.parts, self.steps, self.shared = nn.ModuleList(parts), steps, shared

    def forward(self, x, call=_plain_call):
        skips = []
        for verb, argument in self.steps:
            if verb in ("call", "checkpoint"):
                part = self.parts[argument]
                x = x.to(part.place)
                if isinstance(part, nn.Dropout) or (
                    isinstance(part, nn.GroupNorm) and not self.shared.any_layout
                ):
                    x = x.contiguous()
                x = call(part, x, verb == "checkpoint")
            elif verb == "edit":
                x = EDITS[argument](x)
            elif verb == "fork":
                skips.append(x.clone() if argument else x)
            elif verb == "join" and skips:
                x = x + skips.pop().to(x.device).sin()
            elif verb == "leak":  # a tensor leaves by a side door, for the task's loss
                leaked, recomputed = x.cos(), not torch.compiler.is_dynamo_compiling()
                recomputed = recomputed and torch._C._current_graph_task_id() >= 0
                self.shared.leaked += [] if recomputed else [leaked]
        return x.to(self.place)


class Objective(nn.Module):
    """Optionally with a head, with a memory of its last input, and working in place."""

    def __init__(self, head, memory, in_place):
        super().__init__()
        self.head, self.memory, self.in_place = head, memory, in_place

    def forward(self, output, target):
        output = output.mul_(0.7) if self.in_place else output
        if self.head is not None:
            output = self.head(output.to(self.head.weight.device))
        ramp = torch.linspace(0.5, 1.5, output.numel(), dtype=output.dtype, device=output.device)
        shift = target.to(output.device)
        if self.memory is not None:
            shift = shift + self.memory.value.to(output.device)
            self.memory.value = output.detach().flatten()[0].to(self.memory.value.device, copy=True)
        return (output.flatten() * ramp + shift).sin().mean()


class Joining(Objective):
    """One loss for all runs of its layer, in which each run's gradient depends on the others."""

    joins_runs = True

    def forward(self, outputs, target):
        outputs = [output.mul_(0.9) if self.in_place else output for output in outputs]
        mixed = sum(0.3 * (k + 1) * output for k, output in enumerate(outputs)) * outputs[0].cos()
        return super().forward(mixed, target)


@dataclass
class Shared:
    any_layout: bool  # torch itself crashes on a channels_last GroupNorm whose input is constant
    leaked: list = field(default_factory=list)


class Program:
    """The same seed gives the same program, on new tensors.

    With `runs`, objectives may join the runs of their layers, and the inputs may be views.
    """

    def __init__(self, seed, devices, compiled=False, runs=False):
        r = self.random = random.Random(seed)
        self.devices, self.pool = r.sample(devices, r.randint(1, len(devices))), []
        self.seed, self.on_host = seed, devices == ["cpu"]
        self.reseed()
        self.shared = Shared(any_layout=r.random() < 0.4 and self.on_host)
        self.model = self._composite(depth=2).double()
        self.modules = {n: m for n, m in self.model.named_modules() if hasattr(m, "place")}
        self.way = r.choice(["injected", "returned"])
        self.calls = r.choice([1, 2, 3] if runs else [1, 1, 2])
        self.has_views = runs and r.random() < 0.7
        self.inputs = [
            torch.randn(SHAPE, device=self.model.place).double() for _ in range(self.calls)
        ]
        if self.shared.any_layout or r.random() < 0.6:
            self.inputs = [x.requires_grad_() for x in self.inputs]
        self.scale = r.choice([1.0, 0.5])
        fused = any(getattr(module, "style", "") == "fused" for module in self.pool)
        self.backwards = 1 if fused else r.choice([1, 1, 2])
        if compiled:  # torch refuses a second backward through a graph that it has compiled for one
            self.backwards = 1
        self.is_in_place = seed % 5 == 4
        self._attach()
        for name, objective in self.objectives.items() if runs else ():
            if r.random() < 0.6:
                self.objectives[name] = Joining(objective.head, None, objective.in_place)

    def reseed(self):
        (torch.default_generator if self.on_host else torch).manual_seed(self.seed)  # for speed

    def _attach(self):
        r, memory = self.random, None
        self.objectives, self.reaches, self.weights, self.rules = {}, {}, {}, {}
        cuts = r.random() < 0.4
        for name in r.sample(list(self.modules), min(len(self.modules), r.randint(1, 3))):
            if r.random() < 0.25 and (memory is None or r.random() < 0.5):
                memory = nn.Module()
                memory.register_buffer("value", torch.zeros((), dtype=torch.float64))
            head = nn.Linear(3, 3).to(r.choice(self.devices), torch.float64)
            parts = (head if r.random() < 0.4 else None, memory if r.random() < 0.7 else None)
            self.objectives[name] = Objective(*parts, in_place=r.random() < 0.2)
            self.reaches[name] = r.choice(["layer", "layer", "upstream"] + ["isolated"] * 3 * cuts)
            self.weights[name] = r.choice([0.7, 0.7, 0.7, 0.7, -1.0, 0.0])
        for name, module in self.modules.items() if r.random() < 0.5 else ():
            if isinstance(module, AFFINE) and r.random() < 0.5:
                self.rules[name] = r.choice(["Random", "KolenPollack"])
            elif name and not cuts and r.random() < 0.2:
                self.rules[name] = "Direct"

    def _composite(self, depth):
        r, parts, steps = self.random, [], []
        for _ in range(r.randint(1, 3)):
            if r.random() < 0.2:
                steps.append(("fork", r.random() < 0.5))
            parts.append(self._part(depth))
            # torch's checkpoint is safe neither from two devices' threads nor for their generators.
            places = {module.place for module in parts[-1].modules() if hasattr(module, "place")}
            verb = "checkpoint" if r.random() < 0.15 and len(places) == 1 else "call"
            steps.append((verb, len(parts) - 1))
            if r.random() < 0.4:
                edits = [edit for edit in EDITS if edit != "detach" or not self.shared.any_layout]
                steps.append(("edit", r.choice(edits)))
            steps += [
                (verb, None) for verb, odds in (("join", 0.5), ("leak", 0.05)) if r.random() < odds
            ]
        composite = Composite(parts, steps, self.shared)
        composite.place = r.choice(self.devices)
        return composite

    def _part(self, depth):
        r = self.random
        if self.pool and r.random() < 0.2:  # a module that runs again
            return r.choice(self.pool)
        if depth and r.random() < 0.35:
            part = self._composite(depth - 1)
        else:
            part, place = r.choice(LEAVES)(r), r.choice(self.devices)
            part.to(place).place = place
            alike = [m for m in self.pool if repr(m) == repr(part) and m.place == place]
            if alike and hasattr(part, "weight") and r.random() < 0.5:
                part.weight = r.choice(alike).weight
            elif not self.shared.any_layout and r.random() < 0.15:
                part.requires_grad_(False)
        self.pool.append(part)
        return part

    def task(self, output):
        loss = sum(
            (2 * each).cos().mean().to(output.device) for each in (output, *self.shared.leaked)
        )
        self.shared.leaked.clear()
        return loss

    def target(self, call):
        return torch.tensor(
            0.3 + call * (not self.has_views), dtype=torch.float64, device=self.model.place
        )
