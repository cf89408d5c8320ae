"""The examples run, and their gradients are those of forward hooks and a summed loss."""

import copy
import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import sidegrad as sg
from tests.project import ROOT
from tests.stacks.language import tiny_gpt2


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def hooked(modules):
    seen = []
    for module in modules:
        module.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    return seen


def assert_same_gradients(ours, theirs):
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.usefixtures("float64")
def test_the_unet(load):
    unet = load("unet")
    plain, (x, y) = unet.UNet(), unet.shapes(2, "cpu")
    net = unet.supervised(copy.deepcopy(plain))
    F.cross_entropy(net(x, local_target=y), y, ignore_index=255).backward()

    seen, heads = hooked([plain.down[2], plain.up[0]]), copy.deepcopy(net.objectives)
    heads.zero_grad()
    loss = F.cross_entropy(plain(x), y, ignore_index=255)
    for (_, maps), head in zip(seen, (each.head for each in heads.values()), strict=True):
        logits = F.conv2d(maps, head.weight[..., None, None], head.bias)
        logits = F.interpolate(logits, 32, mode="bilinear")
        loss = loss + 0.5 * F.cross_entropy(logits, y, ignore_index=255)
    loss.backward()
    assert_same_gradients(net.parameters(), [*plain.parameters(), *heads.parameters()])


@pytest.mark.usefixtures("float64")
def test_domain_adaptation(load):
    module, y = load("domain_adaptation"), torch.arange(5)
    plain, domains = module.classifier(), (torch.rand(5, 1, 8, 8), torch.rand(3, 1, 8, 8))
    net = module.adapting(copy.deepcopy(plain))
    F.cross_entropy(net(sg.Views(*domains))[0], y).backward()

    seen, head = hooked(plain[:2]), copy.deepcopy(getattr(net.objectives["1"], "1").head)
    head.zero_grad()
    loss = F.cross_entropy(next(iter([plain(x) for x in domains])), y)
    for stage in range(2):
        rows = [maps.permute(0, 2, 3, 1).flatten(0, 2) for _, maps in seen[stage::2]]
        first, second = ((z - z.mean(0)).T @ (z - z.mean(0)) / (len(z) - 1) for z in rows)
        loss = loss + 100 * (first - second).square().sum() / (4 * len(first) ** 2)
    for domain, (_, maps) in enumerate(seen[1::2]):
        (maps := maps.clone()).register_hook(torch.neg)
        loss = loss + 0.015 * F.cross_entropy(head(maps), torch.full((len(maps),), domain))
    loss.backward()
    assert_same_gradients(net.parameters(), [*plain.parameters(), *head.parameters()])


@pytest.mark.usefixtures("float64")
def test_top_down_context_follows_the_three_factor_rule(load):
    module, views = load("top_down"), torch.randn(2, 5, 1, 8, 8)
    net = module.with_context(model := module.encoder())
    net(sg.Views(*views), return_local_loss=True)[1].backward()
    with torch.no_grad():
        for i, (conv, _) in enumerate(model):
            update, matrix = 0, net.objectives[str(i)].context.weight
            for own, other in (views, views.flip(0)):
                before = model[:i](own)
                maps, top = conv(before).relu(), model(other).flatten(1)
                z, same = F.adaptive_avg_pool2d(maps, 2).flatten(1), top @ matrix.T
                at_z = sum(
                    -sign * (sign * (z * c).sum(1, True) < 1) * c / len(z)
                    for sign, c in ((1, same), (-1, same.roll(1, 0)))
                )
                spread = (
                    F.interpolate(at_z.view(5, -1, 2, 2), maps.shape[2:]) * 4 / maps[0, 0].numel()
                )
                arguments = conv.weight.shape, spread * (maps > 0), conv.stride, 1
                update = update + torch.nn.grad.conv2d_weight(before, *arguments)
            torch.testing.assert_close(conv.weight.grad, update)


def test_the_early_exits(load):
    plain, ids = tiny_gpt2().double(), torch.randint(16, (2, 7))
    net = load("early_exits").with_exits(copy.deepcopy(plain))
    net(ids, labels=ids, local_target=ids).loss.backward()

    seen = hooked(plain.transformer.h[:-1])
    loss = plain(ids, labels=ids).loss
    for _, hidden in seen:
        logits = plain.lm_head(plain.transformer.ln_f(hidden))
        loss = loss + 0.2 * F.cross_entropy(logits[:, :-1].mT, ids[:, 1:])
    loss.backward()
    assert_same_gradients(net.parameters(), plain.parameters())


