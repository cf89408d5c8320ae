"""Isolated layers that run at every time step, beside a backward for each step by hand."""

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

BATCH, WIDTH, COUNTS = 16, 256, (10, 1000)
METHODS = ("by hand", "sidegrad, isolated", "backprop through time")


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.state = nn.Linear(WIDTH, WIDTH), None

    def forward(self, x):
        self.state = 0.9 * self.state + self.linear(x)
        return self.state.tanh()


class Net(nn.Sequential):
    def forward(self, x, count):
        self.reset(x)
        for _ in range(count):
            output = super().forward(x)
        return output

    def reset(self, x):
        for layer in self:
            layer.state = torch.zeros_like(x)


def build(device, method, count):
    torch.manual_seed(0)
    with device:
        model, x, y = Net(Leaky(), Leaky()), torch.randn(BATCH, WIDTH), torch.randint(10, (BATCH,))
    objectives = {Leaky: sg.objectives.CrossEntropy(10)}
    net = sg.attach(model, objectives, reach=sg.Isolated(skips="detach"))
    net.initialize(x, 1, local_target=y)
    heads = [objective.head for objective in net.objectives.values()]

    def by_hand():
        model.reset(x)
        total = 0
        for _ in range(count):
            output, loss = x, 0
            for layer, head in zip(model, heads, strict=True):
                output = layer(output)
                loss = loss + F.cross_entropy(head(output), y)
                if method == "by hand":
                    output, layer.state = output.detach(), layer.state.detach()
            if method == "by hand":
                loss.backward()
            else:
                total = total + loss
        return total

    def step(clear=True):
        loss = 0 * net(x, count, local_target=y).sum() if "sidegrad" in method else by_hand()
        if method != "by hand":
            loss.backward()
        if clear:
            net.zero_grad()
        return net

    if "sidegrad" not in method:
        net.remove()
    return step


def main():
    args = measuring.flags(__doc__, rounds=5)
    torch.set_num_threads(1)
    measuring.print_head(["Time steps", "Method", "Time (ms)", "Ratio", "Peak of tensors (MB)"])
    for count in COUNTS:
        steps = {method: build(args.device, method, count) for method in METHODS}
        measuring.assert_same_gradients(*(steps[method](clear=False) for method in METHODS[:2]))
        times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=1)
        for method, columns in measuring.time_columns(times, "by hand").items():
            peak = measuring.tensor_megabytes(steps[method])
            measuring.print_row([f"{count:,}", method, *columns, f"{peak:,.2f}"])
    print(f"\n{measuring.provenance(args.device)}")


if __name__ == "__main__":
    main()
