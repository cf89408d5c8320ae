"""A step of distilgpt2 on 2,048 tokens, with an exit on each of its first five layers."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

BARE, HOOKS, OURS, CHUNKED = METHODS = (
    "no exits",
    "hooks and a summed loss",
    "sidegrad",
    "hooks and torch's chunked loss",
)


def build(device, method):
    """Returns a step, whose attribute `model` has the gradients afterwards."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    ids = torch.randint(50257, (8, 256), generator=torch.Generator().manual_seed(0)).to(device)
    norm, layers, seen, net = model.transformer.ln_f, tuple(model.transformer.h[:5]), [], model
    if method == OURS:
        objective = sg.objectives.DenseCrossEntropy(
            head=nn.Sequential(norm, model.lm_head), shift=1
        )
        target = sg.targets.Argument("labels")
        net = sg.attach(model, {layers: objective}, target=target, reach="upstream")
    for layer in layers if method in (HOOKS, CHUNKED) else ():
        layer.register_forward_hook(lambda _, __, hidden: seen.append(hidden))

    def exit_loss(hidden):
        rows, labels = norm(hidden[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
        if method == HOOKS:
            return F.cross_entropy(model.lm_head(rows), labels)
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(rows, model.lm_head.weight, labels, options=options)

    def step():
        model.zero_grad()
        loss = net(ids, labels=ids, use_cache=False).loss + sum(map(exit_loss, seen))
        seen.clear()
        loss.backward()

    step.model = model
    return step


def cleared(device, method):
    """The same step, from no gradients to none, so that the rise in memory includes them."""
    step = build(device, method)
    return lambda: (step(), step.model.zero_grad())


def main():
    args = measuring.flags(__doc__, rounds=3)
    transformers.logging.disable_progress_bar()
    memory = {name: measuring.step_megabytes(cleared, args.device, name)[0] for name in METHODS}
    measuring.keep_freed_memory()
    steps = {name: build(args.device, name) for name in METHODS}
    times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=1)
    for name in (OURS, CHUNKED):
        measuring.assert_same_gradients(steps[name].model, steps[HOOKS].model)
    header = ["Method", "Time (ms)", "Ratio", "Extra memory (MB)", "Of which the exits add"]
    rows = [
        [name, *cells, f"{memory[name]:,.0f}", f"{memory[name] - memory[BARE]:z,.0f}"]
        for name, cells in measuring.time_columns(times, HOOKS, digits=0).items()
    ]
    measuring.print_table(header, rows)
    print(measuring.provenance(args.device, "transformers"))


if __name__ == "__main__":
    main()
