"""The recipe that repairs a compressed net, on a tiny ResNet and a few images of noise."""

from pathlib import Path

import pytest
import torch

from tests.recipes.conftest import folder  # noqa: F401

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def teacher(monkeypatch):
    import timm

    def tiny(name, pretrained, num_classes):
        torch.manual_seed(0)
        block = timm.models.resnet.BasicBlock
        return timm.models.ResNet(block, (1, 1, 1, 1), num_classes, channels=(64, 8, 8, 8))

    monkeypatch.setattr(timm, "create_model", tiny)
    from recipes.compress import nets

    return nets.downloaded("tiny", 10)


@pytest.mark.parametrize(("job", "tuning"), [("bits", 0), ("separable", 8)])
def test_the_command_gives_a_row_for_each_method(recipe, teacher, folder, job, tuning):  # noqa: F811
    from recipes.compress.repair import METHODS

    flags = "--data", folder, "--job", job, "--steps", 1, "--seeds", 1, "--rates", 0.01
    flags += "--temperatures", 4, "--weights", 1, "--fine-tune", tuning
    printed = recipe("compress cifar10", *flags)
    assert all(f"| {method.title} | rate 0.01" in printed for method in METHODS.values())
    (plot,) = Path("out/compress").glob("*/*/plot.png")
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_two_bits_give_four_values_for_each_channel(teacher):
    from recipes.compress import nets

    weight = nets.compressed(teacher, "bits", 2).layer1[0].conv1.weight.detach()
    assert {len(row.round(decimals=6).unique()) for row in weight} == {4}


@pytest.mark.parametrize("name", ["hints", "windows", "isolated"])
def test_hints_bring_the_blocks_nearer_and_leave_batch_norm_alone(teacher, name):
    from recipes.compress import nets, repair

    for module in teacher.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(1)  # timm starts each residual branch at zero
    model, x = nets.compressed(teacher, "bits", 2), torch.randn(8, 3, 32, 32)
    errors, step = [], repair.stepper(model, teacher, repair.METHODS[name], 20, 0.02)
    for steps in (0, 20):
        for _ in range(steps):
            step(x)
        ours, theirs = (net.forward_intermediates(x)[1] for net in (model, teacher))
        errors.append(sum(map(torch.nn.functional.mse_loss, ours, theirs)))
    assert errors[1] < 0.8 * errors[0]
    assert torch.equal(model.layer1[0].bn1.running_var, teacher.layer1[0].bn1.running_var)
