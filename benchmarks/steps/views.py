"""A step of ResNet-18 on two views, with NTXent on each stage, beside hooks and a summed loss."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.built_ins.by_hand import nt_xent
from benchmarks.common import measuring
from benchmarks.steps import resnet

BATCH, SIZES, STAGES = 32, (32, 24), ("3", "5", "7", "9")
METHODS = ("hooks", "sidegrad")


class Hooked(nn.Module):
    """Each hook runs its head at once, and keeps only the embeddings."""

    def __init__(self, net):
        super().__init__()
        self.objectives = nn.ModuleDict(net.objectives)
        self.model, self.rows = net.remove(), None
        for name in self.objectives:
            self.model.get_submodule(name).register_forward_hook(partial(self._keep, name))

    def _keep(self, name, layer, inputs, output):
        self.rows[name].append(self.objectives[name].head(output))

    def forward(self, views):
        self.rows = {name: [] for name in self.objectives}
        outputs = [self.model(view) for view in views]
        rows, self.rows = self.rows, None
        losses = [nt_xent(torch.cat(rows[n]), o.temperature) for n, o in self.objectives.items()]
        return outputs, sum(losses)


def build(device, method, compiles):
    torch.manual_seed(0)
    with device:
        model, y = resnet.resnet18(), torch.randint(10, (BATCH,))
        images = [torch.randn(BATCH, 3, size, size) for size in SIZES]
    views = sg.Views(*images)
    objectives = {stage: sg.objectives.NTXent() for stage in STAGES}
    net = sg.attach(model, objectives, reach="upstream")
    net.initialize(views)
    if method == "hooks":
        net, views = Hooked(net), images
    call = torch.compile(net) if compiles else net

    def loss():
        outputs, local = call(views) if method == "hooks" else (call(views), 0)
        return sum(F.cross_entropy(output, y) for output in outputs) + local

    def step(clear=True):
        loss().backward()
        if clear:
            net.zero_grad()
        return net

    return step


def gradients(net):
    """A module whose parameters are in the same order for each method."""
    return nn.ModuleList([net.model, *net.objectives.values()])


def main():
    args = measuring.flags(__doc__, rounds=15)
    measuring.keep_freed_memory()
    torch.set_num_threads(1)
    measuring.print_head(["Mode", "Step", "Time (ms)", "Ratio", "Peak of tensors (MB)", "Ratio"])
    for compiles in (False, True):
        steps = {method: build(args.device, method, compiles) for method in METHODS}
        pair = (gradients(steps[method](clear=False)) for method in METHODS)
        measuring.assert_same_gradients(*pair, 1e-2)
        times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=2)
        peaks = {m: measuring.tensor_megabytes(step) for m, step in steps.items()}
        for method, columns in measuring.time_columns(times, "hooks", digits=0).items():
            memory = f"{peaks[method]:,.0f}", f"{peaks[method] / peaks['hooks']:.2f}"
            measuring.print_row(["compiled" if compiles else "eager", method, *columns, *memory])
    print(f"\n{measuring.provenance(args.device)}")


if __name__ == "__main__":
    main()
