"""Slow forms of the objectives, from their formulas. Nothing here imports sidegrad.

Each takes the output, the target and the objective's own tensors by name.
"""

import itertools

import torch
import torch.nn.functional as F

from tests import oracles


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def cross_entropy(logits, labels):
    pairs = [(row, int(y)) for row, y in zip(logits, labels, strict=True) if y != -100]
    return mean(row.exp().sum().log() - row[y] for row, y in pairs)


def pearson(a, b):
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / (a.norm() * b.norm())


def pooled(maps, cells):
    """Each sample's means over a grid of `cells` x `cells` windows."""
    if maps.ndim == 2:
        return maps
    spans = [
        [slice(i * size // cells, -(-(i + 1) * size // cells)) for i in range(cells)]
        for size in maps.shape[2:]
    ]
    means = [maps[:, :, *window].flatten(2).mean(2) for window in itertools.product(*spans)]
    return torch.stack(means, 2).flatten(1)


def layer(x, own, name):
    weight, bias = own[f"{name}.weight"], own.get(f"{name}.bias")
    if x.ndim == 2:
        return F.linear(x, weight, bias)
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, padding=1)


def batch_norm(x, own, name):
    channels = [
        (c - c.mean()) / (c.var(unbiased=False) + 1e-5).sqrt() * gain + shift
        for c, gain, shift in zip(
            x.unbind(1), own[f"{name}.weight"], own[f"{name}.bias"], strict=True
        )
    ]
    return torch.stack(channels, 1)


def nt_xent(output, _, own):
    z, pairs = F.normalize(layer(pooled(output, 3), own, "head")), len(output) // 2
    terms = (z @ z.T / 0.1).exp()
    return mean(
        -(terms[i, (i + pairs) % len(z)] / (terms[i].sum() - terms[i, i])).log()
        for i in range(len(z))
    )


def local_cross_entropy(output, labels, own):
    return cross_entropy(layer(pooled(output, 3), own, "head"), labels)


def similarities(u):
    if u.ndim > 2 and u.shape[1] > 3 and u.shape[2] > 1:
        u = u.flatten(2).std(2)
    return torch.stack([pearson(a, b) for a in u for b in u])


def sim(output, labels, own):
    kept = [i for i, y in enumerate(labels) if y != -100]
    goal = [1 if labels[i] == labels[j] else -1 / (3 - 1) for i in kept for j in kept]
    return (
        (similarities(layer(output, own, "transform")[kept]) - output.new_tensor(goal))
        .square()
        .mean()
    )


def unsupervised_sim(output, layer_input, own):
    return (
        (similarities(layer(output, own, "transform")) - similarities(layer_input)).square().mean()
    )


def pred(output, labels, own):
    return cross_entropy(layer(output.flatten(1), own, "classifier"), labels)


def predsim(*arguments):
    return 0.99 * sim(*arguments) + 0.01 * pred(*arguments)


def decoded(output, images, own, name):
    if output.ndim != images.ndim:
        return layer(output.flatten(1), own, f"{name}.last").view(images.shape)
    resized = F.interpolate(output, images.shape[2:], mode="bilinear")
    hidden = batch_norm(layer(resized, own, f"{name}.first"), own, f"{name}.norm")
    assert hidden.shape[1] == 12
    return layer(hidden.relu(), own, f"{name}.last")


def reconstruction(output, images, own, name="decoder"):
    p = decoded(output, images, own, name).sigmoid()
    return -(images * p.log() + (1 - images) * (1 - p).log()).mean()


def squared_reconstruction(output, images, own):
    return (decoded(output, images, own, "decoder") - images).square().mean()


def infopro(output, target, own):
    maps = batch_norm(layer(output, own, "1.head.conv"), own, "1.head.norm").relu()
    z = layer(layer(pooled(maps, 1), own, "1.head.hidden").relu(), own, "1.head.last")
    contrast = oracles.contrast(z, target[1], 0.07)
    return 5 * reconstruction(output, target[0], own, "0.decoder") + contrast


def patches(output, generator, own, *, steps, negatives, hinge):
    per_step = []
    for k, weight in enumerate(own["predictors.weight"].chunk(steps), start=1):
        sizes = (len(output), output.shape[2] - k - 1, *output.shape[3:])
        places = list(itertools.product(*map(range, sizes)))
        later = [weight @ output[b, :, i + k + 1, *j] for b, i, *j in places]
        drawn = torch.randint(
            len(later), (len(later), negatives), generator=generator, device="cpu"
        )
        losses = []
        for (b, *place), own_later, others in zip(places, later, drawn.tolist(), strict=True):
            positive = output[b, :, *place] @ own_later
            negative = torch.stack([output[b, :, *place] @ later[n] for n in others])
            if hinge:
                losses.append((1 - positive).relu() + (1 + negative).relu().mean())
            else:
                losses.append((positive.exp() + negative.exp().sum()).log() - positive)
        per_step.append(mean(losses))
    return mean(per_step)


def forward_forward(output, flags, _):
    logits = [h.square().sum() - h.numel() for h in output]
    kept = [(a, flag) for a, flag in zip(logits, flags, strict=True) if flag != -100]
    return mean((1 + (-a if flag > 0 else a).exp()).log() for a, flag in kept)


def competition(output, labels, _):
    logits = [torch.stack([group.square().mean() for group in h.chunk(3)]) for h in output]
    return cross_entropy(logits, labels)


def decorrelation(output, *_):
    channels = output.unbind(1)
    squares = mean(pearson(a, b) ** 2 for a, b in itertools.permutations(channels, 2))
    return squares + 0.5 * mean((1 - channel.std()).relu() for channel in channels)


def drtp(output, labels, own):
    pairs = zip(output, labels, strict=True)
    return mean(h.flatten() @ own["projection"][y] for h, y in pairs if y != -100)
