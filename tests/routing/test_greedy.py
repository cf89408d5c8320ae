"""Training one block at a time, and using a head afterwards."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o

pytestmark = pytest.mark.usefixtures("float64")


class Stack(nn.Module):
    """Its blocks are in a list, and it has a dropout of its own."""

    def __init__(self):
        super().__init__()
        units = [(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU()) for _ in range(3)]
        self.blocks, self.last = nn.ModuleList(nn.Sequential(*u) for u in units), nn.Linear(2, 3)

    def forward(self, x):
        x = F.dropout(x, 0.5, self.training)
        for block in self.blocks:
            x = block(x)
        return self.last(x.mean((2, 3)))


def head():
    return nn.Sequential(nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 3))


def isolated(reach="isolated"):
    objectives = {f"blocks.{i}": o.CrossEntropy(head=head()) for i in range(3)}
    return sg.attach(Stack(), objectives, reach=reach), torch.randn(6, 2, 4, 4), torch.arange(6) % 3


@pytest.mark.parametrize("reach", ["isolated", sg.Isolated(skips="detach")])
@pytest.mark.parametrize("compiled", [False, True])
def test_only_that_block_runs_in_training_and_learns(reach, compiled, way):
    net, x, y = isolated(reach)
    plain, twin = copy.deepcopy((net.model, net.objectives["blocks.1"].head))
    net.train_only("blocks.1")
    net.train()
    call = torch.compile(net, backend="aot_eager") if compiled else net
    for _ in range(2):
        if way == "returned":
            found, loss = call(x, local_target=y, return_local_loss=True)
        else:
            found, loss = call(x, local_target=y), 0
        (F.cross_entropy(found, y) + loss).backward()
        expected = twin(plain.blocks[1](plain.blocks[0].eval()(x).detach()))
        F.cross_entropy(expected, y).backward()
        torch.testing.assert_close(found, expected)
    for ours, theirs in ((net.model, plain), (net.objectives["blocks.1"].head, twin)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)))
    assert list(net.losses) == ["blocks.1"]
    assert all(module.training for module in net.modules())
    assert torch.is_grad_enabled()


def test_later_blocks_do_not_run_until_it_ends():
    (net, x, y), calls = isolated(), []
    net.train_only("blocks.0")
    net(x, local_target=y)
    net.model.blocks[1].register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        found = net.eval()(x)
    assert not calls
    torch.testing.assert_close(found, net.predict(x)["blocks.0"])
    net.train_only(None)
    torch.testing.assert_close(net(x, local_target=y), net.model(x))


def test_a_block_with_no_prediction_returns_its_output_and_steps_itself():
    reach = sg.Isolated(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    net = sg.attach(Stack(), {"blocks.?": lambda output, _: output.square().mean()}, reach=reach)
    before = copy.deepcopy(net.model.state_dict())
    net.train_only("blocks.1")
    assert net(torch.randn(6, 2, 4, 4)).shape == (6, 2, 4, 4)
    changed = {k[:8] for k, v in net.model.state_dict().items() if not torch.equal(v, before[k])}
    assert changed == {"blocks.1"}


def test_an_error_before_the_block_restores_the_modes():
    net, x, y = isolated()
    net.train_only("blocks.2")
    net(x, local_target=y)
    with pytest.raises(RuntimeError, match="channels"):
        net(x[:, :1], local_target=y)
    assert all(module.training for module in net.modules())
    assert torch.is_grad_enabled()


def test_refusals():
    net, x, _ = isolated("layer")
    with pytest.raises(
        ValueError, match=r'"blocks.0" is not isolated. Attach it with reach="isolated"'
    ):
        net.train_only("blocks.0")
    with pytest.raises(ValueError, match=r"found 'block.0'. Nearest names: \"blocks.0\""):
        net.cut_at("block.0")
    net = sg.attach(net.remove(), {"blocks.0": o.CrossEntropy(3), "last": nn.MSELoss()})
    with pytest.raises(RuntimeError, match=r"not initialized yet.*initialize"):
        net.cut_at("blocks.0")
    with pytest.raises(TypeError, match="no method predict"):
        net.cut_at("last")
    twice = nn.Linear(4, 4)
    net = sg.attach(nn.Sequential(twice, twice), {"0": nn.MSELoss()}, reach="isolated")
    net.train_only("0")
    with pytest.raises(RuntimeError, match="found 2 calls"):
        net(x, local_target=x)


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("make", [lambda: None, head, lambda: sg.heads.Pyramid(3, side=1)])
@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
def test_a_cut_model_predicts_exports_and_skips_later_layers(sequential, make):
    model, name = (nn.Sequential(*Stack().blocks), "1") if sequential else (Stack(), "blocks.1")
    objective = o.CrossEntropy(3) if (given := make()) is None else o.CrossEntropy(head=given)
    net, x = sg.attach(model, {name: objective}).eval(), torch.randn(6, 2, 4, 4)
    expected, cut = net.predict(x)[name], net.cut_at(name)
    torch.testing.assert_close(cut(x), expected)
    assert not any("forward" in vars(m) or isinstance(m, sg.Attached) for m in cut.modules())
    assert not sequential or len(cut.model) == 2
    program = torch.export.export(cut, (x,), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    program = program if sequential else program.run_decompositions({})
    convs = [node for node in program.graph.nodes if "conv" in str(node.target)]
    assert sum(node.op == "call_function" for node in convs) == (4 if hasattr(given, "side") else 2)
    torch.testing.assert_close(program.module()(x[:3]), expected[:3])
    torch.save(cut, file := io.BytesIO())
    torch.testing.assert_close(
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), expected
    )
    torch.testing.assert_close(net.predict(x)[name], expected)


def test_a_cut_model_reads_the_calls_mask():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 4)

        def forward(self, x, key_padding_mask=None):
            return self.second(self.first(x))

    net = sg.attach(Text(), {"first": o.CrossEntropy(3)})
    x, mask = torch.randn(2, 6, 3), torch.arange(6) < torch.tensor([[6], [3]])
    expected, cut = net.predict(x, key_padding_mask=~mask)["first"], net.cut_at("first")
    torch.testing.assert_close(cut(x, key_padding_mask=~mask), expected)
    assert not torch.allclose(cut(x), expected)
    net.predict(x)  # the latest call had no mask
    torch.testing.assert_close(net.cut_at("first")(x, key_padding_mask=~mask), expected)
