"""timm's own tools, given the wrapper."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from tests.compiling import Counting
from tests.steps import task, wavy

pytestmark = pytest.mark.peers
VIT = {"img_size": 32, "depth": 3, "embed_dim": 12}


@pytest.mark.parametrize(
    ("name", "layer", "options"),
    [
        ("vit_tiny_patch16_224", "blocks.1", VIT),
        ("test_resnet", "layer2", {}),
        ("convnext_atto", "stages.1", {}),
    ],
)
@pytest.mark.parametrize("layer_decay", [None, 0.75])
def test_the_optimizer_s_groups_are_the_model_s(name, layer, options, layer_decay):
    import timm.optim

    net = sg.attach(timm.create_model(name, **options), {layer: sg.objectives.SupCon()})

    def settings(module):
        optimizer = timm.optim.create_optimizer_v2(
            module, "adamw", 1, 0.05, layer_decay=layer_decay
        )
        groups = optimizer.param_groups
        return {id(p): (g.get("lr_scale"), g["weight_decay"]) for g in groups for p in g["params"]}

    head, last = net.objectives[layer].head, layer_decay and 1.0
    expected = settings(net.model) | {id(head.weight): (last, 0.05), id(head.bias): (last, 0)}
    assert settings(net) == expected


def test_stages_with_gradient_checkpointing_compiled():
    import timm

    model, x = timm.create_model("test_resnet").double(), torch.randn(2, 3, 64, 64).double()
    model.set_grad_checkpointing()
    net = sg.attach(model, {"layer?": wavy}, may_skip=True)
    twin = copy.deepcopy(net)
    (task(net(x)) + task(torch.compile(twin, backend=Counting())(x))).backward()
    assert len(twin.losses) == 4
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (twin, net)))


@pytest.mark.usefixtures("float64")
def test_groups_a_moving_average_and_checkpoints_equal_those_of_hooks(tmp_path):
    import timm.optim
    import timm.utils

    def build():
        model = timm.create_model("test_resnet", num_classes=3)
        net = sg.attach(model, {"layer2": sg.objectives.CrossEntropy(3)}, reach="upstream")
        return net, timm.optim.create_optimizer_v2(net, "momentum", 0.1, 0.05)

    (net, optimizer), x, y = build(), torch.randn(4, 3, 64, 64), torch.arange(4) % 3
    net.initialize(x, local_target=y)
    plain, found = copy.deepcopy(nn.Sequential(net.model, net.objectives["layer2"].head)), []
    plain[0].layer2.register_forward_hook(lambda *io: found.append(io[2].clone()))
    by_hand = timm.optim.create_optimizer_v2(plain, "momentum", 0.1, 0.05)
    averages = [timm.utils.ModelEmaV3(each, 0.5) for each in (net, plain)]
    for step in range(3):
        if step == 2:
            options = {
                "model_ema": averages[0],
                "checkpoint_dir": tmp_path,
                "recovery_dir": tmp_path,
            }
            timm.utils.CheckpointSaver(net, optimizer, **options).save_checkpoint(0)
            (net, optimizer), path = build(), str(tmp_path / "last.pth.tar")
            timm.models.resume_checkpoint(net, path, optimizer)
            averages[0] = timm.utils.ModelEmaV3(net, 0.5)
            timm.models.load_checkpoint(averages[0].module, path, use_ema=True)
        F.cross_entropy(net(x, local_target=y), y).backward()
        logits, pooled = plain[0](x), F.adaptive_avg_pool2d(found[-1], 3).flatten(1)
        local = F.cross_entropy(F.linear(pooled, plain[1].weight, plain[1].bias), y)
        (F.cross_entropy(logits, y) + local).backward()
        for each, module, average in zip((optimizer, by_hand), (net, plain), averages, strict=True):
            each.step(), each.zero_grad(), average.update(module)
    for pair in ((net, plain), averages):
        torch.testing.assert_close(*([*each.parameters(), *each.buffers()] for each in pair))
