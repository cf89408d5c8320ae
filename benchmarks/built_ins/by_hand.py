"""Each built-in objective, and its formula as an expert would write it, on the same parameters."""

import torch
import torch.nn.functional as F
from torch import nn

from sidegrad import objectives as o

SAMPLES, CHANNELS, SIZE, CLASSES = 64, 64, 16, 8


def rows(maps):
    return maps.movedim(1, -1).flatten(0, -2)


def pointwise(layer, maps):
    return F.conv2d(maps, layer.weight[:, :, None, None], layer.bias)


def conv(layer, maps):
    return F.conv2d(maps, layer.weight, layer.bias, padding=1)


def linear(layer, features):
    return F.linear(features, layer.weight, layer.bias)


def projected(head, maps):
    return linear(head, F.adaptive_avg_pool2d(maps, 3).flatten(1))


def normed(norm, maps):
    return F.batch_norm(maps, None, None, norm.weight, norm.bias, training=True).relu()


def off_diagonal(matrix):
    return matrix.square().sum() - matrix.diagonal().square().sum()


def decorrelation(_, maps, __):
    z = rows(maps)
    z = z - z.mean(0)
    covariance = z.T @ z
    deviation = covariance.diagonal().sqrt()
    return off_diagonal(covariance / deviation / deviation[:, None]) / (CHANNELS * (CHANNELS - 1))


def attention_transfer(_, *maps):
    return F.mse_loss(*(F.normalize(t.square().mean(1).flatten(1)) for t in maps))


def forward_forward(_, maps, flags):
    logits = maps.square().sum((1, 2, 3)) - maps[0].numel()
    return F.binary_cross_entropy_with_logits(logits, flags.float())


def channel_competition(_, maps, labels):
    return F.cross_entropy(maps.square().mean((2, 3)).view(SAMPLES, CLASSES, -1).mean(2), labels)


def predsim(own, maps, labels):
    def similarity(z):
        z = F.normalize(z - z.mean(1, keepdim=True))
        return z @ z.T

    pred = F.cross_entropy(linear(own.classifier, F.avg_pool2d(maps, 2).flatten(1)), labels)
    found = similarity(conv(own.transform, maps).float().std((2, 3)))
    return 0.01 * pred + 0.99 * F.mse_loss(found, similarity(F.one_hot(labels, CLASSES).float()))


def divergence(logits, goal, temperature):
    logs = ((t / temperature).log_softmax(-1) for t in (logits, goal))
    return F.kl_div(*logs, reduction="batchmean", log_target=True) * temperature**2


def channel_wise(_, *maps):
    return divergence(*(t.flatten(2).flatten(0, 1) for t in maps), 1.0)


def masked_generation(own, maps, goal):
    shown = torch.rand(SAMPLES, 1, SIZE, SIZE, device=maps.device) >= 0.5
    return F.mse_loss(conv(own.last, conv(own.first, maps * shown).relu_()), goal)


def relational(_, *maps):
    def geometry(z):
        z = z.flatten(1)
        products = z @ z.T
        squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
        distances = squares.clamp(min=1e-12).sqrt()
        inverse = (1 - torch.eye(SAMPLES, device=z.device)) / distances
        cosines = (squares[:, :, None] + squares[:, None] - squares) / 2
        mean = distances.sum() / (SAMPLES * (SAMPLES - 1))
        return distances / mean, cosines * inverse[:, :, None] * inverse[:, None]

    distances, angles = map(F.smooth_l1_loss, *map(geometry, maps))
    return distances + 2 * angles


def supcon(z, labels, temperature):
    z, own = F.normalize(z.float()), torch.eye(len(z), dtype=torch.bool, device=z.device)
    logs = (z @ z.T / temperature).masked_fill(own, -1e4).log_softmax(1)
    positives = (labels[:, None] == labels) & ~own
    return -((logs * positives).sum(1) / positives.sum(1)).mean()


def nt_xent(z, temperature):
    z = F.normalize(z)
    logits = (z @ z.T / temperature).fill_diagonal_(-torch.inf)
    return F.cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(z) // 2))


def vicreg(own, maps, _):
    a, b = projected(own.head, maps).float().chunk(2)
    narrow = sum((1 - (z.var(0) + 1e-4).sqrt()).relu().mean() for z in (a, b)) / 2
    return 25 * (F.mse_loss(a, b) + narrow) + sum(off_diagonal(z.T.cov()) for z in (a, b)) / 128


def barlow_twins(own, maps, _):
    views = projected(own.head, maps).float().chunk(2)
    a, b = (F.batch_norm(z, None, None, training=True) for z in views)
    c = a.T @ b / len(a)
    return (1 - c.diagonal()).square().sum() + 0.005 * off_diagonal(c)


