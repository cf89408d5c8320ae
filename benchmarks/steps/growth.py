"""How time and memory grow when a job becomes ten times as large."""

import statistics
import time
from functools import partial

import torch
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring


def objective(output, target=None):
    return output.square().mean()


class Unrolled(nn.Module):
    def __init__(self, cell, runs, every_output):
        super().__init__()
        self.cell, self.runs, self.every_output = cell, runs, every_output

    def forward(self, x):
        states = [x]
        for _ in range(self.runs):
            inputs = (x, states[-1]) if isinstance(self.cell, nn.GRUCell) else (states[-1],)
            states.append(self.cell(*inputs))
        return states[1:] if self.every_output else states[-1:]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


def step(net):
    net.zero_grad()
    sum(part.mean() for part in net(torch.ones(8, 16))).backward()


def gru(size):
    return partial(step, sg.attach(Unrolled(nn.GRUCell(16, 16), size, False), {"cell": objective}))


def residual(size):
    model = nn.Sequential(*(Residual() for _ in range(size)))
    return partial(step, sg.attach(model, {Residual: objective}))


def outputs(size):
    return partial(step, sg.attach(Unrolled(nn.Linear(16, 16), size, True), {"cell": objective}))


def linears(size):
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(size)))


def attaching(size):
    model = linears(size)
    return lambda: sg.attach(model, {nn.Linear: sg.objectives.CrossEntropy(10)}).remove()


def couplings(size):
    stack = sg.Reversible(*(sg.Coupling(nn.Linear(8, 8), nn.Tanh()) for _ in range(size)))
    return partial(step, sg.attach(stack, {sg.Coupling: objective}))


def auditing(size):
    net = sg.attach(linears(size), {nn.Linear: objective})
    return partial(sg.audit, net, torch.randn(8, 16), task_loss=torch.mean)


def predsim(size):
    loss, labels = sg.objectives.PredSim(10), torch.arange(size) % 10
    rows = torch.randn(size, 256, requires_grad=True)
    return lambda: loss(rows, labels).backward()


def windows(size):
    net = sg.attach(linears(size), {nn.Linear: objective}, reach=sg.Isolated(window=2))
    return partial(step, net)


def splitting(size):
    return partial(sg.split, linears(size), 8, torch.randn(8, 16))


def relational(size):
    rows, target = torch.randn(size, 64, requires_grad=True), torch.randn(size, 64)
    return lambda: sg.objectives.Relational()(rows, target).backward()


def soft_targets(size):
    logits, target = torch.randn(1, size, 49_000, requires_grad=True), torch.randn(1, size, 49_000)
    return lambda: sg.objectives.SoftTargets(channel_dim=-1)(logits, target).backward()


JOBS = {
    '`reach="layer"` on a `GRUCell`, by its runs': (gru, 100),
    "The same on residual modules, by their number": (residual, 100),
    "A cell whose every output is returned, by its runs": (outputs, 100),
    "`attach` with a head on each layer": (attaching, 100),
    "An objective on each coupling of a `Reversible`": (couplings, 50),
    "`audit`, by the number of layers": (auditing, 100),
    "`PredSim` on 256 features, by the batch": (predsim, 512),
    "`window=2`, by the number of blocks": (windows, 100),
    "`split`, by the number of layers": (splitting, 100),
    "`Relational`, by the batch; its time is cubic": (relational, 64),
    "`SoftTargets` on 49,000 logits, by the tokens": (soft_targets, 100),
}


def build(_, job, size):
    torch.set_num_threads(1)
    return job(size)


def milliseconds(run, rounds):
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def main():
    args = measuring.flags(__doc__, rounds=5)
    measuring.print_head(["Job", "Sizes", "Time (ms)", "Growth", "Extra memory (MB)"])
    for name, (job, size) in JOBS.items():
        sizes = size, 10 * size
        small, large = (milliseconds(build(None, job, n), args.rounds) for n in sizes)
        memory = [measuring.step_megabytes(build, args.device, job, n)[0] for n in sizes]
        cells = [f"{size:,}; {10 * size:,}", f"{small:,.0f}; {large:,.0f}", f"{large / small:.1f}"]
        measuring.print_row([name, *cells, "; ".join(f"{mb:.1f}" for mb in memory)])
    print(f"\n{measuring.provenance(args.device)}")


if __name__ == "__main__":
    main()
