import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import sidegrad as sg
from sidegrad.feedback import Fixed, KolenPollack, Random, SignSymmetric
from tests.steps import Probe, Wired, half_square, loss_of, one, task, toy, toy_grads, wavy

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel"),
]

RULES = {
    "Random": Random,
    "KolenPollack": KolenPollack,
    **{v: lambda v=v, **o: SignSymmetric(v, **o) for v in ("uSF", "frSF", "brSF")},
}


@st.composite
def layers(draw):
    """A layer of any type with any options, and an input for it."""
    rank, bias = draw(st.integers(0, 3)), draw(st.booleans())
    batch = draw(st.sampled_from([(), (2,)]))
    if rank == 0:
        return nn.Linear(4, 3, bias), torch.randn(*batch, *draw(st.sampled_from([(), (3,)])), 4)
    stride, groups = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    options = {"stride": stride, "groups": groups, "dilation": draw(st.integers(1, 2))}
    options |= {"bias": bias, "kernel_size": draw(st.integers(1, 3))}
    if draw(st.booleans()):
        options |= {"padding": draw(st.integers(0, 1)), "output_padding": stride - 1}
        layer = getattr(nn, f"ConvTranspose{rank}d")(4, 2, **options)
    else:
        padding = draw(st.sampled_from([0, 1, "valid", *["same"] * (stride == 1)]))
        mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        layer = getattr(nn, f"Conv{rank}d")(4, 2, padding=padding, padding_mode=mode, **options)
    return layer, torch.randn(*batch, 4, *[5] * rank)


def sent_back(net):
    """The backward weight of a linear layer, as its backward shows it."""
    x = torch.zeros(net.model.out_features, net.model.in_features, requires_grad=True)
    net(x).trace().backward()
    return x.grad


def test_the_toy_case():
    net = sg.attach(toy(), feedback={"1": Fixed(5 * one())})
    net(one()).backward()
    assert toy_grads(net) == (5, 2)


@pytest.mark.parametrize("reach", [None, "layer", "upstream", "isolated"])
@given(case=layers())
def test_any_layer_with_any_objective(case, reach, way):
    layer, x = case
    twin, matrix = copy.deepcopy(layer), torch.randn_like(layer.weight)
    output = twin(x)
    free = output.detach().requires_grad_()
    g = torch.autograd.grad(task(free.relu()), free)[0] * (reach != "isolated")
    h = torch.autograd.grad(wavy(free), free)[0] * (reach is not None)
    through_matrix = functional_call(twin, {"weight": matrix}, x.requires_grad_())
    expected = torch.autograd.grad(through_matrix, x, g if reach == "layer" else g + h)
    expected += torch.autograd.grad(output, twin.parameters(), g + h)

    net = sg.attach(layer, reach and wavy, reach=reach or "layer", feedback=Fixed(matrix))
    loss = loss_of(net, way, x, task=lambda y: task(y.relu_()))
    torch.testing.assert_close(torch.autograd.grad(loss, [x, *layer.parameters()]), expected)


@given(case=layers(), dtype=st.sampled_from([torch.float32, torch.float64]))
def test_the_weight_as_the_matrix_is_backprop_bit_for_bit(case, dtype):
    layer, x = case[0].to(dtype), case[1].to(dtype).requires_grad_()
    net = sg.attach(layer, feedback=Fixed(layer.weight))
    ours, plain = (torch.autograd.grad(task(f(x)), [x, layer.weight]) for f in (net, layer))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
def test_an_objective_on_a_block_goes_back_through_its_layers_rules(reach, way):
    net = sg.attach(toy(), half_square, reach=reach, feedback={"1": Fixed(5 * one())})
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == ((30, 12) if reach == "isolated" else (35, 14))


@pytest.mark.parametrize("variant", ["uSF", "frSF", "brSF"])
def test_sign_symmetry(variant):
    net = sg.attach(nn.Linear(300, 100), feedback=SignSymmetric(variant))
    scale, first = (2 / 400) ** 0.5, sent_back(net)
    with torch.no_grad():
        net.model.weight.normal_()
    second = sent_back(net)
    assert torch.equal(second.sign(), net.model.weight.sign())
    if variant == "uSF":
        torch.testing.assert_close(second.abs(), torch.full_like(second, scale))
        return
    shares = second.abs().flatten().sort().values / (3**0.5 * scale)
    assert (shares - torch.linspace(0, 1, len(shares))).abs().max() < 0.02  # uniform
    correlation = torch.stack([first, second]).abs().flatten(1).corrcoef()[0, 1]
    assert correlation.item() == pytest.approx(float(variant == "frSF"), abs=0.02)


@pytest.mark.parametrize("layer", [lambda: nn.Linear(80, 120), lambda: nn.Conv2d(20, 30, 4)])
def test_random_is_xavier_uniform_and_stays(layer):
    net = sg.attach(layer(), feedback=Random())
    matrix = net.feedback[""].backward_weight
    reference = nn.init.xavier_uniform_(torch.empty_like(matrix))
    gaps = matrix.flatten().sort().values - reference.flatten().sort().values
    assert gaps.abs().max() < 0.05 * reference.max()
    assert list(net.parameters()) == list(net.model.parameters())


