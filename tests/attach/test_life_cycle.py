import copy
import inspect
import io
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad.objectives import FeatureMapContrast, SupCon
from tests.steps import Probe, conv_block, half_square, one, toy, toy_grads

LABELS = [0, 1, 0, 1]
FORMAT_1 = Path(__file__).with_name("state_format_1.pt")


def full_net():
    model = nn.Sequential(conv_block(1, 1)[:3], nn.Conv2d(1, 2, 2))
    sampling = FeatureMapContrast(positives="class", sampled_anchors=2)
    objectives = {"": Probe(8), "0": SupCon(), "0.0": sampling, "1": half_square}
    return sg.attach(model, objectives, weight=0.5)


def step(net):
    net.zero_grad()
    x = torch.arange(36.0).sin().reshape(4, 1, 3, 3).to(next(net.parameters()))
    net(x, local_target=LABELS).sum().backward()
    return net.losses, {name: p.grad for name, p in net.named_parameters()}


def stored(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_the_model_stays_ordinary():
    model = toy()
    before = (type(model[1]), list(model.state_dict()), list(map(id, model.parameters())))
    signature = inspect.signature(model[1].forward)
    net = sg.attach(model, {"*": pytest.fail})
    assert before == (type(model[1]), list(model.state_dict()), list(map(id, model.parameters())))
    assert inspect.signature(model[1].forward) == signature
    assert net.model is model
    model(one()).backward()
    assert toy_grads(model) == (3, 2)
    assert torch.jit.trace(model, one())(one()) == 6


def test_copies_of_the_bare_model_hold_nothing_of_sidegrad():
    model = sg.attach(toy(), {"": half_square, "1": half_square}).model
    assert b"sidegrad" not in pickle.dumps(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        sg.attach(twin, {"1": half_square})(one()).backward()
        assert (toy_grads(twin), toy_grads(model)) == ((3, 14), (None, None))


def test_remove_restores_the_model():
    model = toy()
    before = [dict(vars(module)) for module in model.modules()]
    net = sg.attach(model, {"": half_square, "1": half_square})
    net(one()).backward()
    assert net.remove() is net.remove() is model
    assert [dict(vars(module)) for module in model.modules()] == before
    for removed in (net, copy.deepcopy(net)):
        with pytest.raises(RuntimeError, match="was removed"):
            removed(one())


def doubled(layer, x):
    return 2 * nn.Linear.forward(layer, x)


def test_a_forward_set_on_the_instance_is_used_copied_and_restored():
    model = toy()
    model[1].forward = own = partial(doubled, model[1])
    net = sg.attach(model, {"1": half_square})
    twin = copy.deepcopy(net)
    twin(one()).backward()
    assert (toy_grads(twin), toy_grads(net)) == ((6, 4 + 12 * 4), (None, None))
    assert net.remove()[1].forward is own


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, partial(stored, weights_only=False)])
def test_copies_continue_alike(clone, sized):
    net = full_net()
    if sized:
        step(net)
    twin = clone(net)
    assert repr(twin) == repr(net)
    torch.testing.assert_close(step(twin), step(net), rtol=0, atol=0)


def test_shallow_copies_and_data_parallel_replicas_are_refused():
    with pytest.raises(TypeError, match="deepcopy"):
        copy.copy(full_net())
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        full_net()._replicate_for_data_parallel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_state_loads_into_a_wrapper_that_has_not_run(dtype):
    net = full_net().to(dtype)
    step(net)
    torch.manual_seed(5)
    fresh = full_net().to(dtype)
    fresh.load_state_dict(stored(net.state_dict(), weights_only=True))
    torch.testing.assert_close(step(fresh), step(net), rtol=0, atol=0)


