"""The norms of heads, each against the same stack of torch's own layers."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import heads
from sidegrad import objectives as o
from tests.steps import loss_of

HEADS = {
    "MLP": lambda norm: heads.MLP(3, 5, norm=norm, cells=2),
    "Conv": lambda norm: heads.Conv(3, 5, norm=norm, cells=2),
    "Pyramid": lambda norm: heads.Pyramid(3, 5, norm=norm),
    "DGL": lambda norm: heads.DGL(3, norm=norm),
}
NORMS = "batch", "sample", None


class Affine(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x):
        x = x.movedim(1, -1)
        return ((x if self.weight is None else x * self.weight) + self.bias).movedim(-1, 1)


def plain_stack(head, name, norm):
    """The sized `head` from torch's layers, with copies of its parameters."""
    head = copy.deepcopy(head)

    def unit(layer, weight, scale, shift, batch_norm):
        layer.weight = nn.Parameter(weight.detach().view_as(layer.weight))
        norms = {"batch": batch_norm(len(weight), affine=False), None: nn.Identity()}
        norms["sample"] = nn.GroupNorm(1, len(weight), affine=False)
        return [layer, norms[norm], Affine(scale, shift), nn.ReLU()]

    stack = nn.Sequential(*[nn.AvgPool2d(4)] * (name == "DGL"))
    options = {"Conv": (3, 1, 1), "Pyramid": (3, 2, 1), "DGL": (1,)}.get(name)
    for conv, own in zip(head.convs, head.norms, strict=True) if options else ():
        if conv.weight.numel():
            layer = nn.Conv2d(*conv.weight.shape[1::-1], *options, bias=False)
            stack.extend(unit(layer, conv.weight, own.weight, own.bias, nn.BatchNorm2d))
    stack.extend([nn.AdaptiveAvgPool2d(1 if name == "Pyramid" else 2), nn.Flatten()])
    for linear, own in zip(head.layers, head.hidden_norms, strict=False):
        layer = nn.Linear(*linear.weight.shape[::-1], bias=False)
        stack.extend(unit(layer, linear.weight, own.weight, linear.bias, nn.BatchNorm1d))
    stack.append(nn.Linear(*head.layers[-1].weight.shape[::-1]))
    stack[-1].load_state_dict(head.layers[-1].state_dict())
    return stack


def attached(name, norm, reach="layer"):
    x, y = torch.randn(6, 1, 16, 16), torch.arange(6) % 3
    objective = o.CrossEntropy(head=HEADS[name](norm))
    net = sg.attach(nn.Sequential(nn.Conv2d(1, 2, 1)), {"0": objective}, reach=reach)
    net.initialize(x, local_target=y)
    with torch.no_grad():
        for parameter in net.objectives.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return net, x, y


@pytest.mark.device
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("reach", ["layer", "isolated"])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", HEADS)
def test_a_head_trains_and_then_predicts_as_torchs_layers_do(name, norm, reach):
    net, x, y = attached(name, norm, reach)
    conv = nn.Conv2d(1, 2, 1)
    conv.load_state_dict(net.model[0].state_dict())
    plain = nn.Sequential(conv, plain_stack(net.objectives["0"].head, name, norm))
    F.cross_entropy(plain(x), y).backward()
    (0 * net(x, local_target=y).sum()).backward()
    torch.testing.assert_close(net.model[0].weight.grad, conv.weight.grad)
    expected = plain.eval()(x[:1])
    torch.testing.assert_close(net.eval().predict(x[:1])["0"], expected)
    torch.testing.assert_close(net.cut_at("0")(x[:1]), expected)


def test_the_default_dgl_head_has_the_published_shape():
    head = heads.DGL(10)
    head(torch.ones(2, 64, 32, 32))
    shapes = [tuple(layer.weight.shape) for layer in (*head.convs, *head.layers)]
    assert shapes == [(64, 64)] * 3 + [(256, 256)] * 3 + [(10, 256)]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", HEADS)
