"""timm's own tools, given the wrapper."""

import copy

import pytest
import torch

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
