"""Later layers as the targets of isolated blocks; `train_only`; the audit without a task."""

import copy
import re
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad.targets import Layer

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]


def chain(count=4):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(count)))
    return model, copy.deepcopy(model)


def wavy(output, _=None):
    return output.sin().sum()


def through(model, x, last, window=1):
    """The output of block `last`, with a graph through `window` blocks."""
    first = max(last + 1 - window, 0)
    return model[first : last + 1](model[:first](x).detach())


def assert_same_gradients(model, plain):
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("skips", ["error", "detach"])
def test_a_later_layer_as_the_target(window, swaps, skips):
    (model, plain), views = chain(), torch.randn(2, 5, 3)
    reach, target = sg.Isolated(window, skips), Layer("3", swap_views=swaps)
    net = sg.attach(model, {"[012]": F.mse_loss}, target=target, reach=reach)
    net(sg.Views(*views), return_local_loss=True)[1].backward()
    for x, other in zip(views, views.flip(0) if swaps else views, strict=True):
        goal = plain(other).detach()
        sum(F.mse_loss(through(plain, x, k, window), goal) for k in range(3)).backward()
    assert_same_gradients(model, plain)


def test_a_block_steps_when_its_target_has_run_at_each_time_step():
    class Repeating(nn.Sequential):
        def forward(self, sequence):
            return [nn.Sequential.forward(self, x) for x in sequence]

    (model, plain), sequence = chain(2), torch.randn(4, 5, 3)
    reach = sg.Isolated(optimizer=partial(torch.optim.SGD, lr=0.1))
    sg.attach(Repeating(*model), {"0": F.mse_loss}, target=Layer("1"), reach=reach)(sequence)
    optimizer = torch.optim.SGD(plain[0].parameters(), 0.1)
    for x in sequence:
        optimizer.zero_grad()
        F.mse_loss(plain[0](x), plain(x).detach()).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", ["own", "mse", "cosine"])
@pytest.mark.parametrize(("ours", "theirs"), [(0, 2), (2, 0)])
def test_a_target_that_is_not_detached(kind, ours, theirs, way):
    (model, plain), x = chain(3), torch.randn(5, 3)
    objective = F.mse_loss if kind == "own" else sg.objectives.Hint(kind, nn.Identity())
    target = Layer(str(theirs), detach=False)
    net = sg.attach(model, {str(ours): objective}, target=target, reach="upstream")
    for _ in range(2):
        found = net(x, return_local_loss=way == "returned")
        (wavy(found) if way == "injected" else wavy(found[0]) + found[1]).backward()
        pair = plain[: ours + 1](x), plain[: theirs + 1](x)
        local = 1 - F.cosine_similarity(*pair).mean() if kind == "cosine" else F.mse_loss(*pair)
        (wavy(plain(x)) + local).backward()
    assert_same_gradients(model, plain)


def test_what_cannot_train_its_target():
    target = Layer("1", detach=False)
    with pytest.raises(ValueError, match=r'layer "0".*detach=False.*reach="upstream"'):
        sg.attach(chain()[0], {"0": F.mse_loss}, target=target)
    with pytest.raises(ValueError, match=r'layer "0".*SoftTargets takes its target for a constant'):
        sg.attach(chain()[0], {"0": sg.objectives.SoftTargets()}, target=target, reach="upstream")
    net = sg.attach(
        chain()[0], {"0": F.mse_loss}, target=target, reach="upstream", weight=sg.Share(1)
    )
    with pytest.raises(ValueError, match=r'layer "0" has a Share.*detach=False'):
        net(torch.ones(2, 3))


@pytest.mark.parametrize("window", [1, 2, 9])
@pytest.mark.parametrize(
    ("key", "blocks"), [("2", [2]), ("[23]", [2, 3]), (re.compile("0"), [0]), (None, [1])]
)
def test_train_only_takes_keys_and_follows_a_window(window, key, blocks):
    (model, plain), x = chain(), torch.randn(5, 3)
    net = sg.attach(model, {"?": wavy}, reach=sg.Isolated(window))
    net.train_only(key or model[1])
    net(x, return_local_loss=True)[1].backward()
    sum(wavy(through(plain, x, k, window)) for k in blocks).backward()
    assert_same_gradients(model, plain)
    assert list(net.losses) == list(map(str, blocks))


def test_switching_train_only_costs_only_the_blocks_up_to_it():
    (model, _), x, runs = chain(12), torch.randn(5, 3), Counter()
    net = sg.attach(model, {tuple(model): wavy}, reach="isolated")
    net.train_only("0")
    net(x)
    for block in model:
        block[0].register_forward_hook(lambda *_: runs.update(["block"]))
    for k in range(12):
        net.train_only(str(k))
        runs.clear()
        net(x).sum().backward()
        assert runs["block"] == k + 1
    net.train_only(("1", "3"))
    with pytest.raises(ValueError, match="follow each other"):
        net(x)


@pytest.mark.parametrize("top", ["isolated", "layer"])
def test_the_audit_with_a_layer_as_its_reference(top):
    (model, plain), x = chain(), torch.randn(5, 3)
    net = sg.attach(model, {"[012]": wavy}, reach={"[01]": "isolated", "2": top})
    report = sg.audit(net, x, reference="2")
    for k in range(2):
        losses = wavy(through(plain, x, k)), wavy(plain[:3](x))
        grads = [torch.autograd.grad(loss, plain[k].parameters()) for loss in losses]
        cosine = F.cosine_similarity(*map(nn.utils.parameters_to_vector, grads), dim=0)
        assert report.objectives[str(k)].cosine == pytest.approx(cosine.item())
        assert report.blocks[str(k)] == pytest.approx(cosine.acos().rad2deg().item())
    assert report.unreached == ("model.3.0.weight", "model.3.0.bias")
    assert "No loss reaches: 3.0" in repr(report)
    assert sg.audit(net, x, task_loss=wavy).unreached == ()
