import copy

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests.stacks.language import tiny_gpt2
from tests.steps import Wired, wavy


def assert_trains_in_blocks(model, blocks, x, task):
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    names = sg.split(model, blocks, x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    net = sg.attach(model, {tuple(names): wavy}, reach="isolated")
    task(net(x)).backward()
    assert list(net.block_parameters()) == [*names, None]
    assert all(net.block_parameters().values())
    return names


def test_memory_is_as_even_as_it_can_be():
    """A layer saves its input. The widths add up to 24, and part evenly in one way."""
    widths = [8, 1, 1, 6, 4, 4, 1]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    assert sg.split(model, 3, torch.ones(5, 8)) == ["0", "3"]
    assert sg.split(model, 1, torch.ones(5, 8)) == []


def residual():
    inner = nn.Sequential(nn.Linear(2, 2), nn.ReLU(True), nn.Linear(2, 2))
    return Wired(lambda self, x: self.inner(x).add_(x), inner=inner)


def test_no_skip_crosses_a_cut_and_too_many_blocks_are_refused():
    model, x = nn.Sequential(nn.Linear(2, 2), residual(), residual(), residual()), torch.ones(3, 2)
    with pytest.raises(ValueError, match=r'at most 4 blocks.*after "0", "1", "2"\..*"detach"'):
        sg.split(model, 5, x)
    assert assert_trains_in_blocks(model, 4, x, torch.sum) == ["0", "1", "2"]


def test_a_module_that_runs_twice_is_no_place():
    model = Wired(lambda self, x: self.b(self.a(self.a(x))), a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    with pytest.raises(ValueError, match="no place for a cut"):
        sg.split(model, 2, torch.ones(2))


def test_gpt2():
    names = assert_trains_in_blocks(
        tiny_gpt2(), 3, torch.randint(16, (2, 9)), lambda y: y.logits.sum()
    )
    assert names == ["transformer.h.0", "transformer.h.1"]


def test_a_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=6, num_attention_heads=2)
    model = transformers.ViTForImageClassification(config)
    names = assert_trains_in_blocks(model, 3, torch.randn(2, 3, 8, 8), lambda y: y.logits.sum())
    assert [name[-1] for name in names] == ["1", "3"]


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.peers
def test_the_resnets_of_torchvision(name):
    model = getattr(pytest.importorskip("torchvision.models"), name)()
    names = assert_trains_in_blocks(model, 4, torch.randn(2, 3, 64, 64), torch.sum)
    assert all(name.count(".") <= 1 for name in names)