def test_masked_samples_stay_out_of_the_statistics(name):
    head, maps = HEADS[name]("batch"), torch.randn(5, 2, 16, 16)
    head.eval()(maps)
    twin, padded = copy.deepcopy(head), torch.cat([maps, torch.full_like(maps, torch.nan)])
    for training in (True, False):
        found = head.train(training)(padded, torch.arange(10) < 5)
        torch.testing.assert_close(found[:5], twin.train(training)(maps))
    torch.testing.assert_close(head.state_dict(), twin.state_dict())


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", [heads.MLP, heads.Conv])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    "name", ["DenseCrossEntropy", "PixelContrast", "Hint", "ChannelWise", "SoftTargets", "decoder"]
)
def test_padding_stays_out_of_the_norms_of_a_head_at_each_position(name, axis, kind, norm):
    head = kind(3, 5, norm=norm, cells=None, channel_dim=axis)
    maps, goal = torch.randn(4, 2, 8).movedim(1, axis), torch.rand(4, 3, 8).movedim(1, axis)
    if name == "decoder":
        objective = o.Reconstruction(decoder=head, loss="mse")
    else:
        objective = getattr(o, name)(head=head, channel_dim=axis)
    if name in ("DenseCrossEntropy", "PixelContrast"):
        goal = goal.argmax(axis)
    positions = 2 if axis == 1 else 1
    short = [t.narrow(min(positions, t.ndim - 1), 0, 5) for t in (maps, goal)]
    found = objective(maps, goal, mask=(torch.arange(8) < 5).expand(4, 8))
    torch.testing.assert_close(found, objective(*short))


@pytest.mark.parametrize("name", HEADS)
def test_a_batch_of_one_names_the_layer_and_a_fix_that_works(name, way):
    net, x, y = attached(name, "batch")
    with pytest.raises(ValueError, match=r'(?s)batch of one.*norm="sample".*layer "0"'):
        net(x[:1], local_target=y[:1], return_local_loss=way == "returned")
    net, x, y = attached(name, "sample")
    loss_of(net, way, x[:1], local_target=y[:1]).backward()
    assert net.losses["0"].isfinite()


def test_update_bn_refreshes_a_heads_statistics():
    net, x, _ = attached("Conv", "batch")
    head = net.objectives["0"].head
    torch.optim.swa_utils.update_bn([x], net)
    maps = F.conv2d(net.model(x), head.convs[0].weight, padding=1)
    torch.testing.assert_close(head.norms[0].batch.running_mean, maps.mean((0, 2, 3)))


def test_convert_sync_batchnorm_keeps_what_a_head_computes():
    net, x, y = attached("DGL", "batch")
    net(x, local_target=y)
    expected = net.eval().predict(x)
    nn.SyncBatchNorm.convert_sync_batchnorm(net)
    assert isinstance(net.objectives["0"].head.norms[0].batch, nn.SyncBatchNorm)
    torch.testing.assert_close(net.eval().predict(x), expected)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.compiles
def test_a_compiled_step_updates_the_statistics_once(norm):
    net, x, y = attached("DGL", norm)
    twin = copy.deepcopy(net)
    for call in (twin, torch.compile(net, fullgraph=True, backend="aot_eager")):
        call(x, local_target=y).sum().backward()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    torch.testing.assert_close(net.model[0].weight.grad, twin.model[0].weight.grad)


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("stored", ["heads", "head_norms"])
def test_stored_heads_load_whole_and_train_on_as_they_did(stored, norm, sized):
    """0.2.0 stored the first file. The heads in the second have four different forms."""
    saved = torch.load(Path(__file__).parents[1] / f"attach/state_format_1_{stored}.pt")
    own = [heads.MLP(3, 4, cells=2, norm=norm), heads.Conv(3, 4, cells=2, norm=norm)]
    own += [heads.Pyramid(3, 4, widest=4, norm=norm)]
    own += [heads.DGL(3, [4], convs=1, norm=norm)] * (stored == "head_norms")
    model, x, y = nn.Sequential(*(nn.Conv2d(2, 2, 1) for _ in own)), saved["x"], saved["y"]
    net = sg.attach(model, {str(i): o.CrossEntropy(head=head) for i, head in enumerate(own)})
    if sized:
        net.initialize(x, local_target=y)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    net(x, local_target=y).square().mean().backward()
    optimizer.step()
    torch.testing.assert_close(net.eval().predict(x), saved["logits after a step"])


def test_a_state_that_fails_to_load_leaves_the_norm_as_it_was():
    (net, x, y), other = attached("Conv", "batch"), attached("Conv", None)[0]
    net(x, local_target=y)
    before = net.eval().predict(x)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        net.load_state_dict({**other.state_dict(), "stray": x})
    torch.testing.assert_close(net.predict(x), before)


def test_an_unknown_norm_is_refused():
    with pytest.raises(ValueError, match='norm must be "batch", "sample" or None'):
        heads.Pyramid(3, norm="layer")