@pytest.mark.parametrize("inside", [None, "layer", "block", "isolated"])
def test_kolen_pollack_converges_by_the_decay(inside, way):
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 2))
    objectives = inside and {"0.0" if inside == "layer" else "0": Probe(3)}
    reach = "isolated" if inside == "isolated" else "layer"
    net = sg.attach(model, objectives, reach=reach, feedback={nn.Linear: KolenPollack()})
    optimizer = torch.optim.SGD(net.parameters(), 0.5, weight_decay=0.2)

    def gaps():
        return [model.get_submodule(n).weight - r.backward_weight for n, r in net.feedback.items()]

    expected = [gap * 0.9**3 for gap in gaps()]
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(net, way, torch.randn(4, 3), task=task).backward()
        optimizer.step()
    torch.testing.assert_close(gaps(), expected)


@pytest.mark.parametrize("rule", ["Random", "KolenPollack", "frSF", "brSF"])
def test_matrices_follow_the_seed_and_the_layer_and_draw_nothing_global(rule):
    def matrices(torch_seed, **options):
        torch.manual_seed(torch_seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        before = torch.get_rng_state()
        net = sg.attach(model, feedback={nn.Linear: RULES[rule](**options)})
        net(torch.ones(3, requires_grad=True)).sum().backward()
        assert torch.equal(before, torch.get_rng_state())
        return torch.stack(list(net.feedback.state_dict().values()))

    assert not torch.equal(*matrices(0))
    assert torch.equal(matrices(0), matrices(0))
    assert not torch.equal(matrices(0), matrices(1))
    assert torch.equal(matrices(0, seed=5), matrices(1, seed=5))


@pytest.mark.parametrize("rule", RULES)
def test_the_wrapper_owns_the_matrices(rule):
    net = sg.attach(nn.Linear(3, 2), feedback=RULES[rule]())
    other = sg.attach(nn.Linear(3, 2), feedback=RULES[rule](seed=9))
    other.load_state_dict(net.state_dict())
    copies = [other, copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    expected = sent_back(net)
    assert all(torch.equal(sent_back(each), expected) for each in copies)
    assert list(net.model.state_dict()) == ["weight", "bias"]
    assert {t.dtype for t in net.float().feedback.state_dict().values()} <= {
        torch.float32,
        torch.int32,
    }
    assert rule in repr(net)
    x = torch.ones(3, dtype=torch.float32, requires_grad=True)
    net.model(x)[0].backward()
    assert torch.equal(x.grad, net.model.weight[0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", ["lazy", "weight norm", "spectral norm", "frozen"])
def test_awkward_layers(rule, kind):
    layer = {
        "lazy": lambda: nn.LazyLinear(2),
        "weight norm": lambda: weight_norm(nn.Linear(3, 2)),
        "spectral norm": lambda: spectral_norm(nn.Linear(3, 2)).eval(),
        "frozen": lambda: nn.Linear(3, 2).requires_grad_(False),
    }[kind]()
    net = sg.attach(layer, feedback=RULES[rule]())
    net(torch.ones(3))
    plain = sg.attach(nn.Linear(3, 2), feedback=RULES[rule]())
    plain(torch.ones(3))
    plain.model.weight.data.copy_(layer.weight)
    torch.testing.assert_close(sent_back(net), sent_back(plain))
    assert all((p.grad is None) == (kind == "frozen") for p in net.parameters())


def test_each_of_two_pending_forwards_keeps_its_own_draw():
    net = sg.attach(nn.Linear(3, 2), feedback=SignSymmetric("brSF"))
    twin, xs = copy.deepcopy(net), [torch.zeros(2, 3, requires_grad=True) for _ in range(2)]
    sum(net(x).trace() for x in xs).backward()
    torch.testing.assert_close([x.grad for x in xs], [sent_back(twin) for _ in xs])


def test_fixed_keeps_a_copy():
    matrix = 5 * one()
    net = sg.attach(toy(), feedback={"1": Fixed(matrix)})
    matrix.zero_()
    net(one()).backward()
    assert toy_grads(net) == (5, 2)


def test_a_rule_alone_works_under_torch_func():
    net = sg.attach(toy(), feedback={"1": Fixed(5 * one())})
    assert torch.func.grad(lambda x: net(x).sum())(one()) == 10


@pytest.mark.parametrize(
    ("feedback", "error", "message"),
    [
        ({"f.0": Random}, TypeError, r'layer "f.0".*Pass Random\(\)'),
        ({"f.0": torch.ones(1, 1)}, TypeError, r"Fixed\(matrix\)"),
        ({"f": Random()}, TypeError, r'layer "f": Random needs a conv or linear.*Direct'),
        (
            {"f.0": Fixed(torch.ones(2, 1))},
            ValueError,
            r'(?s)\(1, 1\), found \(2, 1\).*layer "f.0"',
        ),
        ({"g": Random()}, ValueError, "matches no module"),
    ],
)
def test_bad_rules_leave_the_model_as_it_was(feedback, error, message):
    model = Wired(lambda self, x: self.f(x), f=toy())
    with pytest.raises(error, match=message):
        sg.attach(model, {"f.1": half_square}, feedback=feedback)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    "make", [lambda: Fixed([[1.0]]), lambda: Random(seed=0.5), lambda: SignSymmetric("SF")]
)
def test_bad_arguments(make):
    with pytest.raises((TypeError, ValueError), match="found"):
        make()


def test_a_rule_on_a_layer_that_never_runs_is_an_error():
    model = Wired(lambda self, x: x @ self.f.weight, f=nn.Linear(2, 2))
    net = sg.attach(model, feedback={nn.Linear: Random()})
    with pytest.raises(RuntimeError, match='"f" has a feedback rule but never ran'):
        net(torch.ones(1, 2))
