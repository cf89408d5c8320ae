"""A pretrained net with a classifier for CIFAR, and two ways to compress it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from tqdm import tqdm

SIDE = 64
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet


def prepared(images):
    """From CIFAR's bytes to what the pretrained net takes."""
    mean, deviation = torch.tensor([MEAN, DEVIATION], device=images.device)[..., None, None]
    large = F.interpolate(images / 255, size=SIDE, mode="bicubic")
    return ((large - mean) / deviation).contiguous(memory_format=torch.channels_last)


def downloaded(name, classes):
    """A frozen ResNet of timm, whose classifier is new."""
    try:
        import timm
    except ImportError:
        raise ValueError("This recipe needs timm. Run it with make compress.") from None
    try:
        model = timm.create_model(name, pretrained=True, num_classes=classes)
    except (RuntimeError, OSError) as error:
        raise ValueError(f"timm cannot load {name}: {error}") from None
    if not isinstance(model, timm.models.ResNet):
        raise ValueError(f"Expected a ResNet, and {name} is a {type(model).__name__}.")
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def fitted_classifier(model, images, labels):
    """The state of a logistic regression on the net's pooled features."""
    batches = map(prepared, images.split(250))
    rows = torch.cat([model.forward_features(x).mean((2, 3)) for x in batches])
    linear = nn.Linear(rows.shape[1], model.fc.out_features, device=rows.device)
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(linear(rows), labels) + 2e-3 * linear.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return linear.state_dict()


def fine_tuned(model, images, labels, steps):
    """The state of a copy whose every layer has learnt the labels, in batches of 64."""
    model = copy.deepcopy(model).train().requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, steps + 1)
    for batch in tqdm(torch.randint(len(images), (steps, 64)), "fine-tuning", mininterval=5):
        F.cross_entropy(model(prepared(images[batch])), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.state_dict()


def blocks_of(model):
    stages = [(name, stage) for name, stage in model.named_children() if name.startswith("layer")]
    return tuple(f"{name}.{i}" for name, stage in stages for i in range(len(stage)))


class Rounded(nn.Module):
    """A weight on `2 ** bits` levels, whose gradient passes straight through the rounding.

    Each output channel has the step of least squared error. The parameter counts such steps.
    """

    def __init__(self, weight, bits):
        super().__init__()
        self.top, axes = 2 ** (bits - 1) - 0.5, (1, 2, 3)
        largest = weight.abs().amax(axes, keepdim=True).clamp(min=1e-8)
        steps = torch.stack([largest * part / self.top for part in torch.linspace(0.1, 1, 19)])
        errors = [(self.level(weight / s) * s - weight).square().sum(axes, True) for s in steps]
        self.register_buffer("step", steps.gather(0, torch.stack(errors).argmin(0, True))[0])

    def level(self, steps):
        return steps.floor().add_(0.5).clamp_(-self.top, self.top)

    def right_inverse(self, weight):
        return (weight / self.step).clamp(-self.top - 0.5, self.top + 0.5)

    def forward(self, steps):
        fixed = steps.detach()
        return (steps + self.level(fixed).sub_(fixed)) * self.step


def separable(conv):
    """A depthwise conv and a pointwise one, which start as the best such pair."""
    by_input = conv.weight.transpose(0, 1).flatten(2)
    left, values, right = torch.linalg.svd(by_input, full_matrices=False)
    width, size = conv.in_channels, values[:, :1].sqrt()
    depthwise = nn.Conv2d(width, width, 3, conv.stride, 1, groups=width, bias=False)
    pointwise = nn.Conv2d(width, conv.out_channels, 1, bias=False)
    depthwise.weight.data = (right[:, 0] * size).view(-1, 1, 3, 3)
    pointwise.weight.data = (left[..., 0] * size).T[..., None, None].clone()
    return nn.Sequential(depthwise, pointwise)


def compressed(teacher, job, bits):
    """A copy in which only the compressed convs train. The stem and the classifier stay."""
    model = copy.deepcopy(teacher)
    for name, conv in list(model.named_modules()):
        if not isinstance(conv, nn.Conv2d) or not name.startswith("layer"):
            continue
        if job == "bits":
            parametrize.register_parametrization(conv, "weight", Rounded(conv.weight.data, bits))
            conv.parametrizations.weight.original.requires_grad_()
        elif conv.kernel_size == (3, 3):
            model.set_submodule(name, separable(conv))
    return model.to(memory_format=torch.channels_last)