def test_a_loaded_head_takes_the_type_of_its_layer():
    net, fresh = (sg.attach(nn.Linear(2, 2).double(), SupCon()) for _ in range(2))
    net(torch.ones(4, 2).double(), local_target=LABELS)
    fresh.load_state_dict(net.state_dict())
    torch.testing.assert_close(fresh.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_format_1_loads_whole():
    """The file is a release's output. Never regenerate it; add a file for each new format."""
    saved = torch.load(FORMAT_1)
    net = full_net()
    net.load_state_dict(saved["state"])
    torch.testing.assert_close(net.state_dict(), saved["state"], check_device=False, rtol=0, atol=0)
    torch.testing.assert_close(step(net)[0], saved["next_losses"], check_device=False)


def local_learning_net():
    """Every rule, and every objective that has state."""
    o, f = sg.objectives, sg.feedback
    model = nn.Sequential(*(nn.Conv2d(1, 1, 1) for _ in range(8)))
    terms = (
        *((1, each, 1) for each in (o.CrossEntropy(2), o.PredSim(2), o.DRTP(2))),
        (1, o.NTXent(head=nn.Flatten(), sampled_anchors=2)),
        (1, o.PatchInfoNCE(1, 2)),
        (1, o.InfoPro()),
    )
    rules = [f.Fixed(torch.rand(1, 1, 1, 1)), f.Random(), f.KolenPollack()]
    rules += [*map(f.SignSymmetric, ("uSF", "frSF", "brSF")), f.Direct()]
    feedback = {str(i): rule for i, rule in enumerate(rules, start=1)}
    model.extend([nn.Conv2d(1, 2, 1), sg.Reversible(sg.Coupling(nn.Linear(3, 3), nn.Tanh()))])
    model[0].state = sg.BackwardState(torch.rand(2))
    return sg.attach(model, {"6": o.WeightedSum(*terms)}, reach="upstream", feedback=feedback)


def local_learning_step(net):
    x = torch.arange(36.0).sin().square().reshape(4, 1, 3, 3)
    loss = net(x, local_target=(x, LABELS)).sum()
    return torch.autograd.grad(loss, [*net.model.parameters()]), net.losses


def test_format_1_loads_whole_with_rules_and_every_head():
    """Never regenerate this file either."""
    saved = torch.load(FORMAT_1.with_name("state_format_1_local_learning.pt"))
    torch.manual_seed(1)  # not the seed of the saved net
    net = local_learning_net()
    net.load_state_dict(saved["state"])
    torch.testing.assert_close(net.state_dict(), saved["state"], check_device=False, rtol=0, atol=0)
    close = {"check_device": False, "rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(local_learning_step(net), saved["next_step"], **close)


def test_a_newer_format_is_refused_before_anything_loads():
    net = sg.attach(toy(), {"1": half_square})
    state = {key: value + 1 for key, value in net.state_dict().items()}
    with pytest.raises(ValueError, match=r"format 1, found format 2\. Upgrade"):
        net.load_state_dict(state)
    assert net(one()) == 6


def test_modes_and_types_cover_the_heads():
    net = full_net()
    step(net)
    assert {p.dtype for p in net.double().parameters()} == {torch.float64}
    assert not any(module.training for module in net.eval().modules())
    assert len(list(net.parameters())) == len(list(net.model.parameters())) + 4


def test_repr():
    objectives = {"": half_square, "1": SupCon(0.2)}
    net = sg.attach(toy(), objectives, weight={"1": 0.25}, reach={"1": "upstream"})
    assert repr(net).splitlines() == [
        "Attached(Sequential)",
        "  layer    objective                weight  reach     feedback",
        "  (model)  half_square              1       layer     -",
        "  1        SupCon(temperature=0.2)  0.25    upstream  -",
    ]


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (lambda net: net.bfloat16(), torch.bfloat16),
        (lambda net: net.to(torch.float64, memory_format=torch.channels_last), torch.float64),
        (lambda net: net.to("meta").to_empty(device=one().device), torch.float32),
    ],
)
def test_unsized_heads_take_every_conversion(convert, dtype):
    net = sg.attach(nn.Conv2d(1, 1, 1), SupCon())
    head = net.objectives[""].head
    weight = head.weight
    step(convert(net))
    assert weight is head.weight
    assert (weight.grad.dtype, weight.device) == (dtype, one().device)


def test_a_state_with_unsized_heads_loads_and_they_size_later():
    def make():
        head = nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.LazyBatchNorm1d())
        return sg.attach(conv_block(1, 1)[:2], {"0": SupCon(), "1": SupCon(head=head)})

    fresh = make()
    fresh.load_state_dict(stored(make().state_dict(), weights_only=True))
    assert all(grad.numel() for grad in step(fresh)[1].values())


@pytest.mark.parametrize("name", ["", "1"])
@pytest.mark.parametrize("strict", [False, True])
def test_the_model_exports_while_attached(name, strict):
    model = sg.attach(toy(), {name: pytest.fail}).model
    assert torch.export.export(model, (one(),), strict=strict).module()(one()) == 6


def later_layers_net():
    model = nn.Sequential(*(nn.Conv2d(n, n + 1, 3, 2, 1) for n in (1, 2, 3)))
    heads = sg.heads.from_later_layers(model, list("012"), 2, torch.ones(2, 1, 8, 8), depth=1)
    objectives = {name: sg.objectives.CrossEntropy(head=head) for name, head in heads.items()}
    return sg.attach(model, objectives, reach="isolated")


def test_heads_from_later_layers_that_the_first_release_stored_load_whole():
    """Never regenerate this file either."""
    saved, net = (
        torch.load(FORMAT_1.with_name("state_format_1_later_layers.pt")),
        later_layers_net(),
    )
    net.load_state_dict(saved["state"])
    torch.testing.assert_close(net.state_dict(), saved["state"], check_device=False, rtol=0, atol=0)
    found = net.predict(torch.arange(128.0).sin().view(2, 1, 8, 8))
    torch.testing.assert_close(found, saved["predictions"], check_device=False)
