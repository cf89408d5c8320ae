"""One run: a step with no host sync, which is saved when time is up and resumes exactly."""

import copy
import math
import pickle
import time
from functools import partial

import torch
import torch.nn.functional as F
from tqdm import tqdm

from recipes.cifar import data
from recipes.cifar.methods import Job, Method, builder
from recipes.cifar.models import MODELS

SAVE_EVERY = 120  # seconds


class OutOfTimeError(Exception):
    pass


class UnreadableError(Exception):
    """Its argument is the file."""


def half_type(device):
    """What autocast computes in, if anything. A T4 would only emulate bfloat16."""
    if device.type != "cuda":
        return None
    return (
        torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    )


def peak_megabytes(function, device):
    """The most that the tensors of `function` add to those that were there."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor([0, *changes]).cumsum(0).max().item() / 1e6


class Run:
    """The step reads `picked` and `rate`, which the loop fills in place, so a replay sees them."""

    def __init__(self, args, train, method, seed, rate):
        self.args, self.train, self.seed, device = args, train, seed, args.device
        self.name, self.peak, self.curves = method, rate, []
        self.batch = min(args.batch, len(train.labels))
        self.labelled = max(1, round(args.labels * len(train.labels)))
        self.picked = torch.arange(self.batch, device=device)
        self.rate = torch.full((), rate, device=device)
        self.half = torch.bfloat16 if args.bfloat16 else half_type(device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.half is torch.float16)
        torch.manual_seed(seed)
        model = MODELS[args.model](data.CLASSES[args.set], args.width).to(device)
        x, y = self.draw()
        built = builder(method)(Job(model, data.CLASSES[args.set], x, args.labels == 1, self.rate))
        self.method = built if isinstance(built, Method) else Method(built)
        self.net = self.method.net.to(memory_format=torch.channels_last)
        self.net.initialize(x, local_target=y)
        self.optimizer = (self.method.optimizer or self._sgd)(self.rate)
        self.call = torch.compile(self.net) if args.step == "compiled" else self.net
        self.replays = args.step == "graph" and built is self.net and not self.net.optimizers
        self.state = [] if self.method.state is None else list(self.method.state(self))
        self.resumes = self.method.step is None or self.method.state is not None
        rates = [(group, group["lr"]) for group in self._groups()]
        self.peaks = [(group, lr.clone()) for group, lr in rates if torch.is_tensor(lr)]
        of_blocks = [g["lr"] for each in self.net.optimizers.values() for g in each.param_groups]
        if len(args.rates) > 1 and of_blocks and not any(map(torch.is_tensor, of_blocks)):
            raise SystemExit(
                f"The blocks of {method} have learning rates of their own, so --rates would not "
                "reach them. Build their optimizers with lr=job.rate, or give one rate."
            )

    def _groups(self):
        return [g for o in (self.optimizer, *self.net.optimizers.values()) for g in o.param_groups]

    def _schedule(self, factor):
        if not any(group["lr"] is self.rate and "initial_lr" in group for group, _ in self.peaks):
            self.rate.fill_(self.peak * factor)
        for group, peak in self.peaks:
            if group["lr"] is not self.rate and "initial_lr" not in group:  # as a scheduler adds
                torch.mul(peak, factor, out=group["lr"])

    def _sgd(self, rate):
        rest = self.net.block_parameters()[None] if self.net.optimizers else self.net.parameters()
        trained = [p for p in rest if p.requires_grad]
        options = {"weight_decay": self.args.decay, "nesterov": True, "fused": True}
        optimizer = torch.optim.SGD(trained, rate, 0.9, **options)
        for p in trained:  # a CUDA graph needs them to stay in place
            optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
        return optimizer

    def draw(self):
        images, labels = self.train.images[self.picked] / 255, self.train.labels[self.picked]
        views = [data.cropped_and_flipped(images)]
        views += [
            data.recoloured(data.cropped_and_flipped(images)) for _ in range(self.args.views - 1)
        ]
        labels = labels.where(self.picked < self.labelled, -100)
        return data.normalised(torch.cat(views)), labels.repeat(self.args.views)

    def autocast(self):
        kind, casts = self.args.device.type, self.half is not None
        return torch.autocast(kind, self.half, enabled=casts, cache_enabled=False)

    def backward(self, x, y):
        with self.autocast():
            loss = F.cross_entropy(self.call(x, local_target=y, local_scale=self.scaler), y)
        self.scaler.scale(loss).backward()

    def step(self, x, y):
        self.optimizer.zero_grad()
        self.backward(x, y)
        self.scaler.step(self.optimizer)  # a fused optimizer skips on the device
        self.scaler.update()

    def advance(self):
        (self.method.step or Run.step)(self, *self.draw())

    def optimizer_states(self):
        optimizers = self.optimizer, *self.net.optimizers.values()
        return [o.state[p] for o in optimizers for group in o.param_groups for p in group["params"]]

    def fit(self, name, path, deadline, measure=None):
        """Returns a step's peak memory in MB, and the seconds. `measure(run)` adds to `curves`."""
        args, each = self.args, len(self.train.labels) // self.batch
        total, saved = args.epochs * each, self._state(0, 0.0)
        self._schedule(0)
        # Trial steps would advance whatever a method's own step keeps.
        twin = (
            self
            if self.method.step is None
            else Run(args, self.train, self.name, self.seed, self.peak)
        )
        memory, step = twin._megabytes(), self._replayed() if self.replays else self.advance
        del twin
        try:
            saved = torch.load(path, "cpu", weights_only=False) if path.is_file() else saved
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            raise UnreadableError(path) from None
        self._restore(saved)  # this also undoes the trial steps
        start = last = time.monotonic()
        steps, order = range(saved["step"], total), None
        for i in tqdm(steps, name, total, initial=saved["step"], unit="step", mininterval=2):
            is_due = (now := time.monotonic()) > min(deadline, last + SAVE_EVERY)
            if is_due and self.resumes and i > saved["step"]:
                torch.save(
                    self._state(i, saved["seconds"] + now - start), path.with_suffix(".part")
                )
                path.with_suffix(".part").replace(path)
                if (last := now) > deadline:
                    raise OutOfTimeError
            if order is None or i % each == 0:
                order = self._order(i // each, each)
            self.picked.copy_(order[i % each])
            share = (i + 0.5) / total  # a twentieth warms up, and all of it follows a cosine
            self._schedule(min(1, 20 * share) * (1 + math.cos(math.pi * share)) / 2)
            step()
            if (i + 1) % each == 0 and (measure or self.method.after_epoch):
                start += self._after_epoch(i // each, measure)
        self.rate.item()  # waits for the device
        return memory, saved["seconds"] + time.monotonic() - start

    def _after_epoch(self, epoch, measure):
        """Returns the seconds that it took. Training goes on with the same random numbers."""
        self.rate.item()
        start, modes = time.monotonic(), [(m, m.training) for m in self.net.modules()]
        with torch.random.fork_rng([self.args.device] if self.rate.is_cuda else []):
            if measure is not None:
                self.curves.append(measure(self))
            if self.method.after_epoch is not None:
                self.method.after_epoch(self, epoch)
        for module, mode in modes:
            module.training = mode
        return time.monotonic() - start

    @torch.no_grad()
    def accuracy(self, split):
        model, batches = self.net.model.eval(), (t.split(500) for t in split)
        with self.autocast():
            right = sum(
                (model(data.normalised(x / 255)).argmax(1) == y).sum()
                for x, y in zip(*batches, strict=True)
            )
        return 100 * right.item() / len(split.labels)

    def _order(self, epoch, steps):
        """With few labels, a quarter of each batch is drawn from the labelled images."""
        generator = torch.Generator().manual_seed(1000 * self.seed + epoch)
        order = torch.randperm(len(self.train.labels), generator=generator)
        order = order[: steps * self.batch].view(steps, -1)
        if self.args.labels < 1:
            order[:, : -(-self.batch // 4)].random_(self.labelled, generator=generator)
        return order.to(self.args.device)

    def _state(self, step, seconds):
        random = torch.cuda if self.rate.is_cuda else torch
        states = {"net": self.net.state_dict(), "optimizers": self.optimizer_states()}
        states["groups"] = [{k: v for k, v in g.items() if k != "params"} for g in self._groups()]
        states["weights"], states["curves"] = dict(self.net.weights), self.curves
        states = copy.deepcopy(states | {"own": [each.state_dict() for each in self.state]})
        rest = {"rng": random.get_rng_state(), "scaler": self.scaler.state_dict()}
        return {"step": step, "seconds": seconds, **states, **rest}

    def _restore(self, saved):
        """In place, since a CUDA graph holds the tensors' addresses."""
        self.net.load_state_dict(saved["net"])
        states = [*self.optimizer_states(), *self._groups()]
        for state, stored in zip(states, [*saved["optimizers"], *saved["groups"]], strict=True):
            tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
            for key in state.keys() - {"params"}:
                del state[key]
            state.update({k: tensors[k].copy_(v) if k in tensors else v for k, v in stored.items()})
        for each, stored in zip(self.state, saved["own"], strict=True):
            each.load_state_dict(stored)
        for name, weight in saved["weights"].items():
            present = self.net.weights[name]
            self.net.weights[name] = present.copy_(weight) if torch.is_tensor(present) else weight
        self.curves = saved["curves"]
        self.scaler.load_state_dict(saved["scaler"])
        (torch.cuda if self.rate.is_cuda else torch).set_rng_state(saved["rng"])

    def _megabytes(self):
        """The most that forward and backward add to what was there, gradients included."""
        self.advance()
        self.optimizer.zero_grad()
        batch = self.draw()
        measured = partial(self.method.step or Run.backward, self, *batch)
        return peak_megabytes(measured, self.args.device)

    def _replayed(self):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.advance()
        with torch.cuda.graph(graph, stream=stream):
            self.advance()
        return graph.replay