def reconstruction(own, maps, images):
    decoder, maps = own.decoder, F.interpolate(maps, images.shape[2:], mode="bilinear")
    logits = conv(decoder.last, normed(decoder.norm, conv(decoder.first, maps)))
    return F.binary_cross_entropy_with_logits(logits, images)


def infopro(own, maps, target):
    (decoding,) = (m for m in own.modules() if isinstance(m, o.Reconstruction))
    (head,) = (m.head for m in own.modules() if isinstance(m, o.SupCon))
    features = normed(head.norm, conv(head.conv, maps)).mean((2, 3))
    z = linear(head.last, linear(head.hidden, features).relu())
    return 5 * reconstruction(decoding, maps, target[0]) + supcon(z, target[1], 0.07)


def patch_info_nce(own, maps, _):
    total = 0
    for distance, weight in enumerate(own.predictors.weight.chunk(5), start=2):
        context, later = rows(maps[:, :, :-distance]), rows(maps[:, :, distance:]) @ weight.T
        chosen = torch.randint(len(later), (len(later), 17), device=maps.device)
        chosen[:, 0] = torch.arange(len(later), device=maps.device)
        drawn = later.float().index_select(0, chosen.flatten()).view(len(later), 17, -1)
        with torch.autocast(maps.device.type, enabled=False):
            scores = (drawn @ context.float()[:, :, None])[..., 0]
        total = total + F.cross_entropy(scores, torch.zeros_like(chosen[:, 0]))
    return total / 5


def soft_hebb(layer, x):
    with torch.no_grad():
        u = layer(x)
        y = -u.softmax(1)
        y.scatter_(1, best := u.max(1, keepdim=True).indices, -y.gather(1, best))
        products = nn.grad.conv2d_weight(x.to(u), layer.weight.shape, y.to(u), padding=1)
        return ((y * u).sum((0, 2, 3)).view(-1, 1, 1, 1) * layer.weight - products) / u[
            :, 0
        ].numel()


def cases(like):
    """For each name: the objective, its target, and `formula(objective, maps, target)`."""
    teacher, labels = torch.randn_like(like), torch.arange(SAMPLES) % CLASSES
    images = torch.rand(SAMPLES, 3, 2 * SIZE, 2 * SIZE)
    pixels, logits = torch.randint(CLASSES, (SAMPLES, SIZE, SIZE)), torch.randn(SAMPLES, CLASSES)
    ce = F.cross_entropy
    return {
        "AttentionTransfer": (o.AttentionTransfer(), teacher, attention_transfer),
        "BarlowTwins": (o.BarlowTwins(), None, barlow_twins),
        "ChannelCompetition": (o.ChannelCompetition(CLASSES), labels, channel_competition),
        "ChannelWise": (o.ChannelWise(), teacher, channel_wise),
        "CrossEntropy": (
            o.CrossEntropy(CLASSES),
            labels,
            lambda own, y, t: ce(projected(own.head, y), t),
        ),
        "Decorrelation": (o.Decorrelation(), None, decorrelation),
        "DenseCrossEntropy": (
            o.DenseCrossEntropy(CLASSES),
            pixels,
            lambda own, y, t: ce(pointwise(own.head, y).float(), t),
        ),
        "DRTP": (
            o.DRTP(CLASSES),
            labels,
            lambda own, y, t: (y * own.projection[t].view(y.shape)).sum() / SAMPLES,
        ),
        "ForwardForward": (o.ForwardForward(), labels % 2, forward_forward),
        "Hint": (o.Hint(), teacher, lambda own, y, t: F.mse_loss(pointwise(own.head, y), t)),
        'Hint("cosine")': (
            o.Hint("cosine"),
            teacher,
            lambda own, y, t: 1 - F.cosine_similarity(pointwise(own.head, y), t).mean(),
        ),
        "InfoPro": (o.InfoPro(), (images, labels), infopro),
        "MaskedGeneration": (o.MaskedGeneration(), teacher, masked_generation),
        "NTXent": (
            o.NTXent(),
            None,
            lambda own, y, _: nt_xent(projected(own.head, y), own.temperature),
        ),
        "PatchInfoNCE": (o.PatchInfoNCE(), None, patch_info_nce),
        "PredSim": (o.PredSim(CLASSES), labels, predsim),
        "Probe": (
            o.Probe(CLASSES),
            labels,
            lambda own, y, t: ce(linear(own.head, y.detach().mean((2, 3))), t),
        ),
        "Reconstruction": (o.Reconstruction(), images, reconstruction),
        "Relational": (o.Relational(), teacher, relational),
        "SoftTargets": (
            o.SoftTargets(),
            logits,
            lambda own, y, t: divergence(projected(own.head, y), t, 4.0),
        ),
        "SupCon": (
            o.SupCon(),
            labels,
            lambda own, y, t: supcon(projected(own.head, y), t, own.temperature),
        ),
        "VICReg": (o.VICReg(), None, vicreg),
    }
