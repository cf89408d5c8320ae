"""Forward and backward under autocast: a ViT with a teacher's hints, and GPT-2 with early exits."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.gpu import gpu_rows


class Layer(nn.Module):
    def __init__(self, width, causal):
        super().__init__()
        self.causal = causal
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, embed, length, width, depth, outputs):
        super().__init__()
        self.embed, self.causal = embed, isinstance(embed, nn.Embedding)
        self.places = nn.Parameter(torch.zeros(length, width))
        self.layers = nn.Sequential(*(Layer(width, self.causal) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs, bias=False))

    def forward(self, x):
        x = self.embed(x) if self.causal else self.embed(x).flatten(2).mT
        x = self.layers(x + self.places)
        return self.head(x if self.causal else x.mean(1))


def recorded(layers):
    seen = []
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: seen.append(output))
    return seen


def as_step(loss_of, trained, args):
    def step():
        trained.zero_grad()
        with torch.autocast(args.device.type, torch.bfloat16):
            loss = loss_of()
        loss.backward()

    return step


def hints(method, args):
    """ViT-Ti learns from ViT-S at every third layer."""
    batch, side, depth = (2, 32, 3) if args.small else (128, 224, 12)
    with args.device:
        student, teacher = (
            Transformer(nn.Conv2d(3, width, 16, 16), (side // 16) ** 2, width, depth, 1000)
            for width in (192, 384)
        )
        x, y = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
        heads = nn.ModuleList(nn.Linear(192, 384) for _ in student.layers[2::3])
    names = [f"layers.{i}" for i in range(2, depth, 3)]
    if method == "sidegrad":
        target = sg.targets.Teacher(teacher.eval(), {name: name for name in names})
        net = sg.attach(
            student, {tuple(names): sg.objectives.Hint()}, target=target, reach="upstream"
        )
        return as_step(lambda: F.cross_entropy(net(x), y), net, args)
    ours, theirs = recorded(student.layers[2::3]), recorded(teacher.layers[2::3])

    def loss_of():
        with torch.no_grad():
            teacher.layers(teacher.embed(x).flatten(2).mT + teacher.places)
        loss = F.cross_entropy(student(x), y)
        return loss + sum(F.mse_loss(head(ours.pop(0)), theirs.pop(0)) for head in heads)

    return as_step(loss_of, nn.ModuleList([student, heads]), args)


def exits(method, args):
    """GPT-2's shape, with the model's own head on every third layer."""
    batch, length, words, width, depth = (
        (2, 8, 99, 64, 4) if args.small else (8, 1024, 50257, 768, 12)
    )
    with args.device:
        model = Transformer(nn.Embedding(words, width), length, width, depth, words)
        x, y = torch.randint(words, (2, batch, length))
    layers, (norm, linear) = model.layers[2:-1:3], model.head

    def entropy(logits):
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())

    if method == "sidegrad":
        objective = sg.objectives.DenseCrossEntropy(head=model.head)
        net = sg.attach(model, {tuple(layers): objective}, reach="upstream")
        return as_step(lambda: entropy(net(x, local_target=y)), net, args)
    if method != "hooks":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        fused = LigerFusedLinearCrossEntropyLoss()
    seen = recorded(layers)

    def exit_loss(hidden):
        if method == "hooks":
            return entropy(model.head(hidden))
        return fused(linear.weight, norm(hidden).flatten(0, 1), y.flatten())

    return as_step(
        lambda: entropy(model(x)) + sum(exit_loss(seen.pop()) for _ in layers), model, args
    )


def main():
    args = measuring.flags(__doc__, rounds=5)
    rows = [("ViT hints", hints, method) for method in ("sidegrad", "hooks")]
    rows += [("GPT-2 exits", exits, m) for m in ("sidegrad", "hooks", "hooks and Liger's loss")]
    jobs = [[gpu_rows.Row(f"{name}, {method}", partial(f, method))] for name, f, method in rows]
    raise SystemExit(gpu_rows.table("Transformer steps", jobs, args))


if __name__ == "__main__":
    main()