def test_the_routers(load):
    pytest.importorskip("transformers")
    routers = load("router_balance")
    plain, inputs = routers.build_model(), routers.batch("cpu")
    net = routers.balanced(copy.deepcopy(plain), weight=10)
    net(**inputs).loss.backward()

    gates = [layer.mlp.gate for layer in plain.model.layers]
    seen, valid = hooked(gates), inputs["attention_mask"].flatten() == 1
    loss = plain(**inputs).loss
    for gate, (hidden, (_, _, chosen)) in zip(gates, seen, strict=True):
        probs = F.linear(hidden.detach().reshape(-1, 16)[valid], gate.weight).softmax(1).mean(0)
        load = chosen[valid].flatten().bincount(minlength=4) / chosen[valid].numel()
        loss = loss + 10 * 4 * load @ probs
    loss.backward()
    assert_same_gradients(net.parameters(), plain.parameters())


def test_the_unet_learns(example):
    assert float(example("unet.py", "--steps", 50).splitlines()[-1].split()[1][:-1]) > 85


def test_the_routers_learn(example):
    pytest.importorskip("transformers")
    first, last = (
        line.split() for line in example("router_balance.py", "--steps", 20).splitlines()
    )
    assert float(last[4][:-1]) < float(first[4][:-1])


def test_deeper_probes_score_higher(example):
    scores = [
        float(line.split()[1][:-1]) for line in example("depth.py", "--epochs", 3).splitlines()
    ]
    assert scores[0] < scores[3]
    assert Path("out/depth.png").is_file()


def test_every_exit_gets_better(example):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = {word: i for i, word in enumerate(["?", "the", "a", "is", "of", "to"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("start")
    tiny_gpt2().save_pretrained("start")
    rows = example("early_exits.py", "--model", "start").splitlines()[-3:]
    assert all(int(row.split()[-2]) < int(row.split()[-4]) for row in rows)


def test_founding_layer(example):
    lines = example("founding_layer.py", "--small").splitlines()
    errors = [float(line.split()[-1]) for line in lines[-4:]]
    assert max(errors) < 1e-5


def test_fine_tuning_learns_and_saves(example):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained("start")
    steps = example("finetune_resnet50.py", "--model", "start", "--steps", 20).splitlines()[:-1]
    assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1])
    assert transformers.AutoConfig.from_pretrained("out/resnet").num_labels == 10


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.py")), ids=lambda path: path.name)
def test_an_example_stands_alone_on_public_names(path):
    imported = re.findall(r"^\s*(?:from|import) ([\w.]+)", path.read_text(), re.MULTILINE)
    neighbours = {"recipes", "tests", *(other.stem for other in ROOT.glob("examples/**/*.py"))}
    assert "sidegrad" in imported
    assert not [name for name in imported if name.split(".")[0] in neighbours or "._" in name]


@pytest.mark.usefixtures("float64")
def test_mans_head(load):
    man, x, y = load("man_head"), torch.randn(4, 1, 8, 8), torch.arange(4)
    net = man.with_heads(man.build_model())
    plain, head = copy.deepcopy((net.model, net.objectives["0"].head))
    F.cross_entropy(net(x, local_target=y), y).backward()
    maps = plain[0](x)
    F.cross_entropy(head.classifier(head.own(maps) + head.average(maps)), y).backward()
    assert_same_gradients(net.model[0].parameters(), plain[0].parameters())
    with torch.no_grad():
        net.model[1][0].weight += 1
    man.update_averages(net)
    moved = net.objectives["0"].head.average[0].weight - head.average[0].weight
    torch.testing.assert_close(moved, torch.full_like(moved, 0.005))


def test_top_down_context_lowers_its_loss(example):
    first, last = map(float, re.findall(r"loss ([\d.]+)", example("top_down.py", "--steps", 60)))
    assert last < 0.7 * first


def test_both_runs_of_domain_adaptation_learn(example):
    scores = re.findall(r"([\d.]+)%", example("domain_adaptation.py", "--steps", 100))
    assert [float(score) > 50 for score in scores] == [True, True]


def test_mans_head_learns(example):
    assert float(example("man_head.py", "--epochs", 3).split()[-1][:-1]) > 80
