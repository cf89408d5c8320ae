"""What the right answers are, in plain float64 autograd. Nothing here imports sidegrad."""

import copy
import itertools

import torch


def contrast(rows, labels, t, *, inside=False, in_denominator=True, mean=True, anchors=None):
    """The contrastive loss, one anchor at a time."""
    labels = torch.as_tensor(labels).tolist()
    z = torch.stack([r / r.norm() if r.any() else r * 0 for r in rows.double()])
    kept = [i for i, label in enumerate(labels) if label != -100]
    losses = []
    for i in kept if anchors is None else [i for i in anchors if i in kept]:
        scores = (z * z[i]).sum(1) / t
        positives = [j for j in kept if j != i and labels[j] == labels[i]]
        others = [j for j in kept if j != i and (in_denominator or labels[j] != labels[i])]
        if positives and others:
            pull = scores[positives].logsumexp(0) if inside else scores[positives].mean()
            losses.append(scores[others].logsumexp(0) - pull)
    if not losses:
        return z.sum() * 0
    return torch.stack(losses).mean() if mean else torch.stack(losses).sum()


def gradients(model, objectives, x, task, *, target=None, reach="layer", weight=1.0, pick=None):
    """Return the gradients of one step, by name, and each layer's loss.

    Every loss gets a forward of its own, on a fresh copy of the model with the same seed. For
    reach="layer", that forward detaches the inputs of the one run that the loss is about. Every
    forward detaches the outputs of isolated modules.
    """
    totals, losses = {}, {}
    reaches = reach if isinstance(reach, dict) else dict.fromkeys(objectives, reach)

    def fresh():
        parts = copy.deepcopy((model, objectives))
        heads = {n: o.double() for n, o in parts[1].items() if isinstance(o, torch.nn.Module)}
        named = {"x": x.detach().double().requires_grad_()}
        named |= dict(parts[0].double().named_parameters())
        named |= {f"{n}/{k}": p for n, o in heads.items() for k, p in o.named_parameters()}
        for name in (name for name in reaches if reaches[name] == "isolated"):
            parts[0].get_submodule(name).register_forward_hook(lambda _, __, out: _detached(out))
        torch.manual_seed(1)
        return *parts, {name: t for name, t in named.items() if t.requires_grad}

    def add(loss, named):
        if loss.requires_grad and named:
            grads = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
            for name, grad in zip(named, grads, strict=True):
                if grad is not None:
                    totals[name] = totals.get(name, 0) + grad

    twin, _, named = fresh()
    add(task(twin(named["x"].clone())), named)
    for name in objectives:
        layer_only = reaches[name] == "layer"
        for run in itertools.count():
            twin, twin_objectives, named = fresh()
            module = twin.get_submodule(name)
            outputs = _record(module, run if layer_only else None, pick)
            twin(named["x"].clone())
            if run == len(outputs):
                break
            loss = twin_objectives[name](outputs[run], target)
            losses[name] = losses.get(name, 0) + loss.detach()
            if layer_only:
                own = {id(p) for p in module.parameters()}
                named = {k: t for k, t in named.items() if id(t) in own or "/" in k}
            add(weight * loss, named)
    return totals, losses


def _detached(value):
    if isinstance(value, tuple):
        return tuple(map(_detached, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _record(module, detached_run, pick):
    outputs = []

    def before(_, args, kwargs):
        if len(outputs) == detached_run:
            return _detached(args), {key: _detached(value) for key, value in kwargs.items()}
        return None

    module.register_forward_pre_hook(before, with_kwargs=True)
    module.register_forward_hook(
        lambda _, __, out: outputs.append(
            (out if pick is None else pick(out) if callable(pick) else out[pick]).clone()
        ),
        prepend=True,
    )
    return outputs
